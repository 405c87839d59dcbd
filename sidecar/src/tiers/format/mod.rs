//! The bytes of a stored object, and the keys that encrypt them. There is no I/O here.
//! `docs/internals/formats.md` draws both formats.

mod contents;
mod decoded;
mod frames;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
mod header;
mod keys;
mod planes;
#[cfg(test)]
mod tests;

use crc_fast::{CrcAlgorithm, Digest};
use kvsidecar_protocol::Key;

use self::contents::Contents;
pub(crate) use self::decoded::Decoded;
pub(crate) use self::frames::MOST_BYTES;
use self::frames::Protection;
pub(crate) use self::header::{HEADER_BYTES, HeaderBytes, birth_of};
pub(crate) use self::keys::{Keyring, Label, TAG_BYTES};
pub(crate) use self::planes::break_even;
use crate::core::Header;

/// A disk pads its files to a multiple of this.
const PADDING: u64 = 4096;

/// How the bytes after a header are to be read.
enum Layout {
    AsTheyAre { check: u32 },
    Frames(Vec<frames::Frame>, Protection),
}

/// Looks at the header alone.
pub(crate) fn decode_header(bytes: &[u8], key: &Key, keys: &Keyring) -> Decoded {
    match open_header(bytes, key, keys) {
        Ok((header, _)) => Decoded::Intact(header),
        Err(other) => other,
    }
}

/// Whether it is an undamaged header of this key, whoever can read it.
pub(crate) fn is_header_of(bytes: &[u8], key: &Key) -> bool {
    header::decode(bytes, key).is_some()
}

pub(crate) fn is_format_2(bytes: &[u8], key: &Key) -> bool {
    header::decode(bytes, key).is_some_and(|(header, _)| contents::is_marked(&header))
}

/// Turns the `length` stored bytes that begin the pages into the chunk, which must fill them exactly.
/// What it allocates depends on the pages' size alone, and on nothing that the object says.
pub(crate) async fn decode(
    bytes: &HeaderBytes,
    key: &Key,
    keys: &Keyring,
    pages: &mut [&mut [u8]],
    length: u64,
) -> Decoded {
    let (header, layout) = match open_header(bytes, key, keys) {
        Ok(opened) => opened,
        Err(other) => return other,
    };
    if header.payload_bytes() != pages.iter().map(|slice| slice.len() as u64).sum::<u64>() {
        return Decoded::Damaged;
    }
    let is_intact = match layout {
        Layout::AsTheyAre { check } => {
            length == header.payload_bytes() && check == check_of(pages.iter().map(|slice| &**slice))
        }
        Layout::Frames(frames, protection) => {
            let stored: u64 = frames.iter().map(|frame| u64::from(frame.stored_bytes)).sum();
            let has_length = (stored..stored + PADDING).contains(&length);
            has_length && frames::unpack(pages, &frames, &protection).await.is_some()
        }
    };
    if is_intact { Decoded::Intact(header) } else { Decoded::Damaged }
}

/// The header of format 1, which the parts follow as they are. This reads every byte.
pub(crate) fn encode_plain(header: &Header, pages: &[&[u8]]) -> Box<HeaderBytes> {
    header::encode(header, check_of(pages.iter().copied()))
}

/// Format 2. It fills the start of `body`, which is as long as the pages, and returns the header and that length.
/// The pages have at most `MOST_BYTES`.
pub(crate) async fn encode(
    header: &Header,
    pages: &[&[u8]],
    body: &mut [u8],
    keys: &Keyring,
    compresses: bool,
) -> (Box<HeaderBytes>, usize) {
    let protection = keys.new_cipher().map_or(Protection::Checksum, Protection::encryption);
    let frames = frames::pack(pages, body, compresses, &protection).await;
    let length = frames.iter().map(|frame| frame.stored_bytes as usize).sum();
    (contents::encode(header, &frames, &protection), length)
}

fn open_header(bytes: &[u8], key: &Key, keys: &Keyring) -> Result<(Header, Layout), Decoded> {
    let (outer, check) = header::decode(bytes, key).ok_or(Decoded::Damaged)?;
    let (header, layout) = if contents::is_marked(&outer) {
        let Contents { header, frames, protection } = contents::decode(bytes, &outer, keys)?;
        (header, Layout::Frames(frames, protection))
    } else {
        (outer, Layout::AsTheyAre { check })
    };
    let is_encrypted = matches!(layout, Layout::Frames(_, Protection::Encryption(_)));
    if !is_encrypted && !keys.is_empty() {
        return Err(Decoded::Plain(header));
    }
    Ok((header, layout))
}

fn check_of<'a>(slices: impl Iterator<Item = &'a [u8]>) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    slices.for_each(|slice| digest.update(slice));
    digest.finalize() as u32
}
