//! Where a pool's files are, and how they are made.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kvsidecar_protocol::messages::Location;
use shared_memory::ShmemConf;

use super::locks;
use super::medium::Medium;
use super::paths::{directory, resolve};
use super::permissions::open_shared;
use crate::config::{Config, PoolName};

pub(crate) struct Files {
    name: PoolName,
    pub data: PathBuf,
    pub control: PathBuf,
    pub scopes: PathBuf,
    pub medium: Medium,
    /// Where the pool starts in `data`.
    pub offset: u64,
}

impl Files {
    pub(crate) fn of(config: &Config) -> Result<Self> {
        let path = match &config.pool {
            PoolName::Shm(name) => Path::new("/dev/shm").join(name),
            PoolName::Path(path) => path.clone(),
        };
        let (mut data, offset) = (resolve(&path).context("bad --pool")?, config.pool_offset);
        let medium = Medium::of(&data, offset)?;
        medium.check_range(offset, config.geometry.data_bytes())?;
        if let Medium::Device(_) = medium {
            // Its ranges are told apart by its name, so it must have only one.
            data = data.canonicalize()?;
        }
        let mut name = data.file_name().expect("it was resolved").to_owned();
        let control = if medium.is_plain_file() {
            name.push(".control");
            data.with_file_name(name)
        } else {
            name.push(format!("@{offset}.control"));
            let control = resolve(&config.socket).context("bad --socket")?.with_file_name(name);
            ensure!(
                Medium::of_directory(directory(&control))?.is_plain_file(),
                "the control file goes beside the socket, and hugetlbfs cannot hold it: put --socket on a tmpfs"
            );
            control
        };
        let scopes = control.with_extension("scopes");
        ensure!(
            resolve(&config.socket).ok().is_none_or(|socket| ![&data, &control, &scopes].contains(&&socket)),
            "--socket names one of the pool's files: give each a path of its own"
        );
        Ok(Self { name: config.pool.clone(), data, control, scopes, medium, offset })
    }

    /// How much there is from the pool's start on.
    pub(crate) fn data_bytes(&self) -> u64 {
        match self.medium {
            Medium::Device(device) => device.size_bytes - self.offset,
            _ => fs::metadata(&self.data).map_or(0, |metadata| metadata.len()),
        }
    }

    pub(crate) fn owns_data(&self) -> bool {
        !matches!(self.medium, Medium::Device(_))
    }

    /// A path might name anything, so a file is taken for a pool only if it has a control file. A device always
    /// has contents, which without records are never served.
    pub(crate) fn check_is_ours(&self) -> Result<()> {
        let is_named = matches!(self.name, PoolName::Path(_));
        if is_named && self.owns_data() && self.data_bytes() > 0 && !self.control.exists() {
            bail!(
                "{:?} is not a pool: it has contents, and there is no {:?}. Remove it, or set another --pool",
                self.data,
                self.control
            );
        }
        Ok(())
    }

    /// Changes when the records can no longer be trusted to describe the data: with each boot, and, where the
    /// two are kept apart, with the data file.
    pub(crate) fn stamp(&self) -> u64 {
        let identity = match fs::metadata(&self.data) {
            Ok(found) if found.file_type().is_char_device() => found.rdev(),
            Ok(found) if !self.medium.is_plain_file() => found.dev().rotate_left(32) ^ found.ino(),
            _ => 0,
        };
        boot_id() ^ identity
    }

    /// Clients that still map the old file can then harm nobody. A device stays as it is.
    pub(crate) fn remove_data(&self) -> Result<()> {
        let _claim = match self.medium {
            Medium::Device(_) => return Ok(()),
            Medium::Hugetlbfs { .. } => Some(locks::open_locked(&self.data)?),
            Medium::Tmpfs | Medium::Disk => None,
        };
        match fs::remove_file(&self.data) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot replace {:?}", self.data))
            }
            _ => Ok(()),
        }
    }

    /// Makes the data file if need be, with a length of at least `bytes` but no memory behind it.
    pub(crate) fn open_data(&self, bytes: u64) -> Result<File> {
        let file = match (self.medium, &self.name) {
            (Medium::Device(_), _) => return self.open_device(),
            // A sidecar with its socket elsewhere has another control file, and would not meet that one's lock.
            (Medium::Hugetlbfs { .. }, _) => locks::open_locked(&self.data)?,
            (_, PoolName::Shm(name)) if !self.data.exists() => {
                let segment = ShmemConf::new().os_id(format!("/{name}")).size(bytes as usize).create();
                segment.with_context(|| format!("cannot create {:?}", self.data))?.set_owner(false);
                open_shared(&self.data)?
            }
            _ => open_shared(&self.data)?,
        };
        if file.metadata()?.len() < bytes {
            let bytes = bytes.next_multiple_of(self.medium.alignment());
            file.set_len(bytes).with_context(|| format!("cannot size {:?}", self.data))?;
        }
        Ok(file)
    }

    pub(crate) fn open_device(&self) -> Result<File> {
        OpenOptions::new().read(true).write(true).open(&self.data).with_context(|| {
            format!("cannot open {:?}: pass the device to the container, and join its group", self.data)
        })
    }

    /// Relative to the socket first, for a client that has the same volume mounted elsewhere.
    pub(crate) fn locations(&self, socket: &Path) -> Vec<Location> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let relative =
            |path| text(&pathdiff::diff_paths(path, directory(socket)).expect("both are absolute"));
        let mut locations = vec![
            Location { data: relative(&self.data), control: relative(&self.control) },
            Location { data: text(&self.data), control: text(&self.control) },
        ];
        if !self.medium.is_plain_file() {
            // The data is on a mount of its own, which does not move with the socket's.
            locations.insert(0, Location { data: text(&self.data), control: relative(&self.control) });
        }
        locations
    }
}

/// The first half of the kernel's id for this boot, or 0 if it is hidden.
fn boot_id() -> u64 {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
    id.get(..16).and_then(|half| u64::from_str_radix(half, 16).ok()).unwrap_or(0)
}
