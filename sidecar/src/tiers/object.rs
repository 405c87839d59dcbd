//! A chunk as a tier keeps it, format 1: a header of 4 KiB, then its parts one after another.
//! `docs/internals/formats.md` draws the header.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};
use kvsidecar_protocol::{Key, Timestamp, limits};

use crate::core::{Header, Origin, ScopeName, Selector, Stamp};
use crate::pool::Pages;

pub(crate) const HEADER_BYTES: usize = 4096;

const MAGIC: [u8; 8] = *b"KVSIDECO";
const VERSION: u32 = 1;
const BIRTH_AT: usize = 16;
const NAME_AT: usize = 64;
const LENGTHS_AT: usize = NAME_AT + limits::MODEL_NAME_BYTES;
/// Release 0.1 leaves zeros in the trailer, and takes it for padding.
const TRAILER_AT: usize = LENGTHS_AT + 8 * Header::MAX_PARTS;
const TRAILER_VERSION: u32 = 1;
/// The header's own check is its last four bytes.
const CHECKED: usize = HEADER_BYTES - 4;

/// What a store with flat names calls an object. Each format has names of its own, so that releases can share it.
pub(crate) fn object_name(key: &Key) -> String {
    format!("{}{key:?}", object_prefix())
}

pub(crate) fn object_names<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<String> {
    keys.into_iter().map(object_name).collect()
}

pub(crate) fn object_prefix() -> String {
    format!("kvsidecar/{VERSION}/")
}

/// The key that the last part of an object's name spells.
pub(crate) fn parse_key(digits: &[u8]) -> Option<Key> {
    Key::try_from(&hex::decode(digits).ok()?[..]).ok()
}

/// The present, as objects and notes record it.
pub(crate) fn time() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64))
}

/// `None` unless it is an intact header of this key.
pub(crate) fn decode_header(bytes: &[u8], key: &Key) -> Option<Header> {
    Some(decode_with_check(bytes, key)?.0)
}

/// With the check of the payload.
fn decode_with_check(bytes: &[u8], key: &Key) -> Option<(Header, u32)> {
    let (checked, check) = bytes.split_at_checked(CHECKED)?;
    let mut fields = checked.strip_prefix(&MAGIC)?;
    if check != crc32_iscsi(checked).to_le_bytes() || fields.get_u32_le() != VERSION {
        return None;
    }
    let (payload_check, birth) = (fields.get_u32_le(), Timestamp(fields.get_u64_le()));
    let (parts, name_bytes) = (fields.get_u32_le() as usize, fields.get_u32_le() as usize);
    if !fields.starts_with(&key.0) || !(1..=(CHECKED - LENGTHS_AT) / 8).contains(&parts) {
        return None;
    }
    let mut rest = &checked[LENGTHS_AT..];
    let lengths: Vec<u64> = (0..parts).map(|_| rest.get_u64_le()).collect();
    let (mut weights, mut files, mut stamp) = (None, None, None);
    let mut trailer = &checked[TRAILER_AT..];
    if parts <= Header::MAX_PARTS && trailer.get_u32_le() == TRAILER_VERSION {
        weights = Selector::from_word(trailer.get_u64_le());
        files = Selector::from_word(trailer.get_u64_le());
        stamp = Some(Stamp(trailer.get_u64_le()));
    }
    let (model, rest) = checked[NAME_AT..LENGTHS_AT].split_at_checked(name_bytes)?;
    let tenant = str::from_utf8(rest).ok()?.trim_end_matches('\0');
    let scope = Arc::new(ScopeName::new(str::from_utf8(model).ok()?, weights, tenant).with_files(files));
    let is_plausible = lengths.iter().all(|length| (1..1 << 48).contains(length));
    is_plausible
        .then_some((Header { key: *key, origin: Origin { scope, birth, stamp }, lengths }, payload_check))
}

fn encode(Header { key, origin, lengths }: &Header, payload_check: u32, bytes: &mut [u8; HEADER_BYTES]) {
    let mut fields = &mut bytes[..];
    fields.put_slice(&MAGIC);
    fields.put_u32_le(VERSION);
    fields.put_u32_le(payload_check);
    fields.put_u64_le(origin.birth.0);
    fields.put_u32_le(lengths.len() as u32);
    fields.put_u32_le(origin.scope.model().len() as u32);
    fields.put_slice(&key.0);
    fields.put_slice(origin.scope.model().as_bytes());
    fields.put_slice(origin.scope.tenant().as_bytes());
    let mut rest = &mut bytes[LENGTHS_AT..TRAILER_AT];
    lengths.iter().for_each(|&length| rest.put_u64_le(length));
    let mut trailer = &mut bytes[TRAILER_AT..CHECKED];
    trailer.put_u32_le(TRAILER_VERSION);
    trailer.put_u64_le(Selector::to_word(origin.scope.weights()));
    trailer.put_u64_le(Selector::to_word(origin.scope.files()));
    trailer.put_u64_le(origin.stamp.unwrap_or_default().0);
    let check = crc32_iscsi(&bytes[..CHECKED]);
    bytes[CHECKED..].copy_from_slice(&check.to_le_bytes());
}

