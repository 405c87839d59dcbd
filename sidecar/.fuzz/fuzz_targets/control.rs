//! Any records give a pool whose books balance.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| kvsidecar::fuzz::open_pool(bytes));
