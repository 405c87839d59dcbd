//! The one thread that owns the store: socket, decode, store, reply.

mod audit_breaker;
mod carrier;
mod clears;
mod deferred;
mod departures;
mod doorbell;
mod erasing;
mod listener;
mod membership;
mod observing;
mod questions;
mod service;
mod tenancy;
mod writes;

pub use self::doorbell::Doorbell;
pub use self::listener::{Caller, Listener};
pub use self::service::Service;
