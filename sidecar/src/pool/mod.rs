//! The pool's two files: `data`, which clients map to read and write chunks, and `control`, which describes
//! it. Both outlive the sidecar.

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
mod sparse;
mod sysfs;
mod takeover;
mod topology;
mod verdict;

pub use self::access::{Access, Pages};
pub use self::checks::CHECKS;
pub use self::files::Files;
pub use self::heap::HugeHeap;
pub use self::mapping::Segment;
pub use self::open::{GROWTH_POLL, Pool};
pub use self::paths::resolve;
pub use self::permissions::{MODE, check_may_replace};
pub use self::takeover::Interrupted;
pub use self::verdict::Verdict;
