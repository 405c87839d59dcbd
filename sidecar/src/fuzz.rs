//! What the fuzz targets run.

use crate::config::{Given, key_file};
pub use crate::core::fuzz::open_pool;

/// Panics unless a file of these bytes gives a usable configuration or an error, and keys or an error.
pub fn read_config(bytes: &[u8]) {
    assert!(!key_file::parse(bytes).is_ok_and(|keys| keys.is_empty()));
    if let Ok(config) = Given::from_toml(bytes, "the file").and_then(|given| given.resolve()) {
        assert!(config.geometry.data_bytes() >= 4096 && config.geometry.control_bytes() > 0);
    }
}

/// Panics unless an object that is made and changed by these bytes is decoded or refused as it should be.
pub fn decode_object(bytes: &[u8]) {
    crate::tiers::format::fuzz::decode_object(bytes);
}
