//! Any file gives a configuration or an error.
#![no_main]

use kvsidecar::config::Given;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(config) = Given::from_toml(bytes, "the file").and_then(|given| given.resolve()) {
        assert!(config.geometry.data_bytes() >= 4096 && config.geometry.control_bytes() > 0);
    }
});
