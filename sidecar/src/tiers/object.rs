//! A stored object on its way to or from a tier: a header, and the memory that has the bytes after it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use kvsidecar_protocol::{Key, Timestamp};

use super::format::{self, HEADER_BYTES, HeaderBytes};
use super::staging::Staged;
use crate::pool::Pages;

/// Both formats have these names, so users' lifecycle rules and access lists cover both.
pub(crate) const OBJECT_PREFIX: &str = "kvsidecar/1/";

/// What a store with flat names calls an object.
pub(crate) fn object_name(key: &Key) -> String {
    format!("{OBJECT_PREFIX}{key:?}")
}

pub(crate) fn object_names<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<String> {
    keys.into_iter().map(object_name).collect()
}

/// The key that the last part of an object's name spells.
pub(crate) fn parse_key(digits: &[u8]) -> Option<Key> {
    Key::try_from(&hex::decode(digits).ok()?[..]).ok()
}

/// The present, as objects and notes record it.
pub(crate) fn time() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64))
}

pub(crate) enum Body {
    Pages(Pages),
    Staged(Staged),
}

impl Body {
    pub(crate) fn slices(&self) -> Vec<&[u8]> {
        match self {
            Self::Pages(pages) => pages.slices().collect(),
            Self::Staged(staged) => vec![staged.bytes()],
        }
    }

    pub(crate) fn slices_mut(&mut self) -> Vec<&mut [u8]> {
        match self {
            Self::Pages(pages) => pages.slices_mut().collect(),
            Self::Staged(staged) => vec![staged.bytes_mut()],
        }
    }
}

pub(crate) struct Object {
    pub key: Key,
    pub header: Box<HeaderBytes>,
    pub body: Body,
    /// A tier that streams its reads says here how many bytes have come.
    pub progress: Arc<Progress>,
}

impl Object {
    /// For a tier to fill.
    pub(crate) fn empty(key: Key, body: Body, progress: Arc<Progress>) -> Self {
        Self { key, header: Box::new([0; HEADER_BYTES]), body, progress }
    }

    /// For a tier to store.
    pub(crate) fn new(key: Key, header: Box<HeaderBytes>, body: Body) -> Self {
        Self { key, header, body, progress: Arc::new(Progress::new(drop)) }
    }

    /// That of an object that is to be stored.
    pub(crate) fn birth(&self) -> Timestamp {
        format::birth_of(&self.header[..])
    }

    /// With the header. A stored object that is read into this one may have fewer.
    pub(crate) fn bytes(&self) -> u64 {
        self.slices().map(|slice| slice.len() as u64).sum()
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = &[u8]> + Send {
        std::iter::once(&self.header[..]).chain(self.body.slices())
    }

    /// The room for a stored object of this length. `None` if that has no whole header, or does not fit.
    pub(crate) fn room_for(&mut self, length: u64) -> Option<Vec<&mut [u8]>> {
        if !(HEADER_BYTES as u64..=self.bytes()).contains(&length) {
            return None;
        }
        let (mut room, mut left) = (vec![&mut self.header[..]], length as usize - HEADER_BYTES);
        for slice in self.body.slices_mut() {
            let count = slice.len().min(left);
            left -= count;
            room.extend((count > 0).then_some(&mut slice[..count]));
        }
        Some(room)
    }

    /// The same, for a tier that streams.
    pub(crate) fn filling(&mut self, length: u64) -> Option<Filling<'_>> {
        let (progress, whole) = (self.progress.clone(), self.bytes());
        Some(Filling { rest: self.room_for(length)?.into(), progress, scale: whole as f64 / length as f64 })
    }
}

/// An object whose bytes are coming in.
pub(crate) struct Filling<'a> {
    rest: VecDeque<&'a mut [u8]>,
    progress: Arc<Progress>,
    /// Progress is counted in the chunk's bytes, of which each stored byte stands for this many.
    scale: f64,
}

impl Filling<'_> {
    /// Where the next bytes go. `None` once it is full.
    pub(crate) fn room(&mut self) -> Option<&mut [u8]> {
        self.rest.front_mut().map(|slice| &mut **slice)
    }

    /// For bytes that have been put in the `room`.
    pub(crate) fn advance(&mut self, count: usize) {
        if let Some(slice) = self.rest.pop_front().filter(|slice| count < slice.len()) {
            self.rest.push_front(&mut slice[count..]);
        }
        self.progress.add((count as f64 * self.scale) as usize);
    }
}

/// The bytes that one call of `read` has received.
pub(crate) struct Progress {
    /// With when they were last reported.
    bytes: Mutex<(u64, Option<Instant>)>,
    report: Box<dyn Fn(u64) + Send + Sync>,
}

impl Progress {
    const INTERVAL: Duration = Duration::from_millis(10);

    pub(crate) fn new(report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { bytes: Mutex::default(), report: Box::new(report) }
    }

    pub(crate) fn add(&self, more: usize) {
        let (bytes, reported) = &mut *self.bytes.lock().unwrap();
        *bytes += more as u64;
        if reported.is_none_or(|reported| reported.elapsed() >= Self::INTERVAL) {
            *reported = Some(Instant::now());
            (self.report)(*bytes);
        }
    }
}
