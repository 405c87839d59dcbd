//! What a pool's memory is made of, and the rules that come with it.

use std::fmt;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};

use super::dax::Device;
use super::paths::directory;
use super::sysfs::Sysfs;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Medium {
    Tmpfs,
    /// It outlasts a restart of the machine, after which it may be out of step with its records.
    Disk,
    Hugetlbfs {
        page_bytes: u64,
    },
    /// The pool is a range of it. It is only ever mapped: never made, sized, locked, read, written or removed.
    Device(Device),
}

impl Medium {
    pub(crate) fn of(path: &Path, offset: u64) -> Result<Self> {
        let found = fs::metadata(path).ok();
        match &found {
            Some(found) if found.file_type().is_char_device() => {
                let device = Device::find(Sysfs::REAL, found.rdev());
                return Ok(Self::Device(device.with_context(|| format!("cannot use {path:?} as a pool"))?));
            }
            Some(found) if !found.is_file() => {
                bail!("--pool must name a file or a DAX device, and {path:?} is neither")
            }
            _ => {}
        }
        let medium = Self::of_directory(directory(path))?;
        match (medium, found) {
            _ if offset == 0 => {
                ensure!(
                    path.exists() || directory(path) != Path::new("/dev"),
                    "there is no device {path:?}: pass it to the container, or set another --pool"
                );
                Ok(medium)
            }
            (Self::Hugetlbfs { page_bytes }, Some(found)) if found.blocks() * 512 >= found.len() => {
                Ok(Self::Device(Device { size_bytes: found.len(), alignment: page_bytes }))
            }
            _ => bail!(
                "--pool-offset needs a DAX device, or a hugetlbfs file that fallocate has filled, and {path:?} is \
                 neither"
            ),
        }
    }

    pub(crate) fn of_directory(path: &Path) -> Result<Self> {
        let filesystem = statfs(path).with_context(|| format!("cannot use the directory {path:?}"))?;
        Ok(match filesystem.filesystem_type() {
            TMPFS_MAGIC => Self::Tmpfs,
            HUGETLBFS_MAGIC => Self::Hugetlbfs { page_bytes: filesystem.block_size() as u64 },
            _ => Self::Disk,
        })
    }

    /// What a mapping's offset and length must be multiples of.
    pub(crate) fn alignment(self) -> u64 {
        match self {
            Self::Tmpfs | Self::Disk => 1,
            Self::Hugetlbfs { page_bytes } => page_bytes,
            Self::Device(device) => device.alignment,
        }
    }

    /// If not, it is never swapped out, and cannot hold the control file.
    pub(crate) fn is_plain_file(self) -> bool {
        matches!(self, Self::Tmpfs | Self::Disk)
    }

    pub(crate) fn check_range(self, offset: u64, bytes: u64) -> Result<()> {
        let alignment = self.alignment();
        for (flag, value) in [("--pool-offset", offset), ("--size", bytes)] {
            ensure!(
                value.is_multiple_of(alignment),
                "{flag} gives {value} bytes, but {self} takes only multiples of {}: set it to {}MiB",
                ByteSize(alignment),
                (value - value % alignment).max(alignment).div_ceil(1 << 20)
            );
        }
        if let Self::Device(device) = self {
            ensure!(
                offset.checked_add(bytes).is_some_and(|end| end <= device.size_bytes),
                "the pool needs {} from offset {}, but the device has {} in all: lower --size or --pool-offset",
                ByteSize(bytes),
                ByteSize(offset),
                ByteSize(device.size_bytes)
            );
        }
        Ok(())
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tmpfs => "a tmpfs",
            Self::Disk => "a disk",
            Self::Hugetlbfs { .. } => "hugetlbfs",
            Self::Device(_) => "a device",
        })
    }
}
