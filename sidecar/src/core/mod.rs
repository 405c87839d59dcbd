//! All that the sidecar decides, as one state machine with no I/O. Messages, tier events and the time go in, and
//! replies and tier commands come out. `docs/internals/architecture.md` follows a lookup and a clear through it.

#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod books;
mod clears;
mod context;
mod deferred;
mod departures;
mod fetch;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handler;
mod host;
mod ids;
mod index;
mod keeps;
mod lookups;
mod miss;
mod output;
mod pages;
mod pins;
mod policy;
mod query;
mod question;
mod reception;
mod relay;
mod scopes;
mod statistics;
mod store;
mod tenancy;
#[cfg(test)]
mod tests;
mod tiers;
mod upkeep;
mod writes;

pub(crate) use self::handler::{Core, Input, Settings};
pub(crate) use self::host::{Control, Host, Now, Table};
pub(crate) use self::keeps::{Book, KeptRecord};
pub(crate) use self::miss::Miss;
pub(crate) use self::output::{Answered, Asker, Caller, Observation, Output, Timed};
pub(crate) use self::policy::Event as PolicyEvent;
pub(crate) use self::query::Query;
pub(crate) use self::scopes::{
    ERASURE_BYTES, Erasure, Origin, Reach, SCOPE_BYTES, ScopeName, Scopes, Selector, Stamp,
};
pub(crate) use self::statistics::TenantUsage;
pub(crate) use self::store::{ChunkList, ListDraft, Store, Survey, carry_over, get, put, restore};
pub(crate) use self::tiers::{
    Answer, Command, Event, Fault, Header, Held, Purge, Purged, Received, Removal, TaskId, Traits, Work,
};
pub(crate) use self::writes::Mark;
