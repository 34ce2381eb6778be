//! The engine's NICs, topology and peers' links, as `showLinks` gives them.

use std::fmt::Write;

use serde_json::json;

use super::context::Context;
use super::metrics;
use crate::base::metrics::{Chosen, Figures, NicReport, PeerReport};
use crate::link::rdma::Rdma;
use crate::link::rdma::nic::NicInfo;
use crate::wire::metadata::encode_gid;
use crate::wire::topology::{Choice, Topology};

fn nics(context: &Context) -> (Vec<NicInfo>, Topology) {
    let (topology, nics) = context.rdma().map(Rdma::listing).unwrap_or_default();
    (nics.into_iter().map(|(_, nic)| nic).collect(), (*topology).clone())
}

pub fn links_as_json(context: &Context) -> String {
    let (nics, topology) = nics(context);
    let report = metrics::report(context);
    let describe = |nic: &NicInfo| {
        let load = report.nics.get(&nic.name).cloned().unwrap_or_default();
        json!({
            "device": nic.name,
            "numa": nic.numa_node.map_or(-1, i64::from),
            "gid": encode_gid(&nic.gid),
            "gid_index": nic.gid_index,
            "port": nic.port,
            "mtu": nic.mtu_bytes,
            "speed_gbps": nic.speed_gbps,
            "read_bytes": load.figures.read_bytes,
            "write_bytes": load.figures.write_bytes,
            "inflight_bytes": load.figures.bytes_in_flight,
            "bytes_per_second": load.bytes_per_second,
        })
    };
    let nics: Vec<_> = nics.iter().map(describe).collect();
    json!({"local_nics": nics, "topology": topology}).to_string()
}

pub fn links_as_text(context: &Context) -> String {
    let (nics, topology) = nics(context);
    let report = metrics::report(context);
    let mut text = format!("Local NICs{}\n", if nics.is_empty() { ": none in use" } else { "" });
    for NicInfo { name, port, gid, gid_index, mtu_bytes, speed_gbps, .. } in &nics {
        let gid = std::net::Ipv6Addr::from(*gid);
        let _ = writeln!(
            text,
            "  {name} port {port}: GID {gid} (index {gid_index}), MTU {mtu_bytes}, {speed_gbps} Gb/s"
        );
        let Some(NicReport { figures, .. }) = report.nics.get(name) else { continue };
        let Figures { read_bytes, write_bytes, bytes_in_flight, .. } = figures;
        let _ = writeln!(
            text,
            "    bytes: {read_bytes} read, {write_bytes} written, {bytes_in_flight} in flight"
        );
    }
    for (location, Choice(preferred, others)) in &topology.0 {
        let _ = writeln!(text, "Memory at {location:?} prefers {preferred:?}, then {others:?}");
    }
    // Not in the JSON, which a caller's buffer would then cut short.
    for (peer, PeerReport { chosen, .. }) in &report.peers {
        let Some(Chosen { link, why, .. }) = chosen else { continue };
        let _ = writeln!(text, "Peer {peer:?} is on {link}, because {why}");
    }
    text
}
