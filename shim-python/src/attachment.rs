//! The pool as this process has it mapped. The sidecar takes the client for alive for exactly as long as this
//! exists: the control file's mapping alone holds the client's lock.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::{Found, Location, Welcome};
use kvsidecar_protocol::{ClientId, Extent, LayoutId};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::copy::{Piece, Registration};
use crate::error::{Fault, Result};
use crate::fork;
use crate::holds::Ledger;
use crate::mapping::Mapping;

/// Populating takes a lock that the process's other calls to mmap wait for, so it goes in short steps.
const POPULATE_STEP: u64 = 8 << 20;

pub struct Attachment {
    pub id: ClientId,
    pub layout: LayoutId,
    /// The data file.
    pub path: PathBuf,
    pub ledger: Ledger,
    // Dropped in this order, so that the lock outlasts all access to the data.
    pub registration: Registration,
    pub data: Mapping,
    control: Mapping,
}

impl Attachment {
    /// Call it on the thread that settles the ledger.
    pub fn map(socket: &Path, welcome: &Welcome) -> Result<Self> {
        let id = ClientId::from_random(getrandom::u64().map_err(|error| Fault::System(error.to_string()))?);
        let directory = socket.canonicalize().ok().and_then(|socket| Some(socket.parent()?.to_owned()));
        let mut failures = Vec::new();
        for location in &welcome.locations {
            match fork::held_off(|| {
                Self::map_at(directory.as_deref().unwrap_or(Path::new("/")), location, welcome, id)
            }) {
                Ok(attachment) => return Ok(attachment),
                Err(failure) => failures.push(failure),
            }
        }
        failures.dedup();
        Err(Fault::System(format!(
            "cannot map its pool ({}): mount the pool's volume here, and share a group with the sidecar",
            failures.join("; ")
        )))
    }

    fn map_at(
        directory: &Path,
        location: &Location,
        welcome: &Welcome,
        id: ClientId,
    ) -> std::result::Result<Self, String> {
        let path = directory.join(&location.control);
        let control = map_control(&path, id, welcome.layout).map_err(|error| format!("{path:?}: {error}"))?;
        let path = directory.join(&location.data);
        let data = map_data(&path, welcome.data_offset, welcome.size_bytes)
            .map_err(|error| format!("{path:?}: {error}"))?;
        Ok(Self {
            id,
            layout: welcome.layout,
            path,
            ledger: Ledger::new(),
            registration: Registration::default(),
            data,
            control,
        })
    }

    pub fn epoch(&self) -> u64 {
        self.header(Header::Epoch)
    }

    /// Whether the sidecar has asked its clients to map the pool anew.
    pub fn is_stale(&self) -> bool {
        self.header(Header::Layout) != self.layout.0
    }

    pub fn losses(&self) -> u64 {
        self.header(Header::Losses)
    }

    pub fn usable_bytes(&self) -> u64 {
        self.header(Header::UsableBytes).min(self.data.bytes())
    }

    /// Call it after copying: if the part is still there, then it was there throughout.
    pub fn still_has(&self, part: &Found) -> bool {
        fence(Ordering::Acquire);
        self.control.word(part.word) == Some(part.generation.0)
    }

    pub fn pieces(&self, extents: &[Extent]) -> Result<Vec<Piece>> {
        let piece = |extent: &Extent| {
            let address = self.data.address(extent.offset, extent.length);
            let address =
                address.ok_or_else(|| Fault::System("it gave an offset outside the pool".into()))?;
            Ok(Piece { address, length: extent.length as usize, device: None })
        };
        extents.iter().map(piece).collect()
    }

    fn header(&self, word: Header) -> u64 {
        self.control.word(8 * word as u64).unwrap_or(0)
    }
}

/// Follows the pool as it grows, populating it and registering it with CUDA, until it is whole or unmapped.
pub fn prepare(attachment: &Weak<Attachment>, cuda_device: Option<u16>) {
    let mut done = 0;
    while let Some(attachment) = attachment.upgrade().filter(|it| done < it.data.bytes() && !it.is_stale()) {
        let end = attachment.usable_bytes().min(done + POPULATE_STEP);
        if end <= done {
            drop(attachment);
            std::thread::sleep(Duration::from_millis(20));
            continue;
        }
        // Both are only head starts: a copy does them itself if need be, and reports what fails.
        let _ = attachment.data.populate(done..end);
        done = end;
        if let Some(device) = cuda_device
            && (done.is_multiple_of(kvsidecar_protocol::PIECE_BYTES) || done == attachment.data.bytes())
        {
            let _ = attachment.registration.extend(device, &attachment.data, done, done);
        }
    }
}

fn map_control(path: &Path, id: ClientId, layout: LayoutId) -> io::Result<Mapping> {
    let file = File::open(path)?;
    let (l_type, l_whence) = (libc::F_RDLCK as _, libc::SEEK_SET as _);
    fcntl(
        &file,
        FcntlArg::F_OFD_SETLK(&libc::flock { l_type, l_whence, l_start: id.0 as _, l_len: 1, l_pid: 0 }),
    )?;
    let mut word = [0; 8];
    file.read_exact_at(&mut word, 8 * Header::Layout as u64)?;
    if u64::from_le_bytes(word) != layout.0 {
        return Err(io::Error::other("it belongs to another pool"));
    }
    Mapping::new(&file, 0, file.metadata()?.len(), false)
}

fn map_data(path: &Path, offset: u64, bytes: u64) -> io::Result<Mapping> {
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    let metadata = file.metadata()?;
    // Touching a mapping past its file's end raises SIGBUS. A device has no length.
    if metadata.is_file() && metadata.len() < offset.saturating_add(bytes) {
        return Err(io::Error::other("it is shorter than the pool"));
    }
    Mapping::new(&file, offset, bytes, true)
}
