//! How a caller's memory is paired with the pool, each of which may be in pieces, and how the host copies it.

mod crew;
pub(crate) mod host;
mod job;
mod loops;
mod moves;
mod plan;

pub use self::moves::Direction;
pub(crate) use self::moves::Move;
pub(crate) use self::plan::{Plan, Row};
