//! Finds the NUMA node that `--numa` means.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::sysfs::{Sysfs, value};
use crate::config::Numa;

/// NVIDIA, AMD, Habana and Intel. Only the first that is present counts, which leaves out the console's chip.
const GPU_VENDORS: [&str; 4] = ["0x10de", "0x1002", "0x1da3", "0x8086"];
/// Display controllers and accelerators.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

/// The node has memory, though it may have no CPU.
pub(super) fn node(sysfs: Sysfs<'_>, wanted: &Numa) -> Result<u16> {
    let list: String = value(sysfs.path("devices/system/node/has_memory"))
        .context("this kernel shows no NUMA nodes in /sys: drop --numa")?;
    let nodes = expand(&list);
    let near = |device: PathBuf, name: &str| match (node_of(&device), &nodes[..]) {
        (Some(node), _) | (None, &[node]) => Ok(node),
        _ => Err(anyhow::anyhow!("the firmware gives no node for {name:?}: set --numa to one of {list}")),
    };
    let node = match wanted {
        Numa::Node(node) => *node,
        Numa::Gpu(name) => near(gpu(sysfs, name)?, name)?,
        Numa::Nic(name) => near(nic(sysfs, name)?, name)?,
    };
    ensure!(nodes.contains(&node), "there is no memory on NUMA node {node}: set --numa to one of {list}");
    Ok(node)
}

pub(super) fn node_directory(sysfs: Sysfs<'_>, node: u16) -> PathBuf {
    sysfs.path(format!("devices/system/node/node{node}"))
}

pub(super) fn nodes_with_memory(sysfs: Sysfs<'_>) -> Vec<u16> {
    expand(&value::<String>(sysfs.path("devices/system/node/has_memory")).unwrap_or_default())
}

/// A list such as `0-1,4`.
fn expand(list: &str) -> Vec<u16> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// A virtio or auxiliary device has its parent's node.
fn node_of(device: &Path) -> Option<u16> {
    device.canonicalize().ok()?.ancestors().find_map(|device| value(device.join("numa_node")))
}

/// An index counts in the order of PCI addresses, as nvidia-smi does.
fn gpu(sysfs: Sysfs<'_>, name: &str) -> Result<PathBuf> {
    let bus = sysfs.path("bus/pci/devices");
    let has = |address: &str, file, start| {
        value::<String>(bus.join(address).join(file)).is_some_and(|text| text.starts_with(start))
    };
    let mut gpus = names_in(&bus);
    gpus.retain(|address| GPU_CLASSES.iter().any(|class| has(address, "class", *class)));
    let vendor = GPU_VENDORS.into_iter().find(|vendor| gpus.iter().any(|gpu| has(gpu, "vendor", vendor)));
    gpus.retain(|gpu| vendor.is_some_and(|vendor| has(gpu, "vendor", vendor)));

    let address = name.parse::<usize>().map_or_else(|_| pci_address(name), |index| gpus.get(index).cloned());
    address.map(|address| bus.join(address)).filter(|device| device.exists()).with_context(|| {
        format!(
            "there is no GPU {name:?}: give an index or a PCI address (this machine has {})",
            listed(&gpus)
        )
    })
}

/// As sysfs spells it. nvidia-smi gives capitals and a longer domain, and lspci none.
fn pci_address(text: &str) -> Option<String> {
    let (rest, slot) = text.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let [domain, bus] = [domain, bus].map(|number| u32::from_str_radix(number, 16).ok());
    Some(format!("{:04x}:{:02x}:{}", domain?, bus?, slot.to_lowercase()))
}

fn nic(sysfs: Sysfs<'_>, name: &str) -> Result<PathBuf> {
    let classes = ["class/net", "class/infiniband"].map(|class| sysfs.path(class));
    let device =
        |name: &str| classes.iter().map(|class| class.join(name).join("device")).find(|it| it.exists());
    device(name).with_context(|| {
        let mut names: Vec<_> = classes.iter().flat_map(|class| names_in(class)).collect();
        names.retain(|name| device(name).is_some());
        format!(
            "there is no physical interface or RDMA device {name:?} (this machine has {})",
            listed(&names)
        )
    })
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn listed(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::super::sysfs::Fixture;
    use super::*;
    use crate::config::values;

    /// Two sockets, a CXL expander as node 4, a console chip and an NVSwitch.
    fn machine(nodes: &str) -> Fixture {
        let mut tree = format!(
            "devices/system/node/has_memory = {nodes}
             class/net/ens1/device -> bus/pci/devices/0000:c1:00.0
             class/net/eth0/device -> bus/pci/devices/0000:c1:00.0/virtio2
             class/net/bond0/mtu = 1500
             class/infiniband/mlx5_0/device -> bus/pci/devices/0000:18:00.0\n"
        );
        for (address, vendor, class, node) in [
            ("00:02.0", "8086", "030000", 1),
            ("05:00.0", "10de", "068000", 1),
            ("18:00.0", "15b3", "020700", 0),
            ("3b:00.0", "10de", "030200", 0),
            ("af:00.0", "10de", "030200", 1),
            ("b0:00.0", "10de", "030200", -1),
            ("b1:00.0", "10de", "030200", 2),
            ("c1:00.0", "15b3", "020000", 1),
        ] {
            let at = format!("bus/pci/devices/0000:{address}");
            tree += &format!("{at}/vendor = 0x{vendor}\n{at}/class = 0x{class}\n{at}/numa_node = {node}\n");
        }
        Fixture::new(&tree)
    }

    fn find(tree: &Fixture, text: &str) -> Result<u16> {
        node(tree.sysfs(), &values::numa(text)?.unwrap())
    }

    #[test]
    fn a_node_is_found_by_its_number_a_gpu_or_a_nic() {
        let tree = machine("0-1,4");
        for (text, node) in [
            ("4", 4),
            ("gpu:0", 0),
            ("gpu:1", 1),
            ("gpu:00000000:AF:00.0", 1),
            ("gpu:3b:00.0", 0),
            ("nic:ens1", 1),
            ("nic:eth0", 1),
            ("nic:mlx5_0", 0),
        ] {
            assert_eq!(find(&tree, text).unwrap(), node, "{text}");
        }
        assert_eq!(find(&machine("0"), "gpu:2").unwrap(), 0);
    }

    #[test]
    fn what_has_no_node_is_refused_with_the_choices() {
        let tree = machine("0-1,4");
        for (text, cause) in [
            ("3", "one of 0-1,4"),
            ("gpu:2", "firmware gives no node"),
            ("gpu:3", "no memory on NUMA node 2"),
            ("gpu:4", "has 0000:3b:00.0, 0000:af:00.0"),
            ("gpu:77:00.0", "no GPU"),
            ("nic:bond0", "has ens1, eth0, mlx5_0"),
        ] {
            let error = find(&tree, text).unwrap_err();
            assert!(error.to_string().contains(cause), "{text}: {error}");
        }
    }
}
