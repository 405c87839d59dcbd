//! What the fuzz targets run.

use crate::config::Given;
pub use crate::core::fuzz::open_pool;

/// Panics unless a file of these bytes gives a usable configuration or an error.
pub fn read_config(bytes: &[u8]) {
    if let Ok(config) = Given::from_toml(bytes, "the file").and_then(|given| given.resolve()) {
        assert!(config.geometry.data_bytes() >= 4096 && config.geometry.control_bytes() > 0);
    }
}
