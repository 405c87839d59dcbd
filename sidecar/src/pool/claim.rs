//! Keeps sidecars that share nothing but a device off each other's ranges. Containers have device nodes of their
//! own, so no file lock reaches from one to another.
//!
//! A pool's first page says how long the pool is, and has a heartbeat while its sidecar runs. A range with a heartbeat is
//! refused. One without is taken over and loses its claim, by which its owner later knows that its chunks are gone.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use kvsidecar_protocol::Extent;
use kvsidecar_protocol::control::{Geometry, Memory};
use tracing::{error, info};

use super::files::Files;
use super::mapping::{HUGE_PAGE, Mapping};

const MAGIC: u64 = u64::from_le_bytes(*b"KVSIDEC1");
const HEARTBEAT: Duration = Duration::from_millis(100);
/// A claim with no heartbeat for this long is abandoned.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

// The words of a claim.
const MARK: usize = 0;
const ID: usize = 1;
const BYTES: usize = 2;
const BEATS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
struct Claim {
    offset: u64,
    id: u64,
    bytes: u64,
    beats: u64,
}

/// Whether other sidecars would look for a claim where this pool starts.
pub(crate) fn is_possible(files: &Files) -> bool {
    files.offset.is_multiple_of(step(files))
}

/// How much of the device this claim covers, which is nothing once another sidecar has used any of that.
pub(crate) fn extent(files: &Files, id: u64) -> Result<u64> {
    let claim = read(&map_unit(files, files.offset)?, 0).filter(|claim| claim.id == id);
    Ok(claim.map_or(0, |claim| claim.bytes.min(files.data_bytes())))
}

/// Fails if a running sidecar has any of the range. `own` is the claim that the pool had before, or zero.
pub(crate) fn check(files: &Files, bytes: u64, own: u64) -> Result<()> {
    let first = rivals(files, bytes, own)?;
    let deadline = Instant::now() + HEARTBEAT_TIMEOUT;
    while !first.is_empty() && Instant::now() < deadline {
        std::thread::sleep(HEARTBEAT);
        if let Some(rival) = rivals(files, bytes, own)?.iter().find(|rival| !first.contains(rival)) {
            return refuse(files, rival);
        }
    }
    Ok(())
}

/// Ends every other claim on the range. Call it right after `check`, which finds them abandoned.
pub(crate) fn end_rivals(files: &Files, bytes: u64, own: u64) -> Result<()> {
    for rival in rivals(files, bytes, own)? {
        map_unit(files, rival.offset)?.store(MARK, 0);
    }
    Ok(())
}

/// Claims `bytes` for as long as this process lives, which ends if another takes them. No chunk may have the page.
pub(crate) fn hold(files: &Files, geometry: Geometry, bytes: u64, id: u64) -> Result<()> {
    // Another sidecar may have begun to serve while this one took its pool over.
    check(files, bytes, id)?;
    let page = Mapping::new(
        &files.open_device()?,
        files.offset,
        geometry.page_bytes().max(files.medium.alignment()),
    )?;
    let header = 8 * (BEATS as u64 + 1);
    page.zero(Extent { offset: header, length: geometry.page_bytes() - header });
    page.store(ID, id);
    page.store(BYTES, bytes);
    page.store(MARK, MAGIC);
    // Of two that start at once, at least one now sees the other.
    std::thread::sleep(HEARTBEAT);
    if let Some(rival) = rivals(files, bytes, id)?.first() {
        return refuse(files, rival);
    }
    let beat = move || {
        while read(&page, 0).is_some_and(|claim| claim.id == id) {
            page.store(BEATS, page.load(BEATS).wrapping_add(1));
            std::thread::sleep(HEARTBEAT);
        }
        error!("another sidecar has taken this range of the device: give each its own --pool-offset");
        std::process::exit(1);
    };
    std::thread::Builder::new().name("claim".into()).spawn(beat)?;
    Ok(())
}

/// Overwrites the end of the range that `hold` has claimed, and only then gives it up. Until then the heartbeat
/// keeps other sidecars out, and the claim tells a successor that the work is not done.
pub(crate) fn give_up(files: &Files, range: Range<u64>) -> Result<()> {
    let length = range.end - range.start;
    info!(size_bytes = length, "overwriting the range of the device that the pool gives up");
    let mapping = Mapping::new(&files.open_device()?, files.offset + range.start, length)
        .with_context(|| format!("cannot map {:?}", files.data))?;
    mapping.zero(Extent { offset: 0, length });
    map_unit(files, files.offset)?.store(BYTES, range.start);
    Ok(())
}

fn rivals(files: &Files, bytes: u64, own: u64) -> Result<Vec<Claim>> {
    let end = files.offset + bytes;
    let device = Mapping::new(&files.open_device()?, 0, end)
        .with_context(|| format!("cannot map {:?}", files.data))?;
    let claims = (0..end).step_by(step(files) as usize).filter_map(|offset| read(&device, offset));
    Ok(claims
        .filter(|claim| claim.id != own && claim.offset.saturating_add(claim.bytes) > files.offset)
        .collect())
}

fn read(mapping: &Mapping, offset: u64) -> Option<Claim> {
    let word = |index: usize| mapping.load(offset as usize / 8 + index);
    (word(MARK) == MAGIC).then(|| Claim { offset, id: word(ID), bytes: word(BYTES), beats: word(BEATS) })
}

fn map_unit(files: &Files, offset: u64) -> Result<Mapping> {
    Ok(Mapping::new(&files.open_device()?, offset, files.medium.alignment())?)
}

/// To look at each small page of a large device would take minutes.
fn step(files: &Files) -> u64 {
    files.medium.alignment().max(HUGE_PAGE)
}

fn refuse(files: &Files, rival: &Claim) -> Result<()> {
    bail!(
        "the pool would overlap the {} of {:?} at offset {} that another sidecar is serving: stop that, or change \
         --pool-offset or --size",
        ByteSize(rival.bytes),
        files.data,
        ByteSize(rival.offset)
    )
}
