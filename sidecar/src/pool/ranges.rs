//! Keeps sidecars that share a device off each other's ranges: by their control files beside our socket, by the
//! mappings of the processes in our PID namespace, and by their claims in the device.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use nix::sys::stat::{major, minor};

use super::claim;
use super::control_file::{Found, recorded_claim};
use super::files::Files;
use super::locks::after_predecessor;
use super::paths::directory;

pub(crate) fn check(files: &Files, bytes: u64) -> Result<()> {
    check_neighbours(files, bytes)?;
    let (ours, mut user) = (files.offset..files.offset + bytes, None);
    after_predecessor(|| {
        user = find_user(files, &ours)?;
        Ok(user.is_none().then_some(()))
    })?;
    if let Some(process) = user {
        bail!(
            "process {process} has this range of {:?} mapped, and is no client of {:?}: stop it, or set another \
             --pool-offset",
            files.data,
            files.control
        );
    }
    claim::check(files, bytes, recorded_claim(&files.control))
}

/// A stopped neighbour counts too: its successor would serve our bytes as its chunks.
pub(crate) fn check_neighbours(files: &Files, bytes: u64) -> Result<()> {
    let device = files.data.file_name().unwrap_or_default().to_string_lossy();
    let offset_of = |path: &Path| -> Option<u64> {
        let name = path.file_name()?.to_string_lossy();
        name.strip_prefix(&*device)?.strip_prefix('@')?.strip_suffix(".control")?.parse().ok()
    };
    for path in fs::read_dir(directory(&files.control))?.flatten().map(|entry| entry.path()) {
        let Some(start) = offset_of(&path).filter(|&start| start != files.offset) else { continue };
        let length = match Found::at(&path) {
            Ok(Found::Pool(geometry)) => geometry.data_bytes(),
            // Its start is all that is known.
            _ => 1,
        };
        if overlap(&(start..start.saturating_add(length)), &(files.offset..files.offset + bytes)) {
            bail!(
                "the pool would overlap the {} of {:?} at offset {} that {path:?} describes: change --pool-offset \
                 or --size, or stop that pool's sidecar and clients and remove that file",
                ByteSize(length),
                files.data,
                ByteSize(start)
            );
        }
    }
    Ok(())
}

/// A process that maps part of the range and does not have our control file.
fn find_user(files: &Files, range: &Range<u64>) -> Result<Option<u32>> {
    let data = fs::metadata(&files.data)?;
    let data = (format!("{:02x}:{:02x}", major(data.dev()), minor(data.dev())), data.ino());
    // Only the inode is compared, since overlayfs and btrfs give `stat` another device than `maps`.
    let control = fs::metadata(&files.control).ok().map(|control| control.ino());
    let is_stranger = |process: &u32| {
        let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let mappings = || maps.lines().filter_map(parse_mapping);
        let open_files = || fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        mappings()
            .any(|(device, inode, mapped)| (device, inode) == (&data.0, data.1) && overlap(&mapped, range))
            && !mappings().any(|(_, inode, _)| Some(inode) == control)
            && !open_files().any(|file| fs::metadata(file.path()).is_ok_and(|it| Some(it.ino()) == control))
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    Ok(processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_stranger))
}

/// The device and inode of a line of `maps`, and the range of that file.
fn parse_mapping(line: &str) -> Option<(&str, u64, Range<u64>)> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (offset, length) = (hex(fields.nth(1)?)?, hex(end)? - hex(start)?);
    Some((fields.next()?, fields.next()?.parse().ok()?, offset..offset.saturating_add(length)))
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
