//! The control segment's file and the locks on it. Byte 0 is locked by the one sidecar that serves the pool,
//! and each client locks a byte of its own for as long as it has the pool mapped.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::control::{FORMAT_VERSION, Format, Geometry, HEADER_BYTES, Header, Memory};
use kvsidecar_protocol::{ClientId, LayoutId};

use super::locks;
use super::mapping::{Mapping, Segment};
use super::permissions::open_shared;
use super::records::Records;
use crate::core::Control;

pub(super) struct ControlFile {
    file: File,
    path: PathBuf,
}

/// What a look at a control file finds, without its lock.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    Nothing,
    Damaged,
    Pool(Geometry),
}

impl Found {
    /// Fails for a file of another release.
    pub(super) fn at(path: &Path) -> Result<Self> {
        if !path.is_file() {
            return Ok(Self::Nothing);
        }
        let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
        let mut header = HeaderCopy([[0; 8]; HEADER_BYTES as usize / 8]);
        if file.read_exact_at(header.0.as_flattened_mut(), 0).is_err() {
            return Ok(if file.metadata()?.len() == 0 { Self::Nothing } else { Self::Damaged });
        }
        match Format::of(&header) {
            Format::Known(geometry) => Ok(Self::Pool(geometry)),
            Format::Damaged => Ok(Self::Damaged),
            Format::Other(version) => bail!(
                "{path:?} has format {version}, and this release reads formats up to {FORMAT_VERSION}: run the \
                 release that wrote it, or remove the pool's files"
            ),
        }
    }

    /// The geometry that there is, if clients must leave and chunks move to reach the wanted one.
    pub(super) fn needing_relayout(self, wanted: Geometry) -> Option<Geometry> {
        let Self::Pool(found) = self else { return None };
        (!wanted.extends(found)).then_some(found)
    }
}

/// The pool's claim on its device, as a look at its control file finds it. Zero is none.
pub(super) fn recorded_claim(path: &Path) -> u64 {
    let mut word = [0; 8];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut word, 8 * Header::Claim as u64));
    read.map_or(0, |()| u64::from_le_bytes(word))
}

struct HeaderCopy([[u8; 8]; HEADER_BYTES as usize / 8]);

impl Memory for HeaderCopy {
    fn load(&self, word: usize) -> u64 {
        u64::from_le_bytes(self.0[word])
    }

    fn store(&self, _: usize, _: u64) {
        unreachable!("a copy is only read");
    }
}

impl ControlFile {
    /// Opens the file, which is made empty if it is missing, and takes the sidecar's lock.
    pub(super) fn lock(path: &Path) -> Result<Self> {
        Ok(Self { file: locks::open_locked(path)?, path: path.to_owned() })
    }

    pub(super) fn bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Extends the file with zeros if it is too short for `geometry`.
    pub(super) fn records(&self, geometry: Geometry) -> Result<Records> {
        Records::new(&self.file, geometry)
            .with_context(|| format!("cannot reserve memory for {:?}", self.path))
    }

    /// A record may be touched only once `Records` has covered it.
    pub(super) fn map(&self, geometry: Geometry) -> Result<(Segment, Records)> {
        let records = self.records(geometry)?;
        let mapping = Mapping::new(&self.file, 0, geometry.control_bytes());
        Ok((Arc::new(mapping.with_context(|| format!("cannot map {:?}", self.path))?), records))
    }

    pub(super) fn truncate(&self, geometry: Geometry) -> io::Result<()> {
        self.file.set_len(geometry.control_bytes())
    }

    /// Has `fill` write a new segment, which then takes this one's place in one step. No client may be left.
    pub(super) fn replace<T>(
        &mut self,
        geometry: Geometry,
        fill: impl FnOnce(&Control, &Records) -> Result<T>,
    ) -> Result<T> {
        self.remove_draft();
        let mut draft = Self::lock(&self.draft_path())?;
        let (segment, records) = draft.map(geometry)?;
        let filled = fill(&Control::format(segment, geometry, new_layout()?), &records)?;
        fs::rename(&draft.path, &self.path).with_context(|| format!("cannot replace {:?}", self.path))?;
        std::mem::swap(&mut self.file, &mut draft.file);
        Ok(filled)
    }

    /// Removes what a sidecar left if it died in `replace`.
    pub(super) fn remove_draft(&self) {
        let _ = fs::remove_file(self.draft_path());
    }

    /// Takes a client's lock, which lasts until every process that has the returned file has closed it.
    pub(super) fn lock_as(&self, client: ClientId) -> Result<File> {
        let file = open_shared(&self.path)?;
        locks::lock(&file, client.0).with_context(|| format!("cannot lock {:?}", self.path))?;
        Ok(file)
    }

    pub(super) fn is_alive(&self, client: ClientId) -> bool {
        ClientId::RANGE.contains(&client.0) && locks::is_locked(&self.file, client.0, 1)
    }

    pub(super) fn has_clients(&self) -> bool {
        locks::is_locked(&self.file, ClientId::RANGE.start, 0)
    }

    fn draft_path(&self) -> PathBuf {
        self.path.with_extension("control-draft")
    }
}

pub(crate) fn new_layout() -> Result<LayoutId> {
    Ok(LayoutId(getrandom::u64()? >> 1))
}
