//! The absolute form of a path, and its directory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The absolute form of a path whose directory exists.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    let name = absolute.file_name().with_context(|| format!("{path:?} names no file"))?;
    let parent = directory(&absolute);
    Ok(parent.canonicalize().with_context(|| format!("cannot use the directory {parent:?}"))?.join(name))
}

pub(crate) fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
