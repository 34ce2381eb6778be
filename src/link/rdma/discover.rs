//! Which NICs the RDMA link uses.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use super::nic::Nic;
use super::survey::by_node;
use super::sysfs::Sysfs;
use super::verbs;
use crate::base::error::{Result, error};
use crate::base::settings::RdmaSettings;
use crate::wire::topology::Topology;

/// At least one open NIC, in the order of `topology.devices()`.
pub struct Discovered {
    pub nics: Vec<Arc<dyn Nic>>,
    pub topology: Topology,
}

/// Opens the devices that `wanted` names or, if it names none, those in `MC_CUSTOM_TOPO_JSON`, or
/// else all that `MC_TE_FILTERS` allows.
/// A device that cannot be opened is left out with a warning, as long as another can.
pub fn discover(mut wanted: Topology, settings: &RdmaSettings) -> Result<Discovered> {
    if let Some(path) = settings.topology_file.as_ref().filter(|_| wanted.devices().is_empty()) {
        wanted = read_topology(path)
            .map_err(|why| why.context(format_args!("MC_CUSTOM_TOPO_JSON is {path:?}")))?;
    }
    let mut names = verbs::device_names()?;
    wanted.respell(&names);
    if wanted.devices().is_empty() {
        let filter = &settings.device_filter;
        names.retain(|name| {
            filter.is_empty() || filter.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
        });
        wanted = by_node(&Sysfs::default(), &names);
    }
    let (mut nics, mut failures) = (Vec::new(), Vec::new());
    for name in wanted.devices() {
        match verbs::open(name, &settings.nic) {
            Ok(nic) => nics.push(nic),
            Err(why) => failures.push(why),
        }
    }
    if nics.is_empty() {
        let none = || {
            error!(
                Device,
                "there is no RDMA device; check `ibv_devices` and MC_TE_FILTERS, or install \"tcp\""
            )
        };
        return Err(failures.into_iter().next().unwrap_or_else(none));
    }
    failures.iter().for_each(|why| log::warn!("{why}"));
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
    wanted.retain(|name| nics.iter().any(|nic| nic.info().name == name));
    Ok(Discovered { nics, topology: wanted })
}

pub fn read_topology(path: &str) -> Result<Topology> {
    const FILE_MAX_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_MAX_BYTES).read_to_end(&mut bytes));
    read.map_err(|why| error!(Invalid, "cannot read it: {why}"))?;
    let topology = Topology::parse_file(&bytes)?;
    if topology.is_empty() {
        Err(error!(Invalid, "it is empty; fill it in, or unset the variable"))
    } else {
        Ok(topology)
    }
}
