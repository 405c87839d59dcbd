//! Where a pool's two files are, and how they are made.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::messages::Location;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};
use shared_memory::ShmemConf;

use crate::config::PoolName;

/// The owner and the group may use a pool, and nobody else.
pub const MODE: u32 = 0o660;

pub struct Files {
    name: PoolName,
    pub data: PathBuf,
    pub control: PathBuf,
    /// Whether the files are gone after the machine restarts. If not, they may then be out of step.
    pub in_memory: bool,
}

impl Files {
    pub fn of(name: &PoolName) -> Result<Self> {
        let path = match name {
            PoolName::Shm(name) => Path::new("/dev/shm").join(name),
            PoolName::Path(path) => path.clone(),
        };
        let data = resolve(&path).context("bad --pool")?;
        if data.exists() && !data.is_file() {
            bail!("--pool must name a file, and {data:?} is not one");
        }
        let mut control = data.clone().into_os_string();
        control.push(".control");
        let filesystem = statfs(directory(&data))?.filesystem_type();
        if filesystem == HUGETLBFS_MAGIC {
            bail!("{data:?} is on hugetlbfs, which is not supported: use a tmpfs mounted with huge=always");
        }
        let in_memory = filesystem == TMPFS_MAGIC;
        Ok(Self { name: name.clone(), data, control: control.into(), in_memory })
    }

    pub fn data_bytes(&self) -> u64 {
        fs::metadata(&self.data).map_or(0, |metadata| metadata.len())
    }

    /// A path might name anything, so a file is taken for a pool only if it has a control file.
    pub fn check_is_ours(&self) -> Result<()> {
        if matches!(self.name, PoolName::Path(_)) && self.data_bytes() > 0 && !self.control.exists() {
            bail!(
                "{:?} is not a pool: it has contents, and there is no {:?}. Remove it, or set another --pool",
                self.data,
                self.control
            );
        }
        Ok(())
    }

    /// Clients that still map the old file can then harm nobody.
    pub fn remove_data(&self) -> Result<()> {
        match fs::remove_file(&self.data) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot replace {:?}", self.data))
            }
            _ => Ok(()),
        }
    }

    /// Makes the data file if need be, with a length of at least `bytes` but no memory behind it.
    pub fn open_data(&self, bytes: u64) -> Result<File> {
        if let PoolName::Shm(name) = &self.name
            && !self.data.exists()
        {
            let segment = ShmemConf::new().os_id(format!("/{name}")).size(bytes as usize).create();
            segment.with_context(|| format!("cannot create {:?}", self.data))?.set_owner(false);
        }
        let file = open_shared(&self.data)?;
        if file.metadata()?.len() < bytes {
            file.set_len(bytes).with_context(|| format!("cannot size {:?}", self.data))?;
        }
        Ok(file)
    }

    /// Relative to the socket first, for a client that has the same volume mounted elsewhere.
    pub fn locations(&self, socket: &Path) -> Vec<Location> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let relative =
            |path| text(&pathdiff::diff_paths(path, directory(socket)).expect("both are absolute"));
        vec![
            Location { data: relative(&self.data), control: relative(&self.control) },
            Location { data: text(&self.data), control: text(&self.control) },
        ]
    }
}

/// The absolute form of a path whose directory exists.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    let name = absolute.file_name().with_context(|| format!("{path:?} names no file"))?;
    let parent = directory(&absolute);
    Ok(parent.canonicalize().with_context(|| format!("cannot use the directory {parent:?}"))?.join(name))
}

pub fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn open_shared(path: &Path) -> Result<File> {
    let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(MODE).open(path);
    let file = file.with_context(|| format!("cannot open {path:?}"))?;
    // The umask may have taken the group's bits. A file that was given wider access keeps it.
    let mode = file.metadata()?.permissions().mode();
    if mode & MODE != MODE {
        file.set_permissions(Permissions::from_mode(mode | MODE))
            .with_context(|| format!("cannot share {path:?}"))?;
    }
    Ok(file)
}

/// Puts memory behind a range. Without this, touching it would raise SIGBUS once the filesystem is full.
pub fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    loop {
        match fallocate(file, FallocateFlags::empty(), range.start as _, (range.end - range.start) as _) {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
}
