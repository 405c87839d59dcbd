//! Checks that a pool fits its filesystem and the memory limit, before anything is made.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use kvsidecar_protocol::control::Geometry;
use nix::sys::statvfs::statvfs;

use super::files::{Files, directory};

pub fn check(files: &Files, geometry: Geometry) -> Result<()> {
    let needed = geometry.data_bytes() + geometry.control_bytes();
    let needs = format!(
        "the pool needs {} and {} for its records",
        ByteSize(geometry.data_bytes()),
        ByteSize(geometry.control_bytes())
    );

    let place = directory(&files.data);
    let filesystem = statvfs(place)?;
    let available = filesystem.blocks_available() * filesystem.fragment_size()
        + allocated_bytes(&files.data)
        + allocated_bytes(&files.control);
    // A tmpfs without a size reports no blocks at all.
    if filesystem.blocks() > 0 && needed > available {
        bail!(
            "{needs}, but {place:?} has {} free: lower --size, or raise the volume's size \
             (Docker's shm_size, or the emptyDir's sizeLimit)",
            ByteSize(available)
        );
    }
    if let Some(limit) = cgroup_limit().filter(|&limit| files.in_memory && needed > limit) {
        bail!(
            "{needs}, but the cgroup's memory limit is {}: lower --size, or raise the container's limit \
             (Docker's mem_limit, or resources.limits.memory)",
            ByteSize(limit)
        );
    }
    if let Some(memory) = machine_memory().filter(|&memory| files.in_memory && needed > memory) {
        bail!("{needs}, but the machine has {} of memory: lower --size", ByteSize(memory));
    }
    Ok(())
}

pub fn allocated_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}

/// The lowest limit on this process's cgroup and those above it, in either version of the interface.
fn cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(Path::new(root).join(group).join(file)).ok();
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| read(group)?.trim().parse().ok())
            .min()
    };
    memberships.lines().filter_map(limit_of).min()
}

fn machine_memory() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let kib: u64 = meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    Some(kib * 1024)
}
