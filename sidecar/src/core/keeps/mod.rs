//! Prefixes that are held under names. The store keeps their chunks from eviction, the fetcher brings back those
//! that the pool lacks, and the tiers carry the names to the other sidecars.

mod book;
mod keeper;
mod record;
#[cfg(test)]
mod tests;

pub(crate) use self::book::Book;
pub(super) use self::keeper::Keeper;
pub(crate) use self::record::KeptRecord;
