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

pub use self::interface::{Event, Lru, Policy, Use};
pub use self::learned::Learned;
pub use self::snapshot::Snapshot;
pub use self::usage::{Call, Usage};
