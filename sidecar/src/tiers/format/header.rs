//! The header of format 1. An object of format 2 has one too, with its own fields in the padding.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use crc_fast::crc32_iscsi;
use kvsidecar_protocol::{Key, Timestamp, limits};

use crate::core::{Header, Origin, ScopeName, Selector, Stamp};

pub(crate) const HEADER_BYTES: usize = 4096;
pub(crate) type HeaderBytes = [u8; HEADER_BYTES];

/// What a header of one part leaves unused.
pub(super) const SPARE: Range<usize> = LENGTHS_AT + 8..TRAILER_AT;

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

/// `None` unless it is an intact header of this key. It comes with the check of the payload.
pub(super) fn decode(bytes: &[u8], key: &Key) -> Option<(Header, u32)> {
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

pub(super) fn encode(Header { key, origin, lengths }: &Header, payload_check: u32) -> Box<HeaderBytes> {
    let mut bytes = Box::new([0; HEADER_BYTES]);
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
    set_check(&mut bytes);
    bytes
}

pub(super) fn set_check(bytes: &mut HeaderBytes) {
    let check = crc32_iscsi(&bytes[..CHECKED]);
    bytes[CHECKED..].copy_from_slice(&check.to_le_bytes());
}

/// For an intact header of either format.
pub(crate) fn birth_of(bytes: &[u8]) -> Timestamp {
    Timestamp((&bytes[BIRTH_AT..]).get_u64_le())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded() -> (Header, [u8; HEADER_BYTES]) {
        let name = ScopeName::new(&"é".repeat(200), Some(Selector(4)), &"ü".repeat(40));
        let scope = Arc::new(name.with_files(Some(Selector(2))));
        let origin = Origin { scope, birth: Timestamp(3), stamp: Some(Stamp(6)) };
        let header = Header { key: Key([7; 32]), origin, lengths: vec![5; Header::MAX_PARTS] };
        let bytes = *encode(&header, 9);
        (header, bytes)
    }

    #[test]
    fn the_largest_header_comes_back() {
        let (header, bytes) = encoded();
        assert_eq!(decode(&bytes, &header.key), Some((header, 9)));
    }

    #[test]
    fn the_largest_header_of_release_0_1_has_no_trailer() {
        let (header, mut bytes) = encoded();
        bytes[24..28].copy_from_slice(&443_u32.to_le_bytes());
        bytes[TRAILER_AT..][..24].copy_from_slice([1_u64, 4, 6].map(u64::to_le_bytes).as_flattened());
        let check = crc32_iscsi(&bytes[..CHECKED]);
        bytes[CHECKED..].copy_from_slice(&check.to_le_bytes());
        let Header { origin, lengths, .. } = decode(&bytes, &header.key).unwrap().0;
        assert_eq!((&lengths[439..], origin.stamp, origin.scope.weights()), (&[5, 1, 4, 6][..], None, None));
    }

    #[test]
    fn any_flipped_bit_other_key_or_other_length_is_refused() {
        let (header, bytes) = encoded();
        for bit in 0..8 * HEADER_BYTES {
            let mut flipped = bytes;
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&flipped, &header.key), None, "bit {bit}");
            assert_eq!(decode(&bytes[..bit / 8], &header.key), None);
        }
        assert_eq!(decode(&bytes, &Key([8; 32])), None);
    }
}
