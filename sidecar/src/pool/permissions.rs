//! Who may use a pool's files, and whether this process may make them.

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat, getegid, geteuid};

use super::paths::directory;

/// The owner and the group may use a pool, and nobody else.
pub(crate) const MODE: u32 = 0o660;
const STICKY: u32 = 0o1000;
const CAP_FOWNER: u64 = 1 << 3;

pub(crate) fn open_shared(path: &Path) -> Result<File> {
    // In a sticky directory, fs.protected_regular refuses O_CREAT on another user's file.
    let mut options = OpenOptions::new();
    let file =
        options.read(true).write(true).open(path).or_else(|_| options.create(true).mode(MODE).open(path));
    let file = file.with_context(|| format!("cannot open {path:?}"))?;
    // The umask may have taken the group's bits. A file that was given wider access keeps it.
    let mode = file.metadata()?.permissions().mode();
    if mode & MODE != MODE {
        file.set_permissions(Permissions::from_mode(mode | MODE))
            .with_context(|| format!("cannot share {path:?}"))?;
    }
    Ok(file)
}

/// Fails if `open_shared` would.
pub(crate) fn check_may_share(path: &Path) -> Result<()> {
    let Ok(found) = fs::metadata(path) else { return check_may_replace(path) };
    ensure!(found.is_file(), "{path:?} is not a file: remove it, or set another --pool");
    check_access(path, AccessFlags::R_OK | AccessFlags::W_OK)?;
    ensure!(
        found.mode() & MODE == MODE || acts_as_owner(found.uid()),
        "{path:?} belongs to user {}, so its group cannot be let in: run `chmod ug+rw` on it",
        found.uid()
    );
    Ok(())
}

/// Fails unless this process may make a file here, in place of any that there is.
pub(crate) fn check_may_replace(path: &Path) -> Result<()> {
    check_access(directory(path), AccessFlags::W_OK | AccessFlags::X_OK)?;
    let parent = fs::metadata(directory(path))?;
    match fs::symlink_metadata(path) {
        Ok(found) => ensure!(
            parent.mode() & STICKY == 0 || acts_as_owner(found.uid()) || acts_as_owner(parent.uid()),
            "{path:?} belongs to user {} and its directory is sticky: remove it, or run as that user",
            found.uid()
        ),
        Err(error) => ensure!(error.kind() == std::io::ErrorKind::NotFound, "cannot use {path:?}: {error}"),
    }
    Ok(())
}

fn check_access(path: &Path, access: AccessFlags) -> Result<()> {
    faccessat(AT_FDCWD, path, access, AtFlags::AT_EACCESS).with_context(|| {
        format!(
            "user {} of group {} may not write to {path:?}: mount it writable, and give it a group of this user's \
             (Docker's group_add, or the pod's fsGroup)",
            geteuid(),
            getegid()
        )
    })
}

fn acts_as_owner(owner: u32) -> bool {
    let capabilities = || {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("CapEff:"))?.trim(), 16).ok()
    };
    geteuid().as_raw() == owner || capabilities().is_none_or(|set| set & CAP_FOWNER != 0)
}
