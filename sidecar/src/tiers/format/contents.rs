//! The header of format 2. To a reader of format 1 it is an intact header of a chunk that no pool has room for.
//! So both formats share one name: a read asks once, and an earlier release passes the object over.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use kvsidecar_protocol::limits;

use super::decoded::Decoded;
use super::frames::{self, Frame, Protection};
use super::header::{self, HeaderBytes, SPARE};
use super::keys::{Keyring, Label, TAG_BYTES};
use crate::core::{Header, Origin, ScopeName, Selector, Stamp};

/// The length of the one part that format 1 sees: 128 TiB.
const MARK: u64 = 1 << 47;
const VERSION: u16 = 2;
const PLAIN: u16 = 0;
const ENCRYPTED: u16 = 1;

const LABEL_AT: usize = SPARE.start + 4;
/// All before the tag is authenticated, and the fields after it are encrypted too.
const TAG_AT: usize = LABEL_AT + Label::BYTES;
const FIELDS: Range<usize> = TAG_AT + TAG_BYTES..SPARE.end;
/// The frames have the numbers from 0.
const HEADER_NUMBER: u32 = u32::MAX;

const _: () = {
    let most = 30 + limits::MODEL_NAME_BYTES + 4 * Header::MAX_PARTS + (4 + TAG_BYTES) * frames::MOST_FRAMES;
    assert!(FIELDS.start + most <= FIELDS.end);
};

pub(super) struct Contents {
    pub header: Header,
    pub frames: Vec<Frame>,
    pub protection: Protection,
}

pub(super) fn is_marked(outer: &Header) -> bool {
    outer.lengths == [MARK]
}

pub(super) fn encode(header: &Header, frames: &[Frame], protection: &Protection) -> Box<HeaderBytes> {
    let (origin, kind) = match protection {
        Protection::Checksum => (header.origin.clone(), PLAIN),
        // The birth stays readable, so that an age limit needs no key.
        Protection::Encryption(_) => {
            let scope = Arc::new(ScopeName::new("", None, ""));
            (Origin { scope, birth: header.origin.birth, stamp: None }, ENCRYPTED)
        }
    };
    let mut bytes = header::encode(&Header { key: header.key, origin, lengths: vec![MARK] }, 0);
    let mut start = &mut bytes[SPARE.start..];
    start.put_u16_le(VERSION);
    start.put_u16_le(kind);
    put_fields(header, frames, &mut bytes[FIELDS]);
    if let Protection::Encryption(cipher) = protection {
        bytes[LABEL_AT..TAG_AT].copy_from_slice(&cipher.label().to_bytes());
        let (before, fields) = bytes[..FIELDS.end].split_at_mut(FIELDS.start);
        let tag = cipher.seal(HEADER_NUMBER, &before[..TAG_AT], fields);
        before[TAG_AT..].copy_from_slice(&tag);
    }
    header::set_check(&mut bytes);
    bytes
}

/// `outer` is what format 1 has made of the bytes.
pub(super) fn decode(bytes: &[u8], outer: &Header, keys: &Keyring) -> Result<Contents, Decoded> {
    let locked = || Decoded::Locked { birth: outer.origin.birth };
    let mut start = &bytes[SPARE.start..];
    let mut fields = bytes[FIELDS].to_vec();
    let protection = match (start.get_u16_le(), start.get_u16_le()) {
        (VERSION, PLAIN) => Protection::Checksum,
        (VERSION, ENCRYPTED) => {
            let label = Label::from_bytes(&bytes[LABEL_AT..]).ok_or(Decoded::Damaged)?;
            let cipher = keys.cipher(label).ok_or_else(locked)?;
            let tag = bytes[TAG_AT..].first_chunk().ok_or(Decoded::Damaged)?;
            cipher.open(HEADER_NUMBER, &bytes[..TAG_AT], &mut fields, tag).ok_or(Decoded::Damaged)?;
            Protection::encryption(cipher)
        }
        _ => return Err(locked()),
    };
    let (header, frames) = get_fields(&fields, outer).ok_or(Decoded::Damaged)?;
    Ok(Contents { header, frames, protection })
}

fn put_fields(Header { origin, lengths, .. }: &Header, frames: &[Frame], mut fields: &mut [u8]) {
    fields.put_u64_le(Selector::to_word(origin.scope.weights()));
    fields.put_u64_le(Selector::to_word(origin.scope.files()));
    fields.put_u64_le(origin.stamp.unwrap_or_default().0);
    for name in [origin.scope.model(), origin.scope.tenant()] {
        fields.put_u16_le(name.len() as u16);
        fields.put_slice(name.as_bytes());
    }
    fields.put_u16_le(lengths.len() as u16);
    for &length in lengths {
        fields.put_u32_le(length as u32);
    }
    for frame in frames {
        fields.put_u32_le(frame.stored_bytes);
        fields.put_slice(&frame.tag);
    }
}

fn get_fields(mut fields: &[u8], outer: &Header) -> Option<(Header, Vec<Frame>)> {
    let weights = Selector::from_word(fields.try_get_u64_le().ok()?);
    let files = Selector::from_word(fields.try_get_u64_le().ok()?);
    let stamp = Some(Stamp(fields.try_get_u64_le().ok()?));
    let (model, tenant) = (get_name(&mut fields)?, get_name(&mut fields)?);
    let parts = usize::from(fields.try_get_u16_le().ok()?);
    if model.len() + tenant.len() > limits::MODEL_NAME_BYTES || !(1..=Header::MAX_PARTS).contains(&parts) {
        return None;
    }
    let mut lengths = Vec::with_capacity(parts);
    for _ in 0..parts {
        lengths.push(u64::from(fields.try_get_u32_le().ok().filter(|&length| length > 0)?));
    }
    let scope = Arc::new(ScopeName::new(model, weights, tenant).with_files(files));
    let header =
        Header { key: outer.key, origin: Origin { scope, birth: outer.origin.birth, stamp }, lengths };
    if header.payload_bytes() > frames::MOST_BYTES {
        return None;
    }
    let mut frames = Vec::new();
    for range in frames::ranges(header.payload_bytes() as usize) {
        let stored_bytes = fields.try_get_u32_le().ok().filter(|&bytes| bytes as usize <= range.len())?;
        let tag = fields.split_off(..TAG_BYTES)?.try_into().ok()?;
        frames.push(Frame { stored_bytes, tag });
    }
    Some((header, frames))
}

fn get_name<'a>(fields: &mut &'a [u8]) -> Option<&'a str> {
    let length = usize::from(fields.try_get_u16_le().ok()?);
    str::from_utf8(fields.split_off(..length)?).ok()
}
