//! Finds a shared device on this host. Each host numbers its devices itself, so Maru writes a UUID at the start
//! of each.

use std::fs;
use std::path::{Path, PathBuf};

use super::region::Region;

const MAGIC: &[u8] = b"MARUDEV\0";
const USUAL_ALIGNMENT: u64 = 2 << 20;

pub(crate) fn with_uuid(root: &Path, uuid: &str) -> Option<PathBuf> {
    let wanted = hex::decode(uuid.replace('-', "")).ok().filter(|bytes| bytes.len() == 16)?;
    fs::read_dir(root.join("sys/bus/dax/devices")).ok()?.flatten().find_map(|entry| {
        let alignment =
            fs::read_to_string(entry.path().join("align")).ok().and_then(|text| text.trim().parse().ok());
        let (path, mut header) = (root.join("dev").join(entry.file_name()), [0; 28]);
        Region::map(&path, 0, alignment.unwrap_or(USUAL_ALIGNMENT), false).ok()?.read(0, &mut header).ok()?;
        (header.starts_with(MAGIC) && header[12..] == wanted).then_some(path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_found_by_its_uuid_whatever_its_number() {
        let root = std::env::temp_dir().join(format!("kvsidecar-{:x}", fastrand::u64(..)));
        fs::create_dir_all(root.join("dev")).unwrap();
        for (name, byte) in [("dax0.0", 0x11), ("dax1.0", 0xab)] {
            let sysfs = root.join("sys/bus/dax/devices").join(name);
            fs::create_dir_all(&sysfs).unwrap();
            fs::write(sysfs.join("align"), "4096\n").unwrap();
            let start = [MAGIC, &[1, 0, 0, 0], &[byte; 16], &[0; 4096]].concat();
            fs::write(root.join("dev").join(name), start).unwrap();
        }
        let find = |uuid: &str| with_uuid(&root, uuid);
        assert_eq!(find("abababab-abab-abab-abab-abababababab"), Some(root.join("dev/dax1.0")));
        assert_eq!((find(&"cd".repeat(16)), find("")), (None, None));
        fs::remove_dir_all(root).unwrap();
    }
}
