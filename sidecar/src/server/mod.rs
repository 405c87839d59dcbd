//! What surrounds the core: its socket, the clock, and tokio for the tiers. One thread runs all but the tiers' tasks.

mod calls;
mod doorbell;
mod listener;
mod runner;
mod service;

pub(crate) use self::doorbell::Doorbell;
pub(crate) use self::listener::Listener;
pub(crate) use self::service::Service;
