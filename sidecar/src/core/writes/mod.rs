//! What is owed to each tier: chunks, deletions, and the note of erasures.

mod backlog;
mod budget;
mod deletions;
mod freshness;
mod note;
mod queue;
mod writer;

pub(crate) use self::writer::{Mark, News, Writer};
