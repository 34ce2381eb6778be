//! Records as the first release wrote them, which every later one must open whole.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weir::internal::wire::metadata::SegmentMetadata;
use weir::internal::wire::record::RpcMeta;
use weir::internal::wire::rpc::decode_json;

use crate::node::{Node, Records};
use crate::process::for_each;
use crate::server::{PROTOCOLS, Server};

const META: &str = r#"{"ip_or_host_name":"127.0.0.1","rpc_port":15001,
    "weir":{"identity":"0123456789abcdef0123456789abcdef","tcp_data_port":16200}}"#;

const TCP: &str = r#"{"name":"n","protocol":"tcp",
    "buffers":[{"name":"cpu:0","addr":140711876415488,"length":65536,"weir_generation":1}],
    "tcp_data_port":16200,"tcp_data_host":"127.0.0.1","tcp_proto_version":2,
    "weir":{"identity":"0123456789abcdef0123456789abcdef","host":"6f1c0a52-3b7e-4d19-9a44-0c8e5d2b7f10"}}"#;

const RDMA: &str = r#"{"name":"n","protocol":"rdma",
    "buffers":[{"name":"cpu:0","addr":140711876415488,"length":65536,"rkey":[681],"lkey":[0],"weir_generation":1},
        {"name":"npu:0","addr":20067087220736,"length":4096,"rkey":[0],"lkey":[0],"weir_generation":2,"weir_staged":true}],
    "tcp_data_port":16200,"tcp_data_host":"127.0.0.1","tcp_proto_version":2,
    "devices":[{"name":"rxe0","lid":65535,"gid":"00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01"}],
    "priority_matrix":{"cpu:0":[["rxe0"],[]]},"weir":{"identity":"0123456789abcdef0123456789abcdef"}}"#;

#[track_caller]
fn assert_whole<T: Serialize + DeserializeOwned>(record: &str) {
    let opened: T = decode_json(record.as_bytes()).unwrap();
    assert_eq!(serde_json::to_value(opened).unwrap(), record.parse::<Value>().unwrap());
}

#[test]
fn no_field_is_lost() {
    assert_whole::<RpcMeta>(META);
    assert_whole::<SegmentMetadata>(TCP);
    assert_whole::<SegmentMetadata>(RDMA);
}

/// Lists a running engine in a cluster of its own with these records, and reaches it from there.
fn reach_through(server: &Server, cluster: &str, meta: &str, descriptor: &str) {
    let (client, owner) = (server.client(), Node::start(server, "n", 1));
    let [rpc_port, _] = Records::of(&*client, "n").unwrap().ports();
    for (key, record) in [("rpc_meta", &*meta.replace("15001", &rpc_port.to_string())), ("ram", descriptor)] {
        client.put(&format!("mooncake/{cluster}/{key}/n"), record.as_bytes()).unwrap();
    }
    let caller = Node::create(&server.connection(), "m", 2, &[("MC_METADATA_CLUSTER_ID", cluster)]).unwrap();
    caller.exchange(&owner, 3);
}

#[test]
fn they_lead_to_their_engine() {
    for_each(PROTOCOLS, |kind| {
        let server = Server::start(kind);
        reach_through(&server, "tcp", META, TCP);
        reach_through(&server, "rdma", META, RDMA);
        // What a caller reads if Weir takes a stock engine's name between its two reads.
        reach_through(&server, "mixed", r#"{"ip_or_host_name":"127.0.0.1","rpc_port":15001}"#, TCP);
    });
}
