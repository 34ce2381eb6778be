//! The engine's NICs and topology, as `showLinks` gives them.

use std::fmt::Write;

use serde_json::json;

use super::Engine;
use crate::link::rdma::nic::NicInfo;
use crate::wire::descriptor::encode_gid;
use crate::wire::topology::{Choice, Topology};

impl Engine {
    fn nics(&self) -> (Vec<&NicInfo>, Topology) {
        self.links.rdma.get().map(|rdma| (rdma.nics().collect(), rdma.topology().clone())).unwrap_or_default()
    }

    pub fn links_as_json(&self) -> String {
        let (nics, topology) = self.nics();
        let describe = |nic: &NicInfo| {
            json!({
                "device": nic.name,
                "numa": nic.numa_node.map_or(-1, i64::from),
                "gid": encode_gid(&nic.gid),
                "gid_index": nic.gid_index,
                "port": nic.port,
                "mtu": nic.mtu_bytes,
                "speed_gbps": nic.speed_gbps,
            })
        };
        json!({"local_nics": nics.into_iter().map(describe).collect::<Vec<_>>(), "topology": topology})
            .to_string()
    }

    pub fn links_as_text(&self) -> String {
        let (nics, topology) = self.nics();
        let mut text = format!("Local NICs{}\n", if nics.is_empty() { ": none in use" } else { "" });
        for NicInfo { name, port, gid, gid_index, mtu_bytes, speed_gbps, .. } in nics {
            let gid = std::net::Ipv6Addr::from(*gid);
            let _ = writeln!(
                text,
                "  {name} port {port}: GID {gid} (index {gid_index}), MTU {mtu_bytes}, {speed_gbps} Gb/s"
            );
        }
        for (location, Choice(preferred, others)) in &topology.0 {
            let _ = writeln!(text, "Memory at {location:?} prefers {preferred:?}, then {others:?}");
        }
        text
    }
}
