//! What surrounds the core: its socket, the clock, and tokio for the tiers. One thread runs all but the tiers' tasks.

mod calls;
mod doorbell;
mod lifecycle;
mod listener;
mod runner;
mod service;

pub(crate) use self::doorbell::Doorbell;
pub(crate) use self::lifecycle::Server;
pub(crate) use self::listener::Listener;
