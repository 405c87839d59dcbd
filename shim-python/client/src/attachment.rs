//! The pool as this process has it mapped. The sidecar takes the client for alive for exactly as long as this
//! exists.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::Found;
use kvsidecar_protocol::{ClientId, Extent, LayoutId};

use crate::cuda::Pinned;
use crate::error::{Fault, Result};
use crate::ledger::Ledger;
use crate::mapping::Mapping;
use crate::piece::Piece;
use crate::transport::{ControlWords, MappedPool};

/// Populating takes a lock that the process's other calls to mmap wait for, so it goes in short steps.
const POPULATE_STEP: u64 = 8 << 20;

pub(crate) struct Attachment {
    pub(crate) id: ClientId,
    pub(crate) layout: LayoutId,
    /// The data file.
    pub(crate) path: PathBuf,
    pub(crate) ledger: Ledger,
    // Dropped in this order, so that the lock outlasts all access to the data.
    pub(crate) pinned: Pinned,
    pub(crate) data: Mapping,
    control: Box<dyn ControlWords>,
}

impl Attachment {
    /// Call it on the thread that settles the ledger.
    pub(crate) fn new(pool: MappedPool, layout: LayoutId) -> Self {
        let MappedPool { client, path, data, control } = pool;
        let pinned = Pinned::new(data.start());
        Self { id: client, layout, path, ledger: Ledger::new(), pinned, data, control }
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.header(Header::Epoch)
    }

    /// Whether the sidecar has asked its clients to map the pool anew.
    pub(crate) fn is_stale(&self) -> bool {
        self.header(Header::Layout) != self.layout.0
    }

    pub(crate) fn losses(&self) -> u64 {
        self.header(Header::Losses)
    }

    pub(crate) fn usable_bytes(&self) -> u64 {
        self.header(Header::UsableBytes).min(self.data.bytes())
    }

    /// Call it after copying: if the part is still there, then it was there throughout.
    pub(crate) fn still_has(&self, part: &Found) -> bool {
        fence(Ordering::Acquire);
        self.control.word(part.word) == Some(part.generation.0)
    }

    pub(crate) fn pieces(&self, extents: &[Extent]) -> Result<Vec<Piece>> {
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

/// The thread that builds the page tables behind the pool as it grows, until it is whole or unmapped.
pub(crate) struct Populator {
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Populator {
    pub(crate) fn start(attachment: &Arc<Attachment>) -> std::io::Result<Self> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let stop = is_stopped.clone();
        let attachment = Arc::downgrade(attachment);
        let thread = std::thread::Builder::new().name("kvsidecar-map".into());
        Ok(Self { is_stopped, thread: thread.spawn(move || populate(&attachment, &stop))? })
    }

    /// Afterwards it cannot be this thread that unmaps the pool and unregisters it.
    pub(crate) fn stop(self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        let _ = self.thread.join();
    }
}

fn populate(attachment: &Weak<Attachment>, is_stopped: &AtomicBool) {
    let mut done = 0;
    while let Some(attachment) = attachment.upgrade() {
        if done == attachment.data.bytes() || attachment.is_stale() || is_stopped.load(Ordering::Relaxed) {
            return;
        }
        let end = attachment.usable_bytes().min(done + POPULATE_STEP);
        if end <= done {
            drop(attachment);
            std::thread::sleep(Duration::from_millis(20));
            continue;
        }
        // It is only a head start: a copy faults in whatever is missing.
        let _ = attachment.data.populate(done..end);
        done = end;
    }
}
