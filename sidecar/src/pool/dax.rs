//! A DAX device's size and alignment. They are looked up by its number, since a container may rename it.

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{major, minor};

use super::sysfs::{Sysfs, value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Device {
    pub size_bytes: u64,
    pub alignment: u64,
}

impl Device {
    pub(crate) fn find(sysfs: Sysfs<'_>, number: u64) -> Result<Self> {
        let home = sysfs.path(format!("dev/char/{}:{}", major(number), minor(number)));
        let subsystem = home.join("subsystem").read_link();
        let subsystem =
            subsystem.with_context(|| format!("{home:?} does not describe it: mount /sys here"))?;
        ensure!(subsystem.ends_with("dax"), "it is not a DAX device, such as /dev/dax0.0");

        let size_bytes = value(home.join("size")).with_context(|| format!("{home:?} gives no size"))?;
        ensure!(size_bytes > 0, "it has no memory: give it a size with `daxctl reconfigure-device`");
        // Before Linux 5.10 only the device's region has an alignment.
        let alignment = ["align", "../dax_region/align", "device/dax_region/align"]
            .iter()
            .find_map(|name| value::<u64>(home.join(name)))
            .filter(|alignment| alignment.is_power_of_two())
            .with_context(|| format!("{home:?} gives no alignment"))?;
        Ok(Self { size_bytes, alignment })
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::makedev;

    use super::super::sysfs::Fixture;
    use super::*;

    const TREE: &str = "
        dev/char/252:0 -> devices/region0/dax0.0
        devices/region0/dax0.0/subsystem -> bus/dax
        devices/region0/dax0.0/size = 137438953472
        devices/region0/dax0.0/align = 1073741824
        devices/region0/dax_region/align = 2097152
        dev/char/252:300 -> devices/region0/dax0.1
        devices/region0/dax0.1/subsystem -> class/dax
        devices/region0/dax0.1/size = 4294967296
        dev/char/252:2 -> devices/region0/dax0.2
        devices/region0/dax0.2/subsystem -> bus/dax
        devices/region0/dax0.2/size = 0
        dev/char/1:5 -> devices/mem/zero
        devices/mem/zero/subsystem -> class/mem";

    #[test]
    fn a_device_has_its_own_alignment_or_else_its_regions() {
        let tree = Fixture::new(TREE);
        let find = |minor| Device::find(tree.sysfs(), makedev(252, minor)).unwrap();
        assert_eq!(find(0), Device { size_bytes: 128 << 30, alignment: 1 << 30 });
        assert_eq!(find(300), Device { size_bytes: 4 << 30, alignment: 2 << 20 });
    }

    #[test]
    fn an_empty_foreign_or_unknown_device_is_refused() {
        let tree = Fixture::new(TREE);
        for (major, minor, cause) in [(252, 2, "daxctl"), (1, 5, "not a DAX device"), (9, 9, "mount /sys")] {
            let error = Device::find(tree.sysfs(), makedev(major, minor)).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
