//! Describes this host, one of its NICs, or its GPUs.

use std::path::Path;

use serde_json::{Value, json};

use crate::base::settings::Settings;
use crate::link::rdma::sysfs::Sysfs;
use crate::tool::cuda::Driver;
use crate::tool::doctor::nics::{DEVICES, Gid, Wishes, judge};
use crate::tool::engine::{Engine, LOOPBACK, NO_STORE};
use crate::tool::environment;
use crate::tool::failure::{Result, failure};
use crate::tool::finding::{Finding, Level};
use crate::tool::kernel::read;
use crate::tool::selftest::inventory::{Cuda, Gpu, Inventory, Nic, Pcie};

/// Chosen one by one, so that a new setting with a secret cannot slip into a report.
fn shown(settings: &Settings) -> Value {
    let (rdma, nic) = (&settings.rdma, &settings.rdma.nic);
    json!({
        "has_key": settings.key.is_some(),
        "has_allow_list": settings.allow.is_some(),
        "has_topology_file": rdma.topology_file.is_some(),
        "encrypts_all": settings.encrypts_all,
        "transfer_timeout_seconds": settings.timeout.as_secs(),
        "lanes": settings.lanes,
        "verify": settings.verify,
        "staging_bytes": settings.staging_bytes,
        "cq_depth": rdma.cq_depth,
        "send_queue_depth": rdma.send_queue_depth,
        "slice_bytes": rdma.slice_bytes,
        "pack_bytes": rdma.pack_bytes,
        "mr_max_bytes": Some(rdma.pin_max_bytes).filter(|&bytes| bytes < u64::MAX),
        "keeps_to_rails": rdma.keeps_to_rails,
        "prefers_peermem": rdma.prefers_peermem,
        "gid_index": nic.gid_index,
        "mtu_bound": nic.mtu_bytes,
        "pkey_index": nic.pkey_index,
        "traffic_class": nic.traffic_class,
        "service_level": nic.service_level,
        "relaxed_ordering": nic.relaxed_ordering,
    })
}

/// All but its NICs and GPUs.
pub fn host() -> Result<Inventory> {
    let settings = Settings::from_environment().map_err(|why| failure!(Failed, "{why}"))?;
    let wishes = Wishes::from_environment(&[]);
    let devices = match settings.encrypts_all {
        true => Err(("WEIR_ENCRYPT is all".into(), "unset it to use RDMA, which cannot be encrypted")),
        false => wishes.devices(),
    };
    let level = if wishes.is_required { Level::Fail } else { Level::Note };
    let no_rdma = devices
        .as_ref()
        .err()
        .map(|(why, fix)| Finding::new(level, "rdma", format!("RDMA was not checked, because {why}"), *fix));
    Ok(Inventory {
        weir: env!("CARGO_PKG_VERSION").into(),
        kernel: read("/proc/sys/kernel/osrelease"),
        architecture: std::env::consts::ARCH.into(),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        // The command sets that one itself.
        variables: environment::names().into_iter().filter(|name| name != "WEIR_LOG").collect(),
        settings: shown(&settings),
        devices: devices.unwrap_or_default(),
        findings: no_rdma.into_iter().collect(),
        ..Inventory::default()
    })
}

/// Installs RDMA on `names`, unless this host's settings leave one of them out.
pub fn with_nics(engine: Engine, names: &[String]) -> Result<Engine> {
    let allowed = Wishes::from_environment(&[]).devices().unwrap_or_default();
    match names.is_empty() || names.iter().any(|name| !allowed.contains(name)) {
        true => Err(failure!(Usage, "this host offers only the NICs {allowed:?}")),
        false => engine.with_only(&Vec::from_iter(names.iter().map(String::as_str))),
    }
}

