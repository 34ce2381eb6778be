//! RDMA devices: whether each opens, its GID and MTU, and whether it moves bytes.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::path::Path;

use crate::base::nic_filter::NicFilter;
use crate::base::settings::Settings;
use crate::link::rdma::discover::read_topology;
use crate::wire::topology::Topology;

use super::trial;
use crate::tool::engine::{Engine, LOOPBACK, NO_STORE, Nic};
use crate::tool::failure::{Result, failure};
use crate::tool::finding::{Finding, Level};
use crate::tool::kernel::read;
use crate::tool::link::Link;

pub const DEVICES: &str = "/sys/class/infiniband";

const NO_DEVICE_FIX: &str =
    "if this host has an RDMA NIC, load its driver; a container needs /dev/infiniband and the NIC's network";

fn present() -> Vec<String> {
    let entries = std::fs::read_dir(DEVICES).into_iter().flatten().flatten();
    let mut present = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    present.sort();
    present
}

/// What the user's variables ask of RDMA.
#[derive(Default)]
pub struct Wishes {
    pub is_required: bool,
    is_off: bool,
    filter: NicFilter,
    /// The filter has the NICs of a topology file, which as in the engine overrules `MC_TE_FILTERS`.
    is_by_file: bool,
    port: u8,
    pub mtu_bound: u32,
}

impl Wishes {
    pub fn from_environment(bad_variables: &[String]) -> Self {
        let lookup =
            |name: &str| std::env::var(name).ok().filter(|_| !bad_variables.iter().any(|bad| bad == name));
        let Ok(Settings { force_rdma, force_tcp, rdma, .. }) = Settings::from_source(&lookup) else {
            return Self::default();
        };
        let topology = rdma.topology_file.and_then(|file| read_topology(&file).ok());
        let of_file = |topology: Topology| {
            NicFilter::parse("MC_CUSTOM_TOPO_JSON's list", &format!("={}", topology.devices().join(",")))
        };
        Self {
            is_required: force_rdma,
            is_off: force_tcp,
            is_by_file: topology.is_some(),
            filter: topology.map_or(rdma.device_filter, of_file),
            port: rdma.nic.port,
            mtu_bound: rdma.nic.mtu_bytes,
        }
    }

    /// The devices that an engine would try to open, or why there is none and the fix.
    pub fn devices(&self) -> std::result::Result<Vec<String>, (String, &'static str)> {
        let present = present();
        match self.filter.choose(&present, self.port) {
            _ if present.is_empty() => Err(("there is no RDMA device".into(), NO_DEVICE_FIX)),
            _ if self.is_off => Err(("MC_FORCE_TCP is set".into(), "unset it to use RDMA")),
            Ok(names) if !names.is_empty() => Ok(names),
            _ => Err((format!("{} leaves no device", self.chooser()), "see `weir doctor`")),
        }
    }

    fn chooser(&self) -> &'static str {
        if self.is_by_file { "MC_CUSTOM_TOPO_JSON" } else { "MC_TE_FILTERS" }
    }
}

/// What the kernel says of the GID that a NIC uses.
pub struct Gid {
    address: Ipv6Addr,
    is_ethernet: bool,
    pub kind: Option<String>,
    /// With its own MTU.
    interface: Option<(String, u32)>,
}

impl Gid {
    pub fn of(nic: &Nic) -> Self {
        let port = Path::new(DEVICES).join(format!("{}/ports/{}", nic.device, nic.port));
        let attribute = |name| read(port.join(format!("gid_attrs/{name}/{}", nic.gid_index)));
        let mtu_of = |name: &str| read(format!("/sys/class/net/{name}/mtu"))?.parse().ok();
        Self {
            address: u128::from_str_radix(&nic.gid.replace(':', ""), 16).unwrap_or(0).into(),
            is_ethernet: read(port.join("link_layer")).is_some_and(|layer| layer == "Ethernet"),
            kind: attribute("types"),
            interface: attribute("ndevs").and_then(|name| mtu_of(&name).map(|mtu| (name, mtu))),
        }
    }
}

/// Also gives whether Weir would use any.
pub fn check(wishes: &Wishes) -> (Vec<Finding>, bool) {
    let present = present();
    let mut findings = Vec::new();
    for name in wishes.filter.absent(&present) {
        let choices = present.join(", ");
        let fix = if present.is_empty() { "unset it".into() } else { format!("choose from {choices}") };
        findings.push(Finding::new(
            Level::Warn,
            "rdma",
            format!("{} names {name}, which is not here", wishes.chooser()),
            fix,
        ));
    }
    if present.is_empty() {
        let level = if wishes.is_required { Level::Fail } else { Level::Note };
        let outcome = if wishes.is_required {
            "MC_FORCE_HCA fails engines"
        } else {
            "other hosts are reached over TCP"
        };
        findings.push(Finding::new(
            level,
            "rdma",
            format!("there is no RDMA device, so {outcome}"),
            NO_DEVICE_FIX,
        ));
        return (findings, false);
    } else if wishes.is_off {
        findings.push(Finding::new(
            Level::Warn,
            "rdma",
            "MC_FORCE_TCP keeps auto-discovery off the NICs",
            "unset it to use RDMA",
        ));
    }
    let mut mtus = BTreeSet::new();
    let mut unopened = Vec::new();
    for device in &present {
        match wishes.filter.allows(device, &present, wishes.port) {
            Ok(false) => findings.push(Finding::ok(device, format!("left out by {}", wishes.chooser()))),
            Err(why) => unopened.push((device, failure!(Unavailable, "{why}"))),
            Ok(true) => match examine(device, wishes, &mut findings) {
                Ok(mtu) => _ = mtus.insert(mtu),
                Err(why) => unopened.push((device, why)),
            },
        }
    }
    let is_any_wanted = !mtus.is_empty() || !unopened.is_empty();
    // A host often has a port that was never cabled.
    let level = if mtus.is_empty() { Level::Fail } else { Level::Warn };
    for (device, why) in unopened {
        let sentence = why.message.trim_start_matches(&format!("cannot open RDMA device {device}: "));
        findings.push(Finding::from_error(
            level,
            device,
            sentence,
            "see `ibv_devinfo`, or leave it out with MC_TE_FILTERS",
        ));
    }
    if let Some(lowest) = mtus.first().filter(|_| mtus.len() > 1) {
        let found = format!("the NICs' MTUs differ, {mtus:?}, and a stock Mooncake peer needs its own");
        findings.push(Finding::new(
            Level::Warn,
            "rdma",
            found,
            format!("give the interfaces one MTU, or set MC_MTU={lowest} everywhere"),
        ));
    } else if !is_any_wanted {
        findings.push(Finding::new(
            Level::Fail,
            "rdma",
            format!("{} leaves no device", wishes.chooser()),
            "name one that is here, or unset it",
        ));
    }
    (findings, !mtus.is_empty())
}

