//! Which NICs are near which memory, in the form that Mooncake's discovery gives.

use super::sysfs::Sysfs;
use super::verbs;
use crate::base::error::{Result, error};
use crate::base::nic_filter::NicFilter;
use crate::base::settings::RdmaSettings;
use crate::wire::topology::{Choice, Topology};

const SAMPLED_PAGES: u64 = 32;

/// The devices that both `names` and `MC_TE_FILTERS` allow. Fails if there are none, because a topology that names
/// none would take them all.
pub fn allowed(names: &[&str], settings: &RdmaSettings) -> Result<Topology> {
    let (present, port) = (verbs::device_names()?, settings.nic.port);
    let named = NicFilter::parse("the list of devices", &names.join(",")).choose(&present, port)?;
    let mut allowed = settings.device_filter.choose(&present, port)?;
    allowed.retain(|name| named.contains(name));
    if allowed.is_empty() {
        return Err(error!(
            Device,
            "there is no such RDMA device; check `ibv_devices`, the device names and MC_TE_FILTERS"
        ));
    }
    Ok(by_node(&Sysfs::default(), &allowed))
}

/// Those of the allowed devices that can be opened.
pub fn survey(names: &[&str], settings: &RdmaSettings) -> Topology {
    let allowed = allowed(names, settings).unwrap_or_default();
    let mut nics = allowed.devices();
    nics.retain(|name| verbs::open(name, &settings.nic).inspect_err(|why| log::info!("{why}")).is_ok());
    by_node(&Sysfs::default(), &nics)
}

fn choice(nics: &[impl AsRef<str>], is_near: impl Fn(&str) -> bool) -> Choice {
    let (near, far) = nics.iter().map(|nic| nic.as_ref().to_owned()).partition(|nic| is_near(nic));
    Choice(near, far)
}

/// Each NUMA node prefers its own NICs, and may use the rest.
pub(super) fn by_node(sysfs: &Sysfs, nics: &[impl AsRef<str>]) -> Topology {
    let entry = |node| (format!("cpu:{node}"), choice(nics, |nic| sysfs.nic(nic).node == Some(node)));
    Topology(sysfs.nodes().into_iter().map(entry).collect())
}

/// Whether the topology says only what the machine does, and so is not the user's own.
pub(super) fn is_by_node(sysfs: &Sysfs, topology: &Topology) -> bool {
    let sorted = |mut topology: Topology| {
        topology
            .0
            .values_mut()
            .flat_map(|choice| [&mut choice.0, &mut choice.1])
            .for_each(|nics| nics.sort());
        topology
    };
    sorted(by_node(sysfs, &topology.devices())) == sorted(topology.clone())
}

/// A PCI device prefers the NICs that share the most bridges with it, or else its node.
pub(super) fn near_device(sysfs: &Sysfs, address: &str, nics: &[&str]) -> Choice {
    let site = sysfs.pci_device(address);
    let closeness = |nic: &str| sysfs.nic(nic).closeness(&site);
    let closest = nics.iter().map(|nic| closeness(nic)).max();
    choice(nics, |nic| Some(closeness(nic)) == closest)
}

/// The NUMA node that holds all of a range of host memory, going by a sample of its pages.
pub(super) fn node_of(
    start: u64,
    length: u64,
    nodes_of: impl Fn(&[usize]) -> Vec<Option<u32>>,
) -> Option<u32> {
    // Steps of the golden ratio spread evenly, and keep time with no interleaving of small or huge pages.
    let fractions = (0..SAMPLED_PAGES).map(|step| step.wrapping_mul(0x9e37_79b9_7f4a_7c15)).chain([u64::MAX]);
    let address = |fraction| (start + ((u128::from(length) * u128::from(fraction)) >> 64) as u64) as usize;
    let nodes = nodes_of(&Vec::from_iter(fractions.map(address)));
    nodes[0].filter(|_| nodes.iter().all(|node| *node == nodes[0]))
}

#[cfg(test)]
mod tests {
    use std::fs::{create_dir_all, read_to_string, remove_dir_all, write};
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::base::sys;

    const NICS: [&str; 5] = ["a", "b", "c", "d", "soft"];

    /// Two sockets, and a node with memory alone. NICs a and b are behind two switches of one host bridge.
    struct Machine(Sysfs);

