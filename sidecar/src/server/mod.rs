//! What surrounds the core: its socket, the clock, and tokio for the tiers. One thread runs all but the tiers' tasks.

mod calls;
mod doorbell;
mod listener;
mod runner;
mod service;

pub use self::doorbell::Doorbell;
pub use self::listener::Listener;
pub use self::service::Service;
