//! Which leaf to evict. Everything here is a hint: whatever a policy is told, or finds after a restart, it only
//! ever picks among leaves.

mod ages;
mod census;
mod class;
mod forecast;
mod history;
mod interface;
mod lead;
mod learned;
mod learner;
mod leaves;
mod requests;
mod snapshot;
mod usage;

pub(crate) use self::interface::{Event, Lru, Policy, Use};
pub(crate) use self::learned::Learned;
pub(crate) use self::snapshot::Snapshot;
pub(crate) use self::usage::{Call, Usage};
