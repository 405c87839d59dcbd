//! Any file gives a configuration or an error.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| kvsidecar::fuzz::read_config(bytes));
