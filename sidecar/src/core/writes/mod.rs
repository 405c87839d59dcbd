//! What is owed to each tier: chunks, deletions, and the note of erasures.

mod backlog;
mod deletions;
mod freshness;
mod note;
mod writer;

pub(crate) use self::writer::{Mark, News, Writer};