pub fn nic(name: &str) -> Result<(Nic, Vec<Finding>)> {
    let engine = with_nics(Engine::create(NO_STORE, LOOPBACK)?, &[name.into()])?;
    let open =
        engine.nics()?.pop().ok_or_else(|| failure!(Unavailable, "the engine did not install RDMA"))?;
    let (gid, folder, sysfs) = (Gid::of(&open), Path::new(DEVICES).join(name), Sysfs::default());
    let file = |path: &str| read(folder.join(path)).filter(|text| !text.is_empty());
    let file_name = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
    let maps = read("/proc/self/maps").unwrap_or_default();
    let numa_node = sysfs.nic(name).node;
    let nic = Nic {
        name: name.into(),
        // Old kernels put Soft-RoCE under its Ethernet card.
        is_software: !folder.join("device").exists() || file("node_desc").is_some_and(|text| text == "rxe"),
        model: file("hca_type"),
        board: file("board_id"),
        pci_id: file("device/vendor")
            .zip(file("device/device"))
            .map(|(vendor, device)| format!("{vendor}:{device}").replace("0x", "")),
        firmware: file("fw_ver"),
        driver: folder.join("device/driver").read_link().ok().and_then(|path| file_name(&path)),
        driver_version: file("device/driver/module/version"),
        libibverbs: maps
            .lines()
            .find(|line| line.contains("/libibverbs.so"))
            .and_then(|line| file_name(line.as_ref())),
        link_layer: file(&format!("ports/{}/link_layer", open.port)),
        port: open.port,
        speed_gbps: open.speed_gbps,
        mtu: open.mtu,
        gid_index: open.gid_index,
        gid_type: gid.kind.clone(),
        numa_node,
        is_far_from_cpus: numa_node.is_some_and(|node| !may_use_any(&sysfs.cpus_of(node))),
        pcie: narrowest_link(&folder.join("device")),
    };
    Ok((nic, judge(&open, &gid, Wishes::from_environment(&[]).mtu_bound)))
}

fn may_use_any(cpus: &[usize]) -> bool {
    // SAFETY: a set is plain bits, the size is its own, and each index is within it.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed) != 0
            || cpus.iter().any(|&cpu| cpu < 8 * size_of_val(&allowed) && libc::CPU_ISSET(cpu, &allowed))
    }
}

/// On the way from a PCI device up to the CPU.
fn narrowest_link(device: &Path) -> Option<Pcie> {
    let link = |hop: &Path| {
        // Such as "32.0 GT/s PCIe", or "Unknown".
        let gigatransfers = read(hop.join("current_link_speed"))?.split(' ').next()?.parse().ok()?;
        let lanes = read(hop.join("current_link_width"))?.parse().ok().filter(|&lanes| lanes > 0)?;
        Some(Pcie { lanes, gigatransfers })
    };
    device
        .canonicalize()
        .ok()?
        .ancestors()
        .filter_map(link)
        .min_by(|one, other| one.gbps().total_cmp(&other.gbps()))
}

pub fn gpus() -> Result<Cuda> {
    let driver = match Driver::start() {
        Ok(Some(driver)) => driver,
        Err(why) if Path::new("/dev/nvidiactl").exists() => return Err(why),
        _ => return Ok(Cuda::default()),
    };
    let (sysfs, nics) = (Sysfs::default(), Wishes::from_environment(&[]).devices().unwrap_or_default());
    let describe = |ordinal| {
        let [model, pci_address] = driver.describe(ordinal);
        let site = pci_address.as_deref().map(|address| sysfs.pci_device(address)).unwrap_or_default();
        let closeness = nics.iter().map(|nic| (nic.clone(), sysfs.nic(nic).closeness(&site))).collect();
        Gpu { model, pci_address, numa_node: site.node, closeness }
    };
    Ok(Cuda {
        version: driver.version(),
        driver_version: read("/sys/module/nvidia/version"),
        has_peermem: crate::tool::doctor::runtimes::has_peermem(),
        gpus: (0..driver.count()?).map(describe).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_narrowest_link_may_be_a_bridges() {
        let root = std::env::temp_dir().join(format!("weir-pcie-{}", std::process::id()));
        for (hop, speed, width) in
            [("a", "Unknown", "0"), ("a/b", "16.0 GT/s PCIe", "8\n"), ("a/b/nic", "32.0 GT/s PCIe", "16\n")]
        {
            std::fs::create_dir_all(root.join(hop)).unwrap();
            std::fs::write(root.join(hop).join("current_link_speed"), speed).unwrap();
            std::fs::write(root.join(hop).join("current_link_width"), width).unwrap();
        }
        let link = narrowest_link(&root.join("a/b/nic")).unwrap();
        std::fs::remove_dir_all(&root).unwrap();
        assert_eq!((link.lanes, link.gigatransfers), (8, 16.0));
    }
}