    impl Machine {
        fn new() -> Self {
            let root = std::env::temp_dir().join(format!("weir-sysfs-{:x}", sys::random()));
            for (node, cpus) in [(0, "0-2,8\n"), (1, "4-5\n"), (2, "\n")] {
                let folder = root.join(format!("devices/system/node/node{node}"));
                create_dir_all(&folder).and_then(|()| write(folder.join("cpulist"), cpus)).unwrap();
            }
            for (nic, node, path) in [
                (Some("a"), 0, "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0"),
                (None, 0, "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:1b:00.0"),
                (Some("b"), 0, "pci0000:10/0000:10:02.0/0000:21:00.0/0000:22:00.0/0000:23:00.0"),
                (None, 0, "pci0000:10/0000:10:03.0/0000:31:00.0"),
                (Some("c"), 1, "pci0000:80/0000:80:01.0/0000:81:00.0"),
                (Some("d"), 1, "pci0000:90/0000:90:01.0/0000:91:00.0"),
                (None, 1, "pci0000:a0/0000:a0:01.0/0000:a1:00.0"),
                (Some("soft"), -1, "virtual/net/eth0"),
            ] {
                let device = root.join("devices").join(path);
                create_dir_all(&device)
                    .and_then(|()| write(device.join("numa_node"), format!("{node}\n")))
                    .unwrap();
                let link = match nic {
                    Some(nic) => root.join(format!("class/infiniband/{nic}/device")),
                    None => root.join("bus/pci/devices").join(device.file_name().unwrap()),
                };
                create_dir_all(link.parent().unwrap()).and_then(|()| symlink(device, link)).unwrap();
            }
            Self(Sysfs(root))
        }
    }

    impl Drop for Machine {
        fn drop(&mut self) {
            let _ = remove_dir_all(&self.0.0);
        }
    }

    #[test]
    fn each_node_prefers_its_own_nics_and_may_use_the_rest() {
        let Machine(sysfs) = &Machine::new();
        let wanted = r#"{"cpu:0": [["a", "b"], ["c", "d", "soft"]], "cpu:1": [["c", "d"], ["a", "b", "soft"]],
            "cpu:2": [[], ["a", "b", "c", "d", "soft"]]}"#;
        assert_eq!(by_node(sysfs, &NICS), Topology::parse(wanted).unwrap());
        assert!(is_by_node(sysfs, &by_node(sysfs, &["d", "a"])));
        assert!(!is_by_node(sysfs, &Topology::parse(r#"{"cpu:0": [["a", "d"], []]}"#).unwrap()));
        assert_eq!(
            [0, 1, 2, 3].map(|node| sysfs.cpus_of(node)),
            [vec![0, 1, 2, 8], vec![4, 5], vec![], vec![]]
        );
        assert_eq!(
            by_node(&Sysfs(sysfs.0.join("absent")), &["a"]),
            Topology::parse(r#"{"cpu:0": [[], ["a"]]}"#).unwrap()
        );
    }

    #[test]
    fn a_gpu_prefers_the_nics_of_its_switch_or_bridge_or_node() {
        let Machine(sysfs) = &Machine::new();
        let near = |address| near_device(sysfs, address, &NICS).0.concat();
        let addresses = ["0000:1B:00.0", "0000:31:00.0", "0000:A1:00.0", "0000:ff:00.0"];
        assert_eq!(addresses.map(near), ["a", "ab", "cd", "abcdsoft"]);
    }

    #[test]
    fn memory_has_a_node_only_if_all_of_it_is_there() {
        const START: usize = 1 << 40;
        let node = |length: usize, node_at: &dyn Fn(usize) -> Option<u32>| {
            node_of(START as u64, length as u64, |addresses| {
                assert!(addresses.iter().all(|address| (START..START + length).contains(address)));
                addresses.iter().map(|address| node_at(address - START)).collect()
            })
        };
        assert_eq!([1, 4096, 1 << 36].map(|length| node(length, &|_| Some(1))), [Some(1); 3]);
        for length in (23..40).map(|bits| 1 << bits) {
            for stripe in [4096, 64 << 10, 2 << 20, length / 2] {
                assert_eq!(node(length, &|at| Some((at / stripe % 2) as u32)), None, "{length} {stripe}");
            }
            assert_eq!(node(length, &|at| (at < 4096).then_some(0)), None);
        }
        // The C library maps so large a block afresh.
        let mut block = Vec::<u8>::with_capacity(64 << 20);
        let (start, real) =
            (block.as_ptr() as u64, |start, length| node_of(start, length, sys::nodes_of_pages));
        block.push(1);
        std::hint::black_box(&block);
        assert!(real(start, 1).is_none_or(|node| Sysfs::default().nodes().contains(&node)));
        assert_eq!(real(start, 64 << 20), None);
    }

    #[test]
    fn a_thread_is_kept_only_on_cpus_that_the_process_may_use() {
        let allowed = || {
            let status = read_to_string("/proc/thread-self/status").unwrap();
            status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
        };
        let first = allowed().split(['-', ',']).next().unwrap().to_owned();
        for (cpus, expected) in [(vec![first.parse().unwrap(), 60_000], first), (vec![60_000], allowed())] {
            let (go, wait) = std::sync::mpsc::channel();
            let thread =
                std::thread::spawn(move || assert_eq!(wait.recv().map(|()| allowed()), Ok(expected)));
            sys::keep_on(&thread, &cpus).unwrap();
            go.send(()).unwrap();
            thread.join().unwrap();
        }
    }
}
