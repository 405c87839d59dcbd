//! The one thread that owns the store: socket, decode, store, reply.

mod doorbell;
mod listener;
mod service;

pub use self::doorbell::Doorbell;
pub use self::listener::Listener;
pub use self::service::Service;
