//! What sidecars leave for each other in a shared tier: their erasures, their engines, what they keep, and the lists of their pools.
//! No sidecar knows of another in any other way.

pub(crate) mod erasures;
mod exchange;
mod keeps;
mod membership;
mod slots;

pub(crate) use self::exchange::Exchange;
pub(crate) use self::keeps::KeptExchange;
pub(crate) use self::membership::Membership;
pub(crate) use self::slots::Slots;
