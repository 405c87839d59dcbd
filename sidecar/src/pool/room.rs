//! Checks that a pool fits its volumes, the memory limits and the huge pages, before anything is made.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use kvsidecar_protocol::control::Geometry;
use nix::sys::statvfs::statvfs;

use super::control_file::Found;
use super::files::Files;
use super::mapping::Mapping;
use super::medium::Medium;
use super::paths::directory;
use super::placement::Node;
use super::sysfs::{Sysfs, meminfo, value};
use super::topology::node_directory;
use super::verdict::Verdict;
use super::{cgroup, scopes_file};

/// For the sidecar's own memory, before its index and the tiers' buffers.
const HEADROOM: u64 = 64 << 20;

pub(crate) fn check_volumes(files: &Files, geometry: Geometry) -> Result<Verdict> {
    let (data, mut control) = (geometry.data_bytes(), geometry.control_bytes() + scopes_file::RESERVED_BYTES);
    let has_data = allocated_bytes(&files.data);
    let has_control =
        allocated_bytes(&files.control) + allocated_bytes(&files.scopes).min(scopes_file::RESERVED_BYTES);
    let mut peak = data;
    if let Some(old) = Found::at(&files.control).ok().and_then(|found| found.needing_relayout(geometry)) {
        // The old layout goes only once the new one is complete.
        (peak, control) = (data.max(has_data), control + old.control_bytes());
    }
    let (data, records) = (ByteSize(data), ByteSize(control));
    if files.medium.is_plain_file() {
        let needs = format!("the pool needs {data} and {records} for its records");
        return check_volume(&files.data, &needs, peak + control, has_data + has_control);
    }
    if files.owns_data() {
        check_volume(&files.data, &format!("the pool needs {data}"), data.0, has_data)?;
    }
    check_volume(&files.control, &format!("the pool needs {records} for its records"), control, has_control)
}

fn check_volume(file: &Path, needs: &str, needed: u64, allocated: u64) -> Result<Verdict> {
    let place = directory(file);
    let volume = statvfs(place)?;
    // One without a size reports no blocks at all.
    if volume.blocks() == 0 {
        return Ok(Verdict::Fine(format!("{needs}, and {place:?} has no limit")));
    }
    let available =
        volume.blocks_available().saturating_mul(volume.fragment_size()).saturating_add(allocated);
    ensure!(
        needed <= available,
        "{needs}, but {place:?} has {} free: lower --size, or raise the volume's size \
         (Docker's shm_size, or the emptyDir's sizeLimit)",
        ByteSize(available)
    );
    Ok(Verdict::Fine(format!("{needs}, and {place:?} has {} free", ByteSize(available))))
}

/// The ordinary memory that the pool's files need, and how much of that they have already.
fn memory_of(files: &Files, geometry: Geometry) -> Result<(u64, u64)> {
    let mut needed = 0;
    let mut allocated = 0;
    for (path, bytes) in [(&files.data, geometry.data_bytes()), (&files.control, geometry.control_bytes())] {
        if (path == &files.control || files.owns_data())
            && Medium::of_directory(directory(path))? == Medium::Tmpfs
        {
            needed += bytes;
            allocated += allocated_bytes(path);
        }
    }
    Ok((needed, allocated))
}

pub(crate) fn check_memory(files: &Files, geometry: Geometry) -> Result<Verdict> {
    let (needed, allocated) = memory_of(files, geometry)?;
    let needs = match files.medium {
        Medium::Tmpfs => format!(
            "the pool needs {} and {} for its records",
            ByteSize(geometry.data_bytes()),
            ByteSize(geometry.control_bytes())
        ),
        _ => format!("the pool needs {} of ordinary memory", ByteSize(needed)),
    };
    let raise =
        "lower --size, or raise the container's limit (Docker's mem_limit, or resources.limits.memory)";
    let (limit, total) = (cgroup::memory_limit(), meminfo("/proc/meminfo", "MemTotal"));
    if let Some(limit) = limit {
        ensure!(needed <= limit, "{needs}, but the cgroup's memory limit is {}: {raise}", ByteSize(limit));
    }
    if let Some(total) = total {
        ensure!(needed <= total, "{needs}, but the machine has {} of memory: lower --size", ByteSize(total));
    }
    let available = meminfo("/proc/meminfo", "MemAvailable").map(|available| available + allocated);
    Ok(match (limit.map(ByteSize), available.map(ByteSize)) {
        (Some(limit), _) if needed + HEADROOM > limit.0 => Verdict::Warning(format!(
            "{needs}, so the cgroup's limit of {limit} leaves the sidecar less than {}: {raise}",
            ByteSize(HEADROOM)
        )),
        (_, Some(available)) if needed > available.0 => Verdict::Warning(format!(
            "{needs}, but the machine has {available} to spare, so processes may be killed: lower --size"
        )),
        (Some(limit), _) => Verdict::Fine(format!("{needs}, and the cgroup's limit is {limit}")),
        (None, _) => Verdict::Fine(format!("{needs}, and the cgroup has no limit")),
    })
}

