//! A client of the sidecar: the connection, the mappings of the pool, and the copies between the pool and a
//! caller's memory, on the host or on a CUDA device. It knows nothing of Python.
//!
//! A [`Session`] has every call. It reaches the sidecar through a [`Transport`], which is ZeroMQ and shared files
//! everywhere but in the store's simulation.
//!
//! The modules are in layers, and none imports one above it. From the bottom up, they are:
//!
//! 1. `error`, `fork`, `spin`, `hashing`, `piece`, `strided`, `paged`, `buffer`, `mapping`, `ledger` and `lane`;
//! 2. `transport` and `local`, which reach the sidecar, and `copy` and `cuda`, which move bytes;
//! 3. `attachment`, the mapped pool, and on it `link`, `holds`, `chain` and `devices`;
//! 4. `session`, which owns all of those;
//! 5. the session's work: `keeper`, `calls`, `registration`, `copying`, `reserve`, `read`, `write` and `transfer`.
#![warn(missing_docs, unreachable_pub)]

mod attachment;
mod buffer;
mod calls;
mod chain;
mod copy;
mod copying;
mod cuda;
mod devices;
mod error;
mod fork;
pub mod hashing;
mod holds;
mod keeper;
mod lane;
mod ledger;
mod link;
mod local;
mod mapping;
mod paged;
mod piece;
mod read;
mod registration;
mod reserve;
mod session;
mod spin;
mod strided;
mod transfer;
mod transport;
mod write;

pub use self::buffer::{Batch, Buffer, Event};
pub use self::calls::Terms;
pub use self::chain::Chain;
pub use self::copy::Direction;
pub use self::cuda::{Method, Trial};
pub use self::error::{BadTable, Fault, Result};
pub use self::fork::Origin;
pub use self::holds::Lease;
pub use self::lane::Transfer;
pub use self::mapping::Mapping;
pub use self::paged::{Paged, Plane, Tables};
pub use self::piece::Piece;
pub use self::registration::Restraint;
pub use self::session::{Counts, Notice, Options, Session};
pub use self::strided::{Axis, Field, Pattern};
pub use self::transport::{ControlWords, Exchange, MappedPool, Transport};
