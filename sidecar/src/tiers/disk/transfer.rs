//! One object to or from one file, around the page cache where the filesystem allows.
//!
//! Direct I/O moves whole aligned blocks. The pool's extents start on one, so only the header and the end of a
//! part go through a block of our own. In the file, each part of format 1 is padded with zeros to a whole block,
//! and the body of format 2 as one.

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::tiers::format::{self, HEADER_BYTES};
use crate::tiers::object::Object;
use crate::tiers::tier::Arrival;

const BLOCK: usize = 4096;

#[derive(Clone)]
#[repr(align(4096))]
struct Block([u8; BLOCK]);

/// Returns whether the filesystem agreed.
pub(super) fn make_direct(file: &File) -> bool {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok()
}

pub(super) fn open(path: &Path, options: &OpenOptions) -> io::Result<File> {
    options.open(path).inspect(|file| _ = make_direct(file))
}

pub(super) fn file_bytes(object: &Object) -> u64 {
    object.slices().map(|slice| slice.len().next_multiple_of(BLOCK) as u64).sum()
}

pub(super) fn read_header(file: &File) -> io::Result<Vec<u8>> {
    const _: () = assert!(HEADER_BYTES == BLOCK);
    let mut block = Block([0; BLOCK]);
    let length = file.read_at(&mut block.0, 0)?;
    Ok(block.0[..length].to_vec())
}

pub(super) fn write_block(mut file: File) -> io::Result<()> {
    file.write_all(&Block([0; BLOCK]).0)
}

pub(super) fn read(mut file: File, object: &mut Object) -> io::Result<Arrival> {
    let (stored, padded) = (file.metadata()?.len(), file_bytes(object));
    let (length, has_gaps) = (stored.min(object.bytes()), has_gaps(object));
    let key = object.key;
    let Some(room) =
        object.room_for(length).filter(|_| stored <= padded && stored.is_multiple_of(BLOCK as u64))
    else {
        return Ok(Arrival::Damaged);
    };
    let is_whole = if has_gaps && format::is_format_2(&read_header(&file)?, &key) {
        // Its bytes lie one after another, so they cannot go to these pages in whole blocks.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
        read_all(&mut file, room)?
    } else {
        read_blocks(&mut file, room)?
    };
    Ok(if is_whole { Arrival::Filled(length) } else { Arrival::Damaged })
}

/// Whether padding would come between two of its parts.
fn has_gaps(object: &Object) -> bool {
    object.body.slices().iter().rev().skip(1).any(|slice| !slice.len().is_multiple_of(BLOCK))
}

/// Each slice starts at a block of the file. Returns whether the file was long enough.
fn read_blocks(file: &mut File, slices: Vec<&mut [u8]>) -> io::Result<bool> {
    let (bodies, mut ends): (Vec<_>, Vec<_>) =
        slices.into_iter().map(|slice| slice.split_at_mut(body_length(slice))).unzip();
    let mut blocks: Vec<_> = ends.iter().map(|end| block_for(end)).collect();
    let pieces = bodies
        .into_iter()
        .zip(&mut blocks)
        .flat_map(|(body, block)| [Some(body), block.as_mut().map(|block| &mut block.0[..])]);
    let is_whole = read_all(file, pieces.flatten().collect())?;
    for (end, block) in ends.iter_mut().zip(blocks) {
        block.inspect(|block| end.copy_from_slice(&block.0[..end.len()]));
    }
    Ok(is_whole)
}

fn read_all(file: &mut File, slices: Vec<&mut [u8]>) -> io::Result<bool> {
    let mut pieces: Vec<_> =
        slices.into_iter().filter(|slice| !slice.is_empty()).map(IoSliceMut::new).collect();
    let mut rest = &mut pieces[..];
    while !rest.is_empty() {
        match file.read_vectored(rest)? {
            0 => return Ok(false),
            length => IoSliceMut::advance_slices(&mut rest, length),
        }
    }
    Ok(true)
}

pub(super) fn write(mut file: File, object: &Object) -> io::Result<()> {
    let split: Vec<_> = object
        .slices()
        .map(|slice| slice.split_at(body_length(slice)))
        .map(|(body, end)| (body, block_for(end)))
        .collect();
    let pieces =
        split.iter().flat_map(|(body, block)| [Some(*body), block.as_ref().map(|block| &block.0[..])]);
    let mut pieces: Vec<_> = pieces.flatten().filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
    let mut rest = &mut pieces[..];
    while !rest.is_empty() {
        match file.write_vectored(rest)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            length => IoSlice::advance_slices(&mut rest, length),
        }
    }
    Ok(())
}

/// How much of a slice can move as it is. The rest is at most a block.
fn body_length(slice: &[u8]) -> usize {
    if slice.as_ptr().addr().is_multiple_of(BLOCK) { slice.len() / BLOCK * BLOCK } else { 0 }
}

fn block_for(end: &[u8]) -> Option<Box<Block>> {
    (!end.is_empty()).then(|| {
        let mut block = Box::new(Block([0; BLOCK]));
        block.0[..end.len()].copy_from_slice(end);
        block
    })
}
