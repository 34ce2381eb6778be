//! Everything that finds and admits peers: RPC frames, their JSON, greetings, refusals, a store's records
//! and Redis's replies. The first byte chooses which.

use std::fmt::Debug;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weir::internal::base::name::Name;
use weir::internal::directory::Found;
use weir::internal::directory::store::resp;
use weir::internal::link::remote::RemoteMap;
use weir::internal::wire::handshake::{Handshake, split_nic_path};
use weir::internal::wire::metadata::{self, Buffer, Device, SegmentMetadata, decode_gid, encode_gid};
use weir::internal::wire::record::RpcMeta;
use weir::internal::wire::refusal::Refusal;
use weir::internal::wire::rpc::{self, Kind, LENGTH_BYTES, Notify};
use weir::internal::wire::stream::{Answer, Hello};
use weir::internal::wire::topology::Topology;
use weir::internal::wire::{Identity, encode_json};

use super::requests::hello;

const FRAME_MAX_BYTES: usize = 1 << 20;

const READERS: [fn(&[u8]) -> bool; 9] = [
    frame,
    |json| decode::<Hello>(json).is_some(),
    |json| decode::<Answer>(json).is_some(),
    |json| decode::<Refusal>(json).is_some(),
    |json| decode::<RpcMeta>(json).is_some_and(|record| name(record.ip_or_host_name.as_bytes())),
    |json| rpc::decode_refusal(json).is_some(),
    |text| Topology::parse_file(text).is_ok(),
    |mut reply| resp::read(&mut reply).is_ok(),
    name,
];

pub fn run(input: &[u8]) -> bool {
    input.split_first().is_some_and(|(&choice, bytes)| READERS[usize::from(choice) % READERS.len()](bytes))
}

/// What it gives survives being sent on, and what it refuses is refused in one line.
fn decode<T: DeserializeOwned + Serialize + PartialEq + Debug>(json: &[u8]) -> Option<T> {
    let value: T = rpc::decode_json(json).inspect_err(|why| assert!(!why.message().contains('\n'))).ok()?;
    assert_eq!(rpc::decode_json::<T>(&encode_json(&value)).as_ref(), Ok(&value));
    Some(value)
}

fn name(text: &[u8]) -> bool {
    let Ok(name) = Name::parse(&String::from_utf8_lossy(text)) else { return false };
    // At the limit, brackets can make it too long.
    assert!(text.len() > 500 || Name::parse(&name.to_string()) == Ok(name));
    true
}

fn frame(bytes: &[u8]) -> bool {
    let (prefix, rest) = bytes.split_at(LENGTH_BYTES.min(bytes.len()));
    let Ok(length) = rpc::decode_length(prefix, FRAME_MAX_BYTES) else { return false };
    assert!((1..=FRAME_MAX_BYTES).contains(&length));
    match rpc::decode_kind(&rest[..length.min(rest.len())]) {
        Ok((Kind::Metadata, json)) => decode(json).map(use_descriptor).is_some(),
        Ok((Kind::Handshake, json)) => decode::<Handshake>(json).is_some_and(|handshake| {
            let (engine, _) = split_nic_path(&handshake.local_nic_path).unwrap_or_default();
            decode_gid(&handshake.local_gid).is_some() & name(engine.as_bytes())
        }),
        Ok((Kind::Notify | Kind::Probe, json)) => rpc::decode_json::<Notify>(json).is_ok(),
        Err(_) => false,
    }
}

pub fn found(metadata: SegmentMetadata) -> Found {
    let address = ([127, 0, 0, 1], 1).into();
    Found { name: "peer".into(), address, metadata, asked_at: Instant::now(), remembered: false }
}

/// Whatever it lists, a range is located only in a region that holds the byte that was asked for.
fn use_descriptor(metadata: SegmentMetadata) {
    let found = found(metadata);
    let devices = found.metadata.devices.iter().map(|device| Some(device.name.as_str()));
    for map in devices.take(4).chain([None]).map(|device| RemoteMap::new(&found, device)) {
        for &Buffer { addr, length, .. } in found.metadata.buffers.iter().filter(|buffer| buffer.length > 0) {
            if let Some(region) = map.locate(addr, length, length - 1) {
                assert!(region.overlaps(addr + (length - 1), 1));
            }
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (matrix, gid) = (r#"{"cpu:0": [["n0"], [],], /* one */}"#, encode_gid(&[7; 16]));
    let buffer = |addr| Buffer { addr, length: 4096, rkey: vec![1], lkey: vec![1], ..Buffer::default() };
    let metadata = SegmentMetadata {
        protocol: "rdma".into(),
        buffers: vec![buffer(4096), Buffer { weir_generation: Some(2), weir_staged: true, ..buffer(8192) }],
        devices: vec![Device { name: "n0".into(), lid: 1, gid: gid.clone() }],
        priority_matrix: Topology::parse(matrix).unwrap(),
        weir: Some(metadata::Extension { identity: Identity(1), host: Some("h".into()) }),
        ..SegmentMetadata::default()
    };
    let handshake = Handshake {
        local_nic_path: "h:1@n0".into(),
        local_gid: gid,
        qp_num: vec![1],
        ..Handshake::default()
    };
    let refusal = Refusal { reason: "no".into(), passing: true };
    let seeds: [(u8, Vec<u8>); 12] = [
        (0, rpc::encode(Kind::Metadata, &metadata)),
        (0, rpc::encode(Kind::Handshake, &handshake)),
        (0, rpc::encode(Kind::Notify, &Notify { name: "a".into(), notify_msg: "b".into() })),
        (1, encode_json(&hello())),
        (
            2,
            br#"{"answer":"welcome","version":1,"identity":"1","epoch":1,"epoch_age_us":5,"horizon":2}"#
                .into(),
        ),
        (3, encode_json(&refusal)),
        (4, br#"{"ip_or_host_name":"h","rpc_port":1,"weir":{"identity":"1","tcp_data_port":2}}"#.into()),
        (5, rpc::encode_refusal(Kind::Probe, &refusal)[LENGTH_BYTES + 1..].into()),
        (6, matrix.into()),
        (7, b"$5\r\nvalue\r\n".into()),
        (7, b"-ERR no\r\n".into()),
        (8, b"[fe80::1%lo]:15000".into()),
    ];
    seeds.into_iter().map(|(choice, bytes)| [vec![choice], bytes].concat()).collect()
}
