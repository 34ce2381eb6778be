//! Where NICs, GPUs and CPUs are in the machine, as the kernel shows it. What it does not show is unknown.

use std::path::{Path, PathBuf};

pub struct Sysfs(pub PathBuf);

/// Where a PCI device is.
#[derive(Clone, Debug, Default)]
pub struct Site {
    pub node: Option<u32>,
    /// From the host bridge through each switch port to the device. Empty for a virtual one.
    hops: Vec<String>,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self("/sys".into())
    }
}

impl Sysfs {
    /// At least one.
    pub fn nodes(&self) -> Vec<u32> {
        let entries = std::fs::read_dir(self.0.join("devices/system/node")).into_iter().flatten().flatten();
        let nodes: Vec<_> = entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
            .collect();
        if nodes.is_empty() { vec![0] } else { nodes }
    }

    pub fn cpus_of(&self, node: u32) -> Vec<usize> {
        let list = std::fs::read_to_string(self.0.join(format!("devices/system/node/node{node}/cpulist")));
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        list.unwrap_or_default().trim().split(',').filter_map(range).flatten().map(usize::from).collect()
    }

    pub fn nic(&self, name: &str) -> Site {
        site(&self.0.join("class/infiniband").join(name).join("device"))
    }

    pub fn is_port_active(&self, nic: &str, port: u8) -> bool {
        let state = self.0.join("class/infiniband").join(nic).join(format!("ports/{port}/state"));
        std::fs::read_to_string(state).is_ok_and(|state| state.trim().ends_with(" ACTIVE"))
    }

    /// The network interfaces of an RDMA device.
    pub fn interfaces_of(&self, nic: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.join("class/infiniband").join(nic).join("device/net"));
        entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }

    /// Of the NICs under a network interface, such as a bond or a VLAN, if they are all on one.
    pub fn node_of_interface(&self, name: &str) -> Option<u32> {
        // An alias is spelt `eth0:1`.
        let folder = self.0.join("class/net").join(name.split(':').next()?);
        let entries = std::fs::read_dir(&folder).ok()?.flatten();
        let mut lower = entries.filter_map(|entry| {
            Some(self.node_of_interface(entry.file_name().to_str()?.strip_prefix("lower_")?))
        });
        let Some(first) = lower.next() else { return site(&folder.join("device")).node };
        first.filter(|_| lower.all(|other| other == first))
    }

    /// `address` is like `0000:1B:00.0`.
    pub fn pci_device(&self, address: &str) -> Site {
        site(&self.0.join("bus/pci/devices").join(address.to_ascii_lowercase()))
    }
}

fn site(link: &Path) -> Site {
    let path = link.canonicalize().unwrap_or_default();
    let names = path.iter().map(|name| name.to_string_lossy().into_owned());
    Site {
        // A device with no node reports -1, which does not parse.
        node: std::fs::read_to_string(link.join("numa_node")).ok().and_then(|node| node.trim().parse().ok()),
        hops: names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect(),
    }
}

impl Site {
    /// Grows with each bridge that the two share, and is least for different or unknown nodes.
    pub fn closeness(&self, other: &Self) -> (usize, bool) {
        let shared = self.hops.iter().zip(&other.hops).take_while(|(one, other)| one == other).count();
        (shared, self.node.is_some() && self.node == other.node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_on_the_node_of_all_its_nics() {
        let sysfs = Sysfs(std::env::temp_dir().join(format!("weir-interfaces-{}", std::process::id())));
        for (file, text) in [
            ("a/device/numa_node", "1\n"),
            ("b/device/numa_node", "1\n"),
            ("c/device/numa_node", "0\n"),
            ("virtual/device/numa_node", "-1\n"),
            ("near/lower_a", ""),
            ("near/lower_b", ""),
            ("vlan/lower_near", ""),
            ("apart/lower_a", ""),
            ("apart/lower_c", ""),
        ] {
            let path = sysfs.0.join("class/net").join(file);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        }
        let nodes = ["c:1", "vlan", "apart", "virtual", "absent"].map(|name| sysfs.node_of_interface(name));
        std::fs::remove_dir_all(&sysfs.0).unwrap();
        assert_eq!(nodes, [Some(0), Some(1), None, None, None]);
    }
}
