//! A client of the sidecar: the connection, the mappings of the pool, and the copies between the pool and a
//! caller's memory, on the host or on a CUDA device. It knows nothing of Python.
//!
//! A [`Session`] has every call. It reaches the sidecar through a [`Transport`], which is ZeroMQ and shared files
//! everywhere but in the store's simulation.
#![warn(missing_docs, unreachable_pub)]

mod attachment;
mod buffer;
mod calls;
mod copy;
mod cuda;
mod error;
mod fork;
mod holds;
mod keeper;
mod link;
mod local;
mod mapping;
mod read;
mod reserve;
mod session;
mod spin;
mod transfer;
mod write;

pub use self::buffer::{BadTable, Batch, Blocks, Buffer, Event, Piece, Plane};
pub use self::calls::Terms;
pub use self::copy::Direction;
pub use self::cuda::{Method, Trial};
pub use self::error::{Fault, Result};
pub use self::fork::Origin;
pub use self::holds::Lease;
pub use self::link::{ControlWords, Exchange, MappedPool, Transport};
pub use self::mapping::Mapping;
pub use self::session::{Counts, Notice, Options, Session};
pub use self::transfer::Transfer;
pub use self::write::Chain;
