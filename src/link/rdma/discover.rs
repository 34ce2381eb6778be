//! Which NICs the RDMA link uses.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use super::nic::{Nic, NicOptions};
use super::survey::by_node;
use super::sysfs::Sysfs;
use super::verbs;
use crate::base::error::{Result, error};
use crate::base::logging;
use crate::base::settings::RdmaSettings;
use crate::wire::topology::Topology;

/// The NICs that are open. The topology also names those that are awaited.
pub struct Discovered {
    pub nics: Vec<Arc<dyn Nic>>,
    pub topology: Topology,
}

/// The devices that `wanted` names or, if it names none, those in `MC_CUSTOM_TOPO_JSON`, or
/// else all that `MC_TE_FILTERS` allows.
pub fn choose(mut wanted: Topology, settings: &RdmaSettings) -> Result<Topology> {
    if wanted.devices().is_empty() {
        wanted = custom_topology(settings).unwrap_or_default();
    }
    let names = verbs::device_names()?;
    wanted.respell(&names);
    if wanted.devices().is_empty() {
        wanted = by_node(&Sysfs::default(), &settings.device_filter.choose(&names, settings.nic.port)?);
    }
    Ok(wanted)
}

/// A device that cannot be opened draws a warning, as long as another can.
pub fn discover(wanted: Topology, settings: &RdmaSettings) -> Result<Discovered> {
    let (mut nics, mut failures) = (Vec::new(), Vec::new());
    for name in wanted.devices() {
        match verbs::open(name, &settings.nic) {
            Ok(nic) => nics.push(nic),
            Err(why) => failures.push(why),
        }
    }
    if nics.is_empty() {
        let none = || error!(Device, "there is no RDMA device; check `ibv_devices`, or install \"tcp\"");
        return Err(failures.into_iter().next().unwrap_or_else(none));
    }
    failures.iter().for_each(|why| log::warn!("{why}; Weir will use it once it can be opened"));
    for nic in &nics {
        let nic = nic.info();
        log::info!(
            "using {} port {}, GID index {}, MTU {}",
            nic.name,
            nic.port,
            nic.gid_index,
            nic.mtu_bytes
        );
    }
    Ok(Discovered { nics, topology: wanted })
}

/// For a device that is tried again and again. Opening takes many firmware commands, and this first look one.
pub fn open_if_up(name: &str, options: &NicOptions) -> Result<Arc<dyn Nic>> {
    match Sysfs::default().is_port_active(name, options.port) {
        true => verbs::open(name, options),
        false => Err(error!(Device, "it is absent, or its port is down")),
    }
}

/// The topology in `MC_CUSTOM_TOPO_JSON`. A file that is of no use stops no engine of Mooncake's, so it only
/// draws a warning.
pub fn custom_topology(settings: &RdmaSettings) -> Option<Topology> {
    read_topology(settings.topology_file.as_ref()?).inspect_err(|why| logging::warn_once(why.message())).ok()
}

/// Gives one that names a NIC.
pub fn read_topology(path: &str) -> Result<Topology> {
    const FILE_MAX_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::new();
    let topology = match File::open(path).and_then(|file| file.take(FILE_MAX_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => Topology::parse_file(&bytes),
        Err(_) if path.starts_with('{') => {
            Err(error!(Invalid, "it is no path; write the topology to a file, and name that"))
        }
        Err(why) => Err(error!(Invalid, "it cannot be read ({why}); check the path, or unset the variable")),
    };
    let has_nics = |topology: Topology| match topology.devices().is_empty() {
        true => Err(error!(Invalid, "it names no NIC; fill it in, or unset the variable")),
        false => Ok(topology),
    };
    topology.and_then(has_nics).map_err(|why| {
        why.context(format_args!(
            "MC_CUSTOM_TOPO_JSON is {path:?}, and Weir uses the NICs that it finds instead"
        ))
    })
}
