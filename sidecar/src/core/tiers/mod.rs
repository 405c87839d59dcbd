//! The core's side of the tiers: the tasks that it gives them, and what it knows of each.

mod link;
mod pace;
mod purge;
mod state;
mod task;

pub(crate) use self::pace::Pace;
pub(crate) use self::purge::{Purge, Purged};
pub(crate) use self::state::{Tier, Tiers};
pub(crate) use self::task::{
    Answer, Command, Event, Fault, Header, Held, Received, Removal, TaskId, Traits, Work,
};
