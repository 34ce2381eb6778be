//! Mooncake's segment metadata, with the object by which Weir peers know each other.
//!
//! That object's key has the stream's version in it, so an engine of any other version looks like stock.

use serde::{Deserialize, Serialize};

use super::stream::VERSION;
use super::topology::Topology;
use super::{Identity, or_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SegmentMetadata {
    pub name: String,
    /// `tcp` or `rdma`.
    pub protocol: String,
    /// In order of registration.
    #[serde(deserialize_with = "or_default")]
    pub buffers: Vec<Buffer>,
    pub tcp_data_port: u16,
    /// Empty means the host of the RPC port.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tcp_data_host: String,
    /// Absent from stock before 0.3.12, which reads as 0 and means 1.
    pub tcp_proto_version: u32,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<Device>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Topology::is_empty")]
    pub priority_matrix: Topology,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rdma_server_name: String,
    /// Absent from a stock peer, and from one with another version of the stream.
    #[serde(rename = "weir_v2", skip_serializing_if = "Option::is_none")]
    pub weir: Option<Extension>,
    /// Lets an engine of another version say what it has met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weir_version: Option<u32>,
    /// Asks callers to check each transfer, as if they had `WEIR_VERIFY` too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub weir_verify: bool,
    /// The engine's network namespace, which tells a caller on its host how to ask for shared memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weir_network: Option<String>,
    /// No key here is from before this key epoch. Only a Weir caller gets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weir_key_epoch: Option<u64>,
    /// Version 1 shows only this.
    #[serde(rename = "weir", skip_serializing_if = "Option::is_none")]
    pub weir_v1: Option<Extension>,
}

const _: () = assert!(VERSION == 2, "rename `weir_v2`, here and in the handshake");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    pub identity: Identity,
    /// Present if the engine takes shared-memory connections from this host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Buffer {
    pub name: String,
    pub addr: u64,
    pub length: u64,
    /// One for each device.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub rkey: Vec<u32>,
    /// Of no use to a peer, but stock insists on as many as there are `rkey`s.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub lkey: Vec<u32>,
    /// Tells two registrations of one address apart. Like `weir_staged`, only a Weir caller gets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weir_generation: Option<u64>,
    /// No NIC reaches it, so its keys are void and it is served on the Weir stream.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub weir_staged: bool,
    /// It is on a GPU that copies tiny pieces with a kernel, so they may be packed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub weir_packs: bool,
    /// A bit for each device that has refused it while others have not. Their keys are void.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weir_refusers: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub name: String,
    pub lid: u32,
    pub gid: String,
}

impl SegmentMetadata {
    pub fn identity(&self) -> Option<Identity> {
        self.weir.as_ref().map(|weir| weir.identity)
    }

    /// The version of the stream, if it is a Weir engine's and not this one.
    pub fn other_version(&self) -> Option<u32> {
        self.weir_version.or(self.weir_v1.as_ref().map(|_| 1)).filter(|&version| version != VERSION)
    }

    pub fn offers_rdma(&self) -> bool {
        self.protocol == "rdma" && !self.devices.is_empty()
    }

    /// What stands before the `@` in this engine's NIC paths.
    pub fn rdma_name(&self) -> &str {
        if self.rdma_server_name.is_empty() { &self.name } else { &self.rdma_server_name }
    }
}

pub fn encode_gid(gid: &[u8; 16]) -> String {
    gid.map(|byte| format!("{byte:02x}")).join(":")
}

pub fn decode_gid(text: &str) -> Option<[u8; 16]> {
    let bytes: Option<Vec<u8>> =
        text.split(':').take(17).map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
    bytes?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::rpc::decode_json;

    #[test]
    fn stock_metadata_keeps_whole_addresses_and_may_have_unknown_keys() {
        let json =
            br#"{"timestamp":"x","protocol":"rdma","name":"h:1","priority_matrix":{"cpu:0":[[],["n0"]]},
            "buffers":[{"addr":18446744073709551001,"length":7,"name":"*","rkey":[9],"lkey":null,"new":{}}],
            "devices":[{"name":"n0","lid":131071,"gid":"g"}],"rdma_server_name":""}"#;
        let metadata: SegmentMetadata = decode_json(json).unwrap();
        assert_eq!((metadata.buffers[0].addr, metadata.buffers[0].rkey[0]), (18446744073709551001, 9));
        assert_eq!(metadata.devices[0].lid, 131071);
        assert_eq!((metadata.identity(), metadata.offers_rdma(), metadata.rdma_name()), (None, true, "h:1"));
    }

    #[test]
    fn a_gid_is_sixteen_hex_bytes() {
        let gid = std::array::from_fn(|n| 17 * n as u8);
        assert_eq!(encode_gid(&gid), "00:11:22:33:44:55:66:77:88:99:aa:bb:cc:dd:ee:ff");
        assert_eq!(decode_gid(&encode_gid(&gid)), Some(gid));
        assert_eq!(decode_gid(&(encode_gid(&gid) + ":00")), None);
        assert_eq!(decode_gid(""), None);
    }
}