/// A header's bytes, and the pool's pages that follow it in the stored object.
pub(crate) struct Object {
    pub key: Key,
    pub header: Box<[u8; HEADER_BYTES]>,
    pub pages: Pages,
    /// A tier that streams its reads says here how many of the pages' bytes have come.
    pub progress: Arc<Progress>,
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

impl Object {
    /// For a tier to fill.
    pub(crate) fn empty(key: Key, pages: Pages, progress: Arc<Progress>) -> Self {
        Self { key, header: Box::new([0; HEADER_BYTES]), pages, progress }
    }

    /// For a tier to store. This reads every byte.
    pub(crate) fn seal(header: &Header, pages: Pages) -> Self {
        let mut object = Self::empty(header.key, pages, Arc::new(Progress::new(drop)));
        encode(header, object.payload_check(), &mut object.header);
        object
    }

    /// The header, if it and every byte of the pages are right.
    pub(crate) fn verify(&self) -> Option<Header> {
        let (header, check) = decode_with_check(&self.header[..], &self.key)?;
        (HEADER_BYTES as u64 + header.payload_bytes() == self.bytes() && check == self.payload_check())
            .then_some(header)
    }

    /// That of a sealed object.
    pub(crate) fn birth(&self) -> Timestamp {
        Timestamp((&self.header[BIRTH_AT..]).get_u64_le())
    }

    /// With the header.
    pub(crate) fn bytes(&self) -> u64 {
        self.slices().map(|slice| slice.len() as u64).sum()
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = &[u8]> + Send {
        std::iter::once(&self.header[..]).chain(self.pages.slices())
    }

    pub(crate) fn slices_mut(&mut self) -> impl Iterator<Item = &mut [u8]> + Send {
        std::iter::once(&mut self.header[..]).chain(self.pages.slices_mut())
    }

    fn payload_check(&self) -> u32 {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        self.pages.slices().for_each(|slice| digest.update(slice));
        digest.finalize() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded() -> (Header, [u8; HEADER_BYTES]) {
        let name = ScopeName::new(&"é".repeat(200), Some(Selector(4)), &"ü".repeat(40));
        let scope = Arc::new(name.with_files(Some(Selector(2))));
        let origin = Origin { scope, birth: Timestamp(3), stamp: Some(Stamp(6)) };
        let header = Header { key: Key([7; 32]), origin, lengths: vec![5; Header::MAX_PARTS] };
        let mut bytes = [0; HEADER_BYTES];
        encode(&header, 9, &mut bytes);
        (header, bytes)
    }

    #[test]
    fn the_largest_header_comes_back() {
        let (header, bytes) = encoded();
        assert_eq!(decode_with_check(&bytes, &header.key), Some((header, 9)));
    }

    #[test]
    fn the_largest_header_of_release_0_1_has_no_trailer() {
        let (header, mut bytes) = encoded();
        bytes[24..28].copy_from_slice(&443_u32.to_le_bytes());
        bytes[TRAILER_AT..][..24].copy_from_slice([1_u64, 4, 6].map(u64::to_le_bytes).as_flattened());
        let check = crc32_iscsi(&bytes[..CHECKED]);
        bytes[CHECKED..].copy_from_slice(&check.to_le_bytes());
        let Header { origin, lengths, .. } = decode_header(&bytes, &header.key).unwrap();
        assert_eq!((&lengths[439..], origin.stamp, origin.scope.weights()), (&[5, 1, 4, 6][..], None, None));
    }

    #[test]
    fn any_flipped_bit_other_key_or_other_length_is_refused() {
        let (header, bytes) = encoded();
        for bit in 0..8 * HEADER_BYTES {
            let mut flipped = bytes;
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode_header(&flipped, &header.key), None, "bit {bit}");
            assert_eq!(decode_header(&bytes[..bit / 8], &header.key), None);
        }
        assert_eq!(decode_header(&bytes, &Key([8; 32])), None);
    }
}
