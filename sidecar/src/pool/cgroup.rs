//! The limits on this process's cgroup and those above it, in either version of the interface.

use std::fs;
use std::path::Path;

use super::sysfs::value;

pub(super) fn memory_limit() -> Option<u64> {
    lowest("memory", "memory")
}

pub(super) fn huge_page_limit(page_bytes: u64) -> Option<u64> {
    let size = match page_bytes.ilog2() {
        30.. => format!("{}GB", page_bytes >> 30),
        20.. => format!("{}MB", page_bytes >> 20),
        _ => format!("{}KB", page_bytes >> 10),
    };
    lowest("hugetlb", &format!("hugetlb.{size}"))
}

fn lowest(controller: &str, resource: &str) -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (tree, suffix) = match controllers {
            "" => ("", "max"),
            _ if controllers.split(',').any(|name| name == controller) => (controller, "limit_in_bytes"),
            _ => return None,
        };
        let (root, file) = (Path::new("/sys/fs/cgroup").join(tree), format!("{resource}.{suffix}"));
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| value::<u64>(root.join(group).join(&file))).min()
    };
    // Version 1 gives a huge number for no limit.
    memberships.lines().filter_map(limit_of).min().filter(|&limit| limit < 1 << 62)
}
