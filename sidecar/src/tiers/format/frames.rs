//! The body of format 2: the chunk's bytes in frames, each compressed and then checked or encrypted by itself.
//!
//! No frame grows, and the tags are in the header. So a stored body fits the pages of its chunk, and is unpacked
//! there, from the last frame to the first. Other tasks get a turn after each frame.

use std::cell::RefCell;
use std::ops::Range;

use crc_fast::crc32_iscsi;
use tokio::task::yield_now;

use super::keys::{Cipher, TAG_BYTES, Tag};
use super::planes;

/// The largest chunk.
pub(crate) const MOST_BYTES: u64 = u32::MAX as u64;
pub(super) const MOST_FRAMES: usize = 48;

thread_local! {
    /// Two buffers, each of at most one frame.
    static SCRATCH: RefCell<[Vec<u8>; 2]> = RefCell::default();
}

pub(super) struct Frame {
    /// It is compressed if this is less than its share of the chunk.
    pub stored_bytes: u32,
    pub tag: Tag,
}

pub(super) enum Protection {
    Checksum,
    Encryption(Box<Cipher>),
}

impl Protection {
    pub(super) fn encryption(cipher: Cipher) -> Self {
        Self::Encryption(Box::new(cipher))
    }

    fn seal(&self, number: usize, bytes: &mut [u8]) -> Tag {
        match self {
            Self::Checksum => checksum(bytes),
            Self::Encryption(cipher) => cipher.seal(number as u32, &[], bytes),
        }
    }

    fn open(&self, number: usize, bytes: &mut [u8], tag: &Tag) -> Option<()> {
        match self {
            Self::Checksum => (checksum(bytes) == *tag).then_some(()),
            Self::Encryption(cipher) => cipher.open(number as u32, &[], bytes, tag),
        }
    }
}

/// Each frame's share of a chunk of this many bytes, which is more than 0.
pub(super) fn ranges(total: usize) -> Vec<Range<usize>> {
    let each = total.div_ceil(MOST_FRAMES).next_multiple_of(planes::BLOCK_BYTES);
    (0..total).step_by(each).map(|start| start..total.min(start + each)).collect()
}

/// `body` is as long as the pages.
pub(super) async fn pack(
    pages: &[&[u8]],
    body: &mut [u8],
    compresses: bool,
    protection: &Protection,
) -> Vec<Frame> {
    let (mut frames, mut end) = (Vec::new(), 0);
    for (number, range) in ranges(body.len()).into_iter().enumerate() {
        let mut stored = &mut body[end..end + range.len()];
        gather(pages, range, stored);
        if compresses {
            let length = compress(stored);
            stored = &mut stored[..length];
        }
        frames.push(Frame { stored_bytes: stored.len() as u32, tag: protection.seal(number, stored) });
        end += stored.len();
        yield_now().await;
    }
    frames
}

/// There is one frame for each of the pages' `ranges`, and none is longer than that.
pub(super) async fn unpack(pages: &mut [&mut [u8]], frames: &[Frame], protection: &Protection) -> Option<()> {
    let total = pages.iter().map(|slice| slice.len()).sum();
    let mut end: usize = frames.iter().map(|frame| frame.stored_bytes as usize).sum();
    for (number, (range, frame)) in ranges(total).into_iter().zip(frames).enumerate().rev() {
        let stored = end - frame.stored_bytes as usize..end;
        end = stored.start;
        let open = |bytes: &mut [u8]| protection.open(number, bytes, &frame.tag);
        unpack_frame(pages, stored, range, open)?;
        if number > 0 {
            yield_now().await;
        }
    }
    Some(())
}

/// Returns the length that it has left at the start.
fn compress(bytes: &mut [u8]) -> usize {
    SCRATCH.with_borrow_mut(|[packed, _]| {
        let packed = room(packed, bytes.len());
        let Some(length) = planes::pack(bytes, packed) else { return bytes.len() };
        bytes[..length].copy_from_slice(&packed[..length]);
        length
    })
}

fn unpack_frame(
    pages: &mut [&mut [u8]],
    stored: Range<usize>,
    target: Range<usize>,
    open: impl Fn(&mut [u8]) -> Option<()>,
) -> Option<()> {
    SCRATCH.with_borrow_mut(|[copy, spare]| {
        if stored == target {
            return change(pages, target, spare, open);
        }
        let copy = room(copy, stored.len());
        gather(pages, stored, copy);
        open(copy)?;
        if copy.len() == target.len() {
            scatter(copy, pages, target);
            return Some(());
        }
        change(pages, target, spare, |bytes| planes::unpack(copy, bytes))
    })
}

/// Lets `edit` have a range of the pages in one piece, which is a copy only if the range is not.
fn change(
    pages: &mut [&mut [u8]],
    range: Range<usize>,
    spare: &mut Vec<u8>,
    edit: impl FnOnce(&mut [u8]) -> Option<()>,
) -> Option<()> {
    if let [(slice, piece)] = &pieces(pages, &range)[..] {
        return edit(&mut pages[*slice][piece.clone()]);
    }
    let copy = room(spare, range.len());
    gather(pages, range.clone(), copy);
    edit(copy)?;
    scatter(copy, pages, range);
    Some(())
}

fn gather(pages: &[impl AsRef<[u8]>], range: Range<usize>, mut target: &mut [u8]) {
    for (slice, piece) in pieces(pages, &range) {
        let (now, later) = target.split_at_mut(piece.len());
        now.copy_from_slice(&pages[slice].as_ref()[piece]);
        target = later;
    }
}

fn scatter(mut source: &[u8], pages: &mut [&mut [u8]], range: Range<usize>) {
    for (slice, piece) in pieces(pages, &range) {
        let (now, later) = source.split_at(piece.len());
        pages[slice][piece].copy_from_slice(now);
        source = later;
    }
}

/// The slices that a range of the pages lies in, each with its part of that.
fn pieces(pages: &[impl AsRef<[u8]>], range: &Range<usize>) -> Vec<(usize, Range<usize>)> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (index, slice) in pages.iter().enumerate() {
        let end = start + slice.as_ref().len();
        if start < range.end && range.start < end {
            pieces.push((index, range.start.max(start) - start..range.end.min(end) - start));
        }
        start = end;
    }
    pieces
}

fn room(buffer: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    if buffer.len() < bytes {
        *buffer = vec![0; bytes];
    }
    &mut buffer[..bytes]
}

fn checksum(bytes: &[u8]) -> Tag {
    let mut tag = [0; TAG_BYTES];
    tag[..4].copy_from_slice(&crc32_iscsi(bytes).to_le_bytes());
    tag
}
