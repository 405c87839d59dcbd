//! Takes new settings while serving. A restart keeps the pool, so a reload is one: the process checks the settings,
//! finishes what a restart would lose, and executes itself again.

mod checks;
mod handover;
mod watcher;

pub(crate) use self::handover::Handover;
pub(crate) use self::watcher::{Inputs, Watcher};
