//! What chunks are filed under. A scope is a model and a tenant, with its quota, its erasures and its audits' stop.

mod audits;
mod erasures;
mod models;
mod name;
mod records;
mod table;
mod tenants;

pub(crate) use self::erasures::{ErasureSet, Origin, Stamp};
pub(crate) use self::name::{Erasure, Reach, ScopeName, Selector, digest};
pub(crate) use self::records::{ERASURE_BYTES, SCOPE_BYTES};
pub(crate) use self::table::{Scope, Scopes};
pub(crate) use self::tenants::{Demand, Donors};
