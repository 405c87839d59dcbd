//! All that can be known of a pool before it is opened. `serve` stops at the first check that fails, and `doctor`
//! reports every one. No check changes anything. All but `pool` also hold for a pool that is being served, even by
//! this process.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::control_file::Found;
use super::data::STEP;
use super::files::Files;
use super::mapping::{HUGE_PAGE, Mapping};
use super::medium::Medium;
use super::permissions::{check_may_replace, check_may_share};
use super::placement::{self, Node};
use super::sysfs::{Sysfs, meminfo, value};
use super::verdict::Verdict;
use super::{locks, ranges, room, topology};
use crate::config::Config;

type Check = fn(&Config, &Files) -> Result<Verdict>;

pub(crate) const CHECKS: [(&str, Check); 10] = [
    ("pool", pool),
    ("medium", medium),
    ("permissions", permissions),
    ("format", format),
    ("volume", volume),
    ("memory", |config, files| room::check_memory(files, config.geometry)),
    ("reuse", |config, files| room::check_filters(files, config.geometry, config.reuse.filter_bytes())),
    ("numa", numa),
    ("huge pages", huge_pages),
    ("memlock", memlock),
];

fn pool(config: &Config, files: &Files) -> Result<Verdict> {
    locks::check_is_unclaimed(&files.control)?;
    let (path, medium, bytes) = (&files.data, files.medium, config.geometry.data_bytes());
    if let Medium::Hugetlbfs { .. } = medium {
        locks::check_is_unclaimed(path)?;
    }
    files.check_is_ours()?;
    if let Medium::Device(_) = medium {
        ranges::check(files, bytes)?;
        return Ok(Verdict::Fine(format!("no other sidecar is using that range of {path:?}")));
    }
    Ok(Verdict::Fine(format!("no other sidecar is serving {path:?}")))
}

fn medium(config: &Config, files: &Files) -> Result<Verdict> {
    let (path, medium, bytes) = (&files.data, files.medium, config.geometry.data_bytes());
    Ok(match medium {
        Medium::Tmpfs | Medium::Hugetlbfs { .. } => Verdict::Fine(format!("{path:?} is on {medium}")),
        Medium::Disk => Verdict::Warning(format!(
            "{path:?} is on a disk, so every chunk is also written there: put --pool on a tmpfs (an emptyDir needs \
             `medium: Memory`)"
        )),
        Medium::Device(device) => Verdict::Fine(format!(
            "{} at offset {} of {path:?}, which has {} in units of {}",
            ByteSize(bytes),
            ByteSize(files.offset),
            ByteSize(device.size_bytes),
            ByteSize(device.alignment)
        )),
    })
}

fn permissions(config: &Config, files: &Files) -> Result<Verdict> {
    if files.owns_data() {
        check_may_share(&files.data)?;
    } else {
        files.open_device()?;
    }
    check_may_share(&files.control)?;
    check_may_share(&files.scopes)?;
    let found = Found::at(&files.control).unwrap_or(Found::Damaged);
    if found == Found::Nothing || found.needing_relayout(config.geometry).is_some() {
        check_may_replace(&files.control)?;
    }
    if found == Found::Nothing && files.owns_data() {
        check_may_replace(&files.data)?;
    }
    let Files { data, control, scopes, .. } = files;
    Ok(Verdict::Fine(format!("this user may write {data:?}, {control:?} and {scopes:?}")))
}

fn format(config: &Config, files: &Files) -> Result<Verdict> {
    let found = Found::at(&files.control)?;
    let Found::Pool(geometry) = found else {
        return Ok(match found {
            Found::Nothing => Verdict::Fine("there is no pool yet, so it starts empty".into()),
            _ => {
                Verdict::Warning("the control file's header is damaged, so some chunks may be dropped".into())
            }
        });
    };
    let has = format!(
        "the pool has {} in pages of {}",
        ByteSize(geometry.data_bytes()),
        ByteSize(geometry.page_bytes())
    );
    Ok(match found.needing_relayout(config.geometry) {
        None => Verdict::Fine(format!("{has}, in this release's format")),
        Some(_) => Verdict::Warning(format!(
            "{has}, so clients must unmap it and what no longer fits is dropped: keep --size and --page-size to \
             avoid that"
        )),
    })
}

