//! The sidecar. A request reads straight through: `server` takes it off the socket and decodes it, `store`
//! decides, and `server` replies. `pool` owns the files and mappings underneath, and `tiers` the
//! disk and the remote stores behind the pool. `tiering` decides what moves between those and the pool,
//! and `fleet` is what sidecars tell each other through them.

pub mod cli;
pub mod config;
mod cutoffs;
pub mod fleet;
pub mod observe;
pub mod pool;
mod recent;
pub mod replay;
pub mod server;
pub mod store;
pub mod tiering;
pub mod tiers;
