//! Where the pool's pages come from, and whether they may be swapped out: `--numa` and `--lock`.
#![allow(unsafe_code)]

use std::io;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use nix::errno::Errno;
use nix::libc::{self, c_ulong};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::mapping::Mapping;
use super::medium::Medium;
use super::sysfs::Sysfs;
use super::topology;
use crate::config::Config;

/// Move the pages that are elsewhere and that no other process has mapped.
const MPOL_MF_MOVE: c_ulong = 2;

/// A node that this process may take memory from.
#[derive(Clone, Copy)]
pub(crate) struct Node(pub u16);

impl Node {
    pub(crate) fn of(config: &Config, medium: Medium) -> Result<Option<Self>> {
        let Some(wanted) = &config.numa else { return Ok(None) };
        ensure!(
            matches!(medium, Medium::Tmpfs | Medium::Hugetlbfs { .. }),
            "the memory of {medium} cannot be moved to a node: drop --numa, or put --pool on a tmpfs or hugetlbfs"
        );
        let node = Self(topology::node(Sysfs::REAL, wanted)?);
        match node.run(|| Ok(())) {
            Ok(()) => Ok(Some(node)),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => bail!(
                "this process may not use NUMA node {}: add it to the cgroup's cpuset.mems (Docker's --cpuset-mems)",
                node.0
            ),
            Err(error) => Err(error).context(
                "--numa needs set_mempolicy and mbind, which the usual seccomp profiles allow only with the \
                 SYS_NICE capability: add that, or drop --numa and confine the container with cpuset.mems",
            ),
        }
    }

    /// Does `work` on a thread whose pages all come from this node. hugetlbfs heeds nothing else.
    pub(crate) fn run(self, work: impl FnOnce() -> io::Result<()> + Send) -> io::Result<()> {
        let bound = || {
            let (mask, bits) = self.mask();
            // SAFETY: the kernel only reads the mask, which has that many bits.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, mask.as_ptr(), bits)
            })?;
            work()
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, bound)?.join().expect("the work does not panic")
        })
    }

    /// On a tmpfs this stays with the file, so that no client's access or swapping moves a page away.
    pub(crate) fn bind(self, mapping: &Mapping, range: std::ops::Range<u64>) -> io::Result<()> {
        let ((mask, bits), length) = (self.mask(), range.end - range.start);
        let start = mapping.address(range.start, length);
        // SAFETY: the range is mapped and keeps its contents, and the mask has that many bits.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                length,
                libc::MPOL_BIND as c_ulong,
                mask.as_ptr(),
                bits,
                MPOL_MF_MOVE,
            )
        })?;
        Ok(())
    }

    /// The kernel ignores the last bit that it is told of, so there is a word to spare.
    fn mask(self) -> (Vec<c_ulong>, usize) {
        let (node, width) = (usize::from(self.0), c_ulong::BITS as usize);
        let mut mask = vec![0; node / width + 2];
        mask[node / width] = 1 << (node % width);
        let bits = mask.len() * width;
        (mask, bits)
    }
}

/// Locks each page of the mapping from when it is first mapped. The limit is charged for all of them now.
pub(crate) fn lock(mapping: &Mapping) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, most, most);
    let bytes = mapping.bytes();
    // SAFETY: the range is mapped, and locking does not change it.
    let locked =
        unsafe { libc::mlock2(mapping.address(0, bytes).cast(), bytes as usize, libc::MLOCK_ONFAULT) };
    Errno::result(locked).map(drop).with_context(|| {
        format!(
            "--lock needs a memlock limit of {}, and it is {}: raise it (`ulimit -l`, Docker's `--ulimit \
             memlock=-1`, systemd's LimitMEMLOCK), add the IPC_LOCK capability, or drop --lock",
            ByteSize(bytes),
            ByteSize(most)
        )
    })
}
