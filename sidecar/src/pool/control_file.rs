//! The control segment's file and the locks on it. Byte 0 is locked by the one sidecar that serves the pool,
//! and each client locks a byte of its own for as long as it has the pool mapped.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::control::{Control, Format, Geometry, HEADER_BYTES};
use kvsidecar_protocol::{ClientId, LayoutId};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::files::{open_shared, reserve};
use super::mapping::Mapping;

/// How long a sidecar that was just killed may take to let go.
const PREDECESSOR_GRACE: Duration = Duration::from_secs(1);

pub type Segment = Arc<Mapping>;

pub struct ControlFile {
    file: File,
    path: PathBuf,
}

impl ControlFile {
    /// Opens the file, which is made empty if it is missing, and takes the sidecar's lock.
    pub fn lock(path: &Path) -> Result<Self> {
        let deadline = Instant::now() + PREDECESSOR_GRACE;
        loop {
            let file = open_shared(path)?;
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&write_lock(0, 1))) {
                // The last holder may have replaced the file between our opening and locking it.
                Ok(_)
                    if fs::metadata(path)
                        .is_ok_and(|now| file.metadata().is_ok_and(|our| our.ino() == now.ino())) =>
                {
                    return Ok(Self { file, path: path.to_owned() });
                }
                Ok(_) | Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot lock {path:?}")),
            }
            if Instant::now() > deadline {
                bail!(
                    "another sidecar is serving this pool (it has locked {path:?}): stop it, or set --pool"
                );
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn format(&self) -> Result<Format> {
        if self.bytes()? < HEADER_BYTES {
            return Ok(Format::Damaged);
        }
        Ok(Format::of(&Mapping::new(&self.file, 0, HEADER_BYTES)?))
    }

    /// Extends the file with zeros if it is too short for `geometry`.
    pub fn map(&self, geometry: Geometry) -> Result<Control<Segment>> {
        Ok(Control::new(self.segment(geometry)?, geometry))
    }

    pub fn truncate(&self, geometry: Geometry) -> io::Result<()> {
        self.file.set_len(geometry.control_bytes())
    }

    /// Has `fill` write a new segment, which then takes this one's place in one step. No client may be left.
    pub fn replace<T>(
        &mut self,
        geometry: Geometry,
        fill: impl FnOnce(&Control<Segment>) -> Result<T>,
    ) -> Result<T> {
        self.remove_draft();
        let mut draft = Self::lock(&self.draft_path())?;
        let filled = fill(&Control::format(draft.segment(geometry)?, geometry, new_layout()?))?;
        fs::rename(&draft.path, &self.path).with_context(|| format!("cannot replace {:?}", self.path))?;
        std::mem::swap(&mut self.file, &mut draft.file);
        Ok(filled)
    }

    /// Removes what a sidecar left if it died in `replace`.
    pub fn remove_draft(&self) {
        let _ = fs::remove_file(self.draft_path());
    }

    /// Takes a client's lock, which lasts until every process that has the returned file has closed it.
    pub fn lock_as(&self, client: ClientId) -> Result<File> {
        let file = open_shared(&self.path)?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&write_lock(client.0, 1)))
            .with_context(|| format!("cannot lock {:?}", self.path))?;
        Ok(file)
    }

    pub fn is_alive(&self, client: ClientId) -> bool {
        ClientId::RANGE.contains(&client.0) && self.is_locked(client.0, 1)
    }

    pub fn has_clients(&self) -> bool {
        self.is_locked(ClientId::RANGE.start, 0)
    }

    /// In doubt, it is: taking a living client for dead would be unsafe.
    fn is_locked(&self, start: u64, length: u64) -> bool {
        let mut lock = write_lock(start, length);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err()
            || i32::from(lock.l_type) != libc::F_UNLCK
    }

    fn segment(&self, geometry: Geometry) -> Result<Segment> {
        let bytes = geometry.control_bytes();
        reserve(&self.file, 0..bytes)
            .with_context(|| format!("cannot give {:?} its {bytes} bytes", self.path))?;
        Ok(Arc::new(
            Mapping::new(&self.file, 0, bytes).with_context(|| format!("cannot map {:?}", self.path))?,
        ))
    }

    fn draft_path(&self) -> PathBuf {
        self.path.with_extension("control-draft")
    }
}

pub fn new_layout() -> Result<LayoutId> {
    Ok(LayoutId(getrandom::u64()? >> 1))
}

/// A length of 0 reaches to the last possible byte.
fn write_lock(start: u64, length: u64) -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: start as _, l_len: length as _, l_pid: 0 }
}
