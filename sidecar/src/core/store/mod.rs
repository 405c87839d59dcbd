//! The pool as a whole: `Store` keeps its parts in step, and the other files are what can be done with one.
//!
//! Every change that a restart must know of is recorded before the call returns, in an order that is safe to stop
//! at any point.

mod cached;
pub(crate) mod get;
mod kept;
mod list;
pub(crate) mod put;
mod relayout;
mod restore;
pub(super) mod room;
mod state;
mod survey;

pub(crate) use self::cached::Cached;
pub(crate) use self::list::{ChunkList, ListDraft, PastUse};
pub(crate) use self::relayout::carry_over;
pub(crate) use self::restore::restore;
pub(crate) use self::state::{Change, Pinned, Store};
pub(crate) use self::survey::Survey;
