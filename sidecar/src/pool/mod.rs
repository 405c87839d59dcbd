//! The pool's files: `data`, which clients map to read and write chunks, and `control` and `scopes`, which
//! describe it. All outlive the sidecar.

mod access;
mod cgroup;
mod checks;
mod claim;
mod control_file;
mod data;
mod dax;
mod files;
mod growth;
mod heap;
mod kept_file;
mod locks;
mod mapping;
mod medium;
mod open;
mod paths;
mod permissions;
mod placement;
mod ranges;
mod records;
mod room;
mod scopes_file;
mod sparse;
mod sysfs;
mod takeover;
mod topology;
mod verdict;

pub(crate) use self::access::{Access, Pages};
pub(crate) use self::checks::CHECKS;
pub(crate) use self::control_file::new_layout;
pub(crate) use self::files::Files;
pub use self::heap::HugeHeap;
pub(crate) use self::open::Pool;
pub(crate) use self::paths::resolve;
pub(crate) use self::permissions::{MODE, check_may_replace};
pub(crate) use self::takeover::Interrupted;
pub(crate) use self::verdict::Verdict;
