//! What a pool of another size would have hit: the real store, with no bytes behind it, fed a trace or a sample
//! of live traffic.

mod curve;
mod optimum;
pub mod plot;
pub mod report;
mod simulator;
pub mod trace;

pub use self::curve::Curve;
