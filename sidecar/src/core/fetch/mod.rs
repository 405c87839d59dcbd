//! What to fetch from the tiers. A job is a query and a priority: a lookup that somebody waits for, what is left of
//! one that nobody does, a kept prefix, or a batch of warming. Jobs that lack the same key share its one read.

mod fetcher;
mod inventory;
mod job;
mod missing;
mod route;
mod search;
mod tasks;
mod warming;
mod worth;

pub(crate) use self::fetcher::{Fetcher, worth_fetching};
pub(crate) use self::job::{ChainEnd, KeptRun, Provenance, Terms};
pub(crate) use self::search::Stock;
pub(crate) use self::tasks::Finding;
