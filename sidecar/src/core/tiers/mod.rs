//! The core's side of the tiers: the tasks that it gives them, and what it knows of each.

mod link;
mod pace;
mod purge;
mod state;
mod task;

pub use self::pace::Pace;
pub use self::purge::{Purge, Purged};
pub use self::state::{Tier, Tiers};
pub use self::task::{Answer, Command, Event, Fault, Header, Held, Received, Removal, TaskId, Traits, Work};