fn volume(config: &Config, files: &Files) -> Result<Verdict> {
    room::check_volumes(files, config.geometry)
        .or_else(|shortage| tolerate_if_served(config, files, shortage))
}

/// A sidecar goes on serving when others take the room that its pool would have grown into, so its successor
/// does too. Only a pool that is new or resized is refused for such a shortage.
fn tolerate_if_served(config: &Config, files: &Files, shortage: anyhow::Error) -> Result<Verdict> {
    let is_unchanged = Found::at(&files.control).is_ok_and(|found| found == Found::Pool(config.geometry));
    let first_step = STEP.min(config.geometry.data_bytes());
    let has_memory = !files.owns_data() || room::allocated_bytes(&files.data) >= first_step;
    if !is_unchanged || !has_memory {
        return Err(shortage);
    }
    Ok(Verdict::Warning(format!("{shortage:#}. Until then, it serves what has grown")))
}

fn numa(config: &Config, files: &Files) -> Result<Verdict> {
    match Node::of(config, files.medium)? {
        Some(node) if files.medium == Medium::Tmpfs => {
            room::check_node(files, config.geometry.data_bytes(), node)
        }
        Some(Node(node)) => Ok(Verdict::Fine(format!("the pool's pages come from node {node}"))),
        None if files.owns_data() && topology::nodes_with_memory(Sysfs::REAL).len() > 1 => Ok(Verdict::Fine(
            "--numa is off, and the machine has several nodes: --numa gpu:N keeps the pool near a GPU".into(),
        )),
        None => Ok(Verdict::Fine("--numa is off".into())),
    }
}

fn huge_pages(config: &Config, files: &Files) -> Result<Verdict> {
    let setting = Sysfs::REAL.path("kernel/mm/transparent_hugepage/shmem_enabled");
    Ok(match files.medium {
        Medium::Hugetlbfs { page_bytes } => {
            let node = Node::of(config, files.medium).ok().flatten();
            room::check_huge_pages(files, config.geometry.data_bytes(), page_bytes, node)
                .or_else(|shortage| tolerate_if_served(config, files, shortage))?
        }
        Medium::Tmpfs if Mapping::can_collapse() && value(setting).is_some_and(|it: String| !it.contains("[deny]")) => {
            Verdict::Fine(format!("the pool gets pages of {} while the kernel has them", ByteSize(HUGE_PAGE)))
        }
        Medium::Tmpfs => Verdict::Fine(
            "this kernel gives a tmpfs none on request: for faster copies, mount it with huge=always or put --pool \
             on hugetlbfs"
                .into(),
        ),
        medium => Verdict::Fine(format!("{medium} needs none")),
    })
}

fn memlock(config: &Config, files: &Files) -> Result<Verdict> {
    let bytes = config.geometry.data_bytes();
    Ok(Verdict::Fine(if !config.lock {
        "--lock is off".into()
    } else if files.medium.is_plain_file() {
        // A process that is serving has locked its pool already, and the limit is charged for that.
        let locked = meminfo("/proc/self/status", "VmLck").unwrap_or(0);
        if bytes > locked {
            let more = Mapping::placeholder(bytes - locked).context("cannot map that much")?;
            let outcome = placement::lock(&more);
            ensure!(
                locked == 0 || outcome.is_ok(),
                "--lock needs a memlock limit of {}: restart the sidecar with that, or lower --size",
                ByteSize(bytes)
            );
            outcome?;
        }
        format!("{} may be locked", ByteSize(bytes))
    } else {
        format!("{} is never swapped out, so there is nothing to lock", files.medium)
    }))
}
