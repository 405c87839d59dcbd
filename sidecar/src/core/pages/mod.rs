//! Who owns each page of the pool. A page is free, set aside, or belongs to one part. A part lives while a chunk
//! names it or a client holds it, and no timer ever ends a hold.

mod free;
mod holds;
mod parts;
mod scrub;

pub(crate) use self::free::{FreePages, Runs};
pub(crate) use self::holds::{Client, Clients, Hold};
pub(crate) use self::parts::{Pages, Part, extents};