/// The reuse statistics' filters are made at the first lookup, where a lack of memory would end the process.
pub(crate) fn check_filters(files: &Files, geometry: Geometry, bytes: u64) -> Result<Verdict> {
    let needs = format!("the reuse statistics need {}", ByteSize(bytes));
    let advice = "lower --reuse-chunks, or raise --reuse-error";
    let mapped = geometry.data_bytes() + geometry.control_bytes();
    ensure!(
        Mapping::placeholder(mapped.saturating_sub(mapped_here(files)) + bytes + HEADROOM).is_ok(),
        "{needs} beside the pool's {}, which is past this process's address space (ulimit -v): {advice}",
        ByteSize(mapped)
    );
    let limit = cgroup::memory_limit().into_iter().chain(meminfo("/proc/meminfo", "MemTotal")).min();
    let spare = limit.unwrap_or(u64::MAX).saturating_sub(memory_of(files, geometry)?.0);
    // Filters that fit the headroom are no more than `check_memory` warns of.
    ensure!(
        bytes <= spare.max(HEADROOM),
        "{needs}, but the pool leaves {} of memory: {advice}",
        ByteSize(spare)
    );
    Ok(Verdict::Fine(needs))
}

/// How much of the pool's files this process has mapped, which is nothing unless it serves them.
fn mapped_here(files: &Files) -> u64 {
    let length = |line: &str| {
        let path = Path::new(&line[line.find('/')?..]);
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let bytes = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
        (path == files.data || path == files.control).then_some(bytes)
    };
    fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(length).sum()
}

/// For a pool on a tmpfs.
pub(crate) fn check_node(files: &Files, bytes: u64, Node(node): Node) -> Result<Verdict> {
    let read = |name| meminfo(node_directory(Sysfs::REAL, node).join("meminfo"), name).unwrap_or(0);
    let (needs, total) = (format!("the pool needs {}", ByteSize(bytes)), ByteSize(read("MemTotal")));
    ensure!(bytes <= total.0, "{needs}, but NUMA node {node} has {total}: lower --size, or change --numa");
    let spare =
        read("MemFree") + read("Active(file)") + read("Inactive(file)") + allocated_bytes(&files.data);
    Ok(if bytes > spare {
        Verdict::Warning(format!(
            "{needs}, but node {node} has {} to spare, so processes may be killed: lower --size, or change --numa",
            ByteSize(spare)
        ))
    } else {
        Verdict::Fine(format!("{needs}, and node {node} has {total}"))
    })
}

/// For a pool on hugetlbfs.
pub(crate) fn check_huge_pages(
    files: &Files,
    bytes: u64,
    page_bytes: u64,
    node: Option<Node>,
) -> Result<Verdict> {
    let needs = format!("the pool needs {} huge pages of {}", bytes / page_bytes, ByteSize(page_bytes));
    if let Some(limit) = cgroup::huge_page_limit(page_bytes) {
        ensure!(
            bytes <= limit,
            "{needs}, but the cgroup allows {}: lower --size, or raise the container's resources.limits.hugepages-*",
            limit / page_bytes
        );
    }
    let kind = format!("hugepages/hugepages-{}kB", page_bytes >> 10);
    let machine = Sysfs::REAL.path("kernel/mm").join(&kind);
    let source = node.map_or(machine.clone(), |node| node_directory(Sysfs::REAL, node.0).join(kind));
    let Some(free) = value::<u64>(source.join("free_hugepages")) else {
        return Ok(Verdict::Warning(format!("{needs}, and {source:?} does not say how many are free")));
    };
    let count = |name| value::<u64>(machine.join(name)).unwrap_or(0);
    let free = free.min(count("free_hugepages").saturating_sub(count("resv_hugepages")));
    let on_demand = count("nr_overcommit_hugepages").saturating_sub(count("surplus_hugepages"));
    let available = (free + allocated_bytes(&files.data) / page_bytes).saturating_add(on_demand);
    ensure!(
        bytes / page_bytes <= available,
        "{needs}, but {available} are free: lower --size, or add {} to {:?}",
        bytes / page_bytes - available,
        source.join("nr_hugepages")
    );
    Ok(Verdict::Fine(format!("{needs}, and {available} are free")))
}

pub(crate) fn allocated_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}