/// Gives the MTU, unless the device cannot be opened.
fn examine(device: &str, wishes: &Wishes, findings: &mut Vec<Finding>) -> Result<u32> {
    let start = || Engine::create(NO_STORE, LOOPBACK)?.with_only(&[device]);
    let reader = start()?;
    let nic = reader.nics()?.pop().expect("an engine with RDMA has a NIC");
    let gid = Gid::of(&nic);
    let kind = gid.kind.as_deref().filter(|_| gid.is_ethernet).unwrap_or("InfiniBand");
    let interface = gid.interface.as_ref().map(|(name, _)| format!(" on {name}")).unwrap_or_default();
    let Nic { port, gid_index, mtu, speed_gbps, .. } = nic;
    let address = gid.address.to_canonical();
    findings.push(Finding::ok(
        device,
        format!("port {port}, {speed_gbps} Gb/s, MTU {mtu}, GID {gid_index}: {kind}, {address}{interface}"),
    ));
    findings.extend(judge(&nic, &gid, wishes.mtu_bound));
    findings.push(match start().and_then(|target| trial::run(&reader, &target, Link::Rdma)) {
        Ok(()) => Finding::ok(device, "moved 1 MiB between two engines on this host"),
        Err(why) => {
            let found = format!("it cannot move 1 MiB on this host: {}", why.message);
            Finding::from_error(
                Level::Fail,
                device,
                &found,
                "try another MC_GID_INDEX, and see the kernel log",
            )
        }
    });
    Ok(mtu)
}

pub fn judge(nic: &Nic, gid: &Gid, mtu_bound: u32) -> Vec<Finding> {
    let warn = |found: String, fix: String| Finding::new(Level::Warn, &nic.device, found, fix);
    let interface = gid.interface.as_ref().map_or("its interface", |(name, _)| name);
    let better_gid =
        || format!("unset MC_GID_INDEX and NCCL_IB_GID_INDEX, or give {interface} a routable address");
    let is_link_local = gid.address.is_unicast_link_local()
        || gid.address.to_ipv4_mapped().is_some_and(|v4| v4.is_link_local());
    let mut findings = Vec::new();
    if gid.is_ethernet && gid.kind.as_ref().is_some_and(|kind| kind != "RoCE v2") {
        findings
            .push(warn(format!("GID {} is RoCE v1, which crosses no router", nic.gid_index), better_gid()));
    } else if gid.is_ethernet && is_link_local {
        findings.push(warn(
            format!("GID {} is link-local, so it crosses no router", nic.gid_index),
            better_gid(),
        ));
    }
    if nic.mtu < 4096 {
        let fix = match &gid.interface {
            _ if nic.mtu == mtu_bound => "unset MC_MTU, unless a stock peer's NIC needs it".into(),
            // RoCE's headers take under 100 bytes.
            Some((name, mtu)) => {
                format!("`ip link set {name} mtu 4200` (now {mtu}), on every host and switch")
            }
            None => "raise it in the subnet manager, or on the NIC's interface".into(),
        };
        findings.push(warn(format!("MTU {} costs bandwidth: RDMA allows 4096", nic.mtu), fix));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixes(address: &str, kind: Option<&str>, mtu: u32, mtu_bound: u32) -> String {
        let nic =
            Nic { device: "nic".into(), port: 1, gid: String::new(), gid_index: 0, mtu, speed_gbps: 1.0 };
        let interface = kind.map(|_| ("eth2".into(), 1500));
        let gid = Gid {
            address: address.parse().unwrap(),
            is_ethernet: kind.is_some(),
            kind: kind.map(Into::into),
            interface,
        };
        judge(&nic, &gid, mtu_bound)
            .into_iter()
            .map(|finding| finding.found + &finding.fix.unwrap())
            .collect()
    }

    #[test]
    fn each_poor_gid_or_mtu_has_its_own_fix() {
        assert_eq!(fixes("::ffff:10.0.0.1", Some("RoCE v2"), 4096, 4096), "");
        assert_eq!(fixes("fe80::1", None, 4096, 4096), "", "InfiniBand's GIDs all look link-local");
        assert!(fixes("fe80::1", Some("RoCE v2"), 4096, 4096).contains("link-local"));
        assert!(fixes("::ffff:10.0.0.1", Some("IB/RoCE v1"), 4096, 4096).contains("RoCE v1"));
        assert!(fixes("::ffff:10.0.0.1", Some("RoCE v2"), 1024, 4096).contains("ip link set eth2 mtu 4200"));
        assert!(fixes("::ffff:10.0.0.1", Some("RoCE v2"), 1024, 1024).contains("unset MC_MTU"));
    }
}
