//! The sidecar. `core` decides everything, with no I/O, and `server` gives it a socket, the clock and tokio.
//! `pool` owns the files and mappings underneath, and `tiers` the disk and the remote stores behind the pool.
//! `fleet` is what sidecars leave for each other there.
#![warn(missing_docs, unreachable_pub)]

mod cli;
mod config;
mod core;
mod fleet;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod observe;
mod pool;
mod recent;
mod reload;
mod replay;
mod server;
mod tiers;

pub use self::cli::main;
pub use self::pool::HugeHeap;
