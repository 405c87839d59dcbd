//! Any object gives a chunk or a miss, and what is encoded comes back. Run it with `-malloc_limit_mb=8`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| kvsidecar::fuzz::decode_object(bytes));
