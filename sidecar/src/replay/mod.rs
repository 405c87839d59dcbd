//! What a pool of another size would have hit: the real store, with no bytes behind it, fed a trace or a sample
//! of live traffic.

mod curve;
pub(crate) mod json;
mod optimum;
pub(crate) mod plot;
pub(crate) mod report;
mod row;
mod simulator;
pub(crate) mod trace;

pub(crate) use self::curve::Curve;
