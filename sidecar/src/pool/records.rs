//! The memory behind the control file's records. It grows with the pool, and a takeover reads only the
//! records that were ever used, so that the time to start does not depend on the pool's size.

use std::fs::File;
use std::io;

use kvsidecar_protocol::control::{Control, Geometry};
use kvsidecar_protocol::{ClientId, PIECE_BYTES};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::mapping::Segment;
use super::sparse::{self, Touched};
use crate::core::{Scopes, Survey};

pub(crate) struct Records {
    file: File,
    geometry: Geometry,
    /// Elsewhere the whole file is reserved at once, which on a disk takes no time.
    is_lazy: bool,
}

impl Records {
    /// Gives the file its length, and memory for the header and the tables.
    pub(crate) fn new(file: &File, geometry: Geometry) -> io::Result<Self> {
        let is_lazy = fstatfs(file)?.filesystem_type() == TMPFS_MAGIC;
        if file.metadata()?.len() < geometry.control_bytes() {
            file.set_len(geometry.control_bytes())?;
        }
        let records = Self { file: file.try_clone()?, geometry, is_lazy };
        sparse::reserve(file, 0..records.end(if is_lazy { 0 } else { u64::MAX }))?;
        Ok(records)
    }

    /// How much of the data has memory for its records.
    pub(crate) fn covered_bytes(&self) -> io::Result<u64> {
        let reserved = if self.is_lazy { sparse::reserved_bytes(&self.file)? } else { u64::MAX };
        Ok(self.geometry.bytes(self.pages_within(reserved)))
    }

    /// Reserves the records of a range of the data.
    pub(crate) fn cover(&self, from: u64, to: u64) -> io::Result<()> {
        sparse::reserve(&self.file, self.end(from)..self.end(to))
    }

    pub(crate) fn survey(
        &self,
        segment: &Segment,
        scopes: &Scopes,
        data_bytes: u64,
        is_alive: impl Fn(ClientId) -> bool,
    ) -> io::Result<Survey> {
        let Some(touched) = self.is_lazy.then(|| Touched::of(&self.file, segment.clone()).ok()).flatten()
        else {
            self.cover(0, u64::MAX)?;
            return Ok(Survey::take(
                &Control::new(segment.clone(), self.geometry),
                scopes,
                data_bytes,
                is_alive,
            ));
        };
        // A run's first record is touched, and the run ends within that piece.
        let used = self.geometry.bytes(self.pages_within(touched.end())) + 1;
        let front = self.front(used.next_multiple_of(PIECE_BYTES));
        Ok(Survey::take(&Control::new(touched, front), scopes, data_bytes, is_alive))
    }

    /// A pool of just the pages that the first `data_bytes` lie in, and of at least one.
    fn front(&self, data_bytes: u64) -> Geometry {
        let pages = self.geometry.pages_for(data_bytes).clamp(1, self.geometry.pages().into());
        Geometry::new(self.geometry.page_bytes(), pages).expect("it is part of a valid geometry")
    }

    /// Where the records of the first `data_bytes` end.
    fn end(&self, data_bytes: u64) -> u64 {
        self.front(data_bytes).control_bytes()
    }

    /// How many pages have their whole record in the file's first `bytes`.
    fn pages_within(&self, bytes: u64) -> u32 {
        let [one, two] = [1, 2].map(|pages| {
            Geometry::new(self.geometry.page_bytes(), pages).expect("the page size is valid").control_bytes()
        });
        let record = two - one;
        (bytes.saturating_sub(one - record) / record).min(self.geometry.pages().into()) as u32
    }
}
