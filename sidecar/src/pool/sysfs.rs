//! Reads the kernel's description of the machine, or a tree that a test has laid out like it.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[derive(Clone, Copy)]
pub(crate) struct Sysfs<'a>(pub &'a str);

impl Sysfs<'_> {
    pub(crate) const REAL: Sysfs<'static> = Sysfs("/sys");

    pub(crate) fn path(self, relative: impl AsRef<Path>) -> PathBuf {
        Path::new(self.0).join(relative)
    }
}

/// The one value in a file.
pub(crate) fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// A line of the machine's or a node's `meminfo`, in bytes.
pub(crate) fn meminfo(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let mut words = text.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(name));
    Some(words.nth(1)?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
pub(crate) struct Fixture(String);

#[cfg(test)]
impl Fixture {
    /// Each line is `PATH = CONTENTS` or `PATH -> TARGET`, with both paths from the root.
    pub(crate) fn new(lines: &str) -> Self {
        let root = std::env::temp_dir().join(format!("kvsidecar-sysfs-{:x}", fastrand::u64(..)));
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let [path, kind, rest] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if kind == "=" {
                fs::write(path, format!("{rest}\n")).unwrap();
            } else {
                fs::create_dir_all(root.join(rest)).unwrap();
                std::os::unix::fs::symlink(root.join(rest), path).unwrap();
            }
        }
        Self(root.to_str().unwrap().to_owned())
    }

    pub(crate) fn sysfs(&self) -> Sysfs<'_> {
        Sysfs(&self.0)
    }
}

#[cfg(test)]
impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
