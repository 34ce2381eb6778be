//! Every codec gives back what it was given, and every decoder survives a damaged message.

use std::fmt::Debug;

use proptest::collection::{btree_map, vec};
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestCaseResult};
use serde::de::DeserializeOwned;

use super::handshake::{Handshake, nic_path, split_nic_path};
use super::metadata::{Buffer, Device, SegmentMetadata, decode_gid, encode_gid};
use super::record::{Keys, RpcMeta};
use super::refusal::Refusal;
use super::stream::{Answer, Entry, Header, Hello, Marks, RingOffer, Verdict};
use super::topology::{Choice, Topology};
use super::*;

/// Bytes to overwrite, and where to cut the message off.
type Damage = (Vec<(Index, u8)>, Option<Index>);

fn damage() -> impl Strategy<Value = Damage> {
    (vec(any::<(Index, u8)>(), 0..4), maybe(any::<Index>()))
}

fn damaged(bytes: &[u8], (changes, cut): &Damage) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
    bytes
}

/// Rich in what JSON, its comments, NIC paths and keys give a meaning to.
fn text() -> BoxedStrategy<String> {
    let letter = prop_oneof![any::<char>(), select(&['"', '\\', '/', '*', ',', ']', '}', '@', '\0', '\n'])];
    vec(letter, 0..6).prop_map(String::from_iter).boxed()
}

fn number() -> BoxedStrategy<u64> {
    prop_oneof![any::<u64>(), 0..3u64, u64::MAX - 2..].boxed()
}

fn identity() -> impl Strategy<Value = Identity> {
    (any::<u128>(), 0..128).prop_map(|(bits, shift)| Identity(bits >> shift))
}

fn topology() -> BoxedStrategy<Topology> {
    let names = || vec(text().prop_map(|name| format!("<{name}>")), 0..3);
    let choice = (names(), names()).prop_map(|(preferred, others)| Choice(preferred, others));
    btree_map(text(), choice, 0..3).prop_map(Topology).boxed()
}

prop_compose! {
    fn buffer()(name in text(), addr in number(), length in number(), keys in vec(any::<u32>(), 0..3),
                weir_generation in maybe(number()), weir_staged: bool, weir_packs: bool,
                weir_refusers in maybe(number())) -> Buffer {
        Buffer { name, addr, length, lkey: keys.iter().map(|key| !key).collect(), rkey: keys, weir_generation, weir_staged, weir_packs, weir_refusers }
    }
}

prop_compose! {
    fn ring()(nic in text(), far_nic in text(), gid in text(), lid: u16, mtu: u32, pair: u32,
              psn: u32, address in number(), key: u32) -> RingOffer {
        RingOffer { nic, far_nic, gid, lid, mtu, pair, psn, address, key }
    }
}

prop_compose! {
    fn entry()(address in number(), offset in number(), bytes in 1..=4096u32, rest in number()) -> Entry {
        let offset = offset.min(u64::MAX - u64::from(bytes));
        Entry { address, length: (offset + u64::from(bytes)).saturating_add(rest), offset, bytes }
    }
}

/// If damage leaves a message readable, what is read is a message like any other.
fn check_json<T>(json: &[u8], message: &T, damage: &Damage) -> TestCaseResult
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    prop_assert_eq!(&rpc::decode_json::<T>(json).unwrap(), message);
    if let Ok(other) = rpc::decode_json::<T>(&damaged(json, damage)) {
        prop_assert_eq!(rpc::decode_json(&encode_json(&other)), Ok(other));
    }
    Ok(())
}

/// The JSON of an RPC frame.
fn body_of(frame: &[u8], kind: rpc::Kind) -> &[u8] {
    let (prefix, rest) = frame.split_at(rpc::LENGTH_BYTES);
    assert_eq!(rpc::decode_length(prefix, rest.len()), Ok(rest.len()));
    assert!(rpc::decode_length(prefix, rest.len() - 1).is_err());
    let (found, json) = rpc::decode_kind(rest).unwrap();
    assert_eq!(found, kind);
    json
}

/// The JSON of a greeting, which the RPC port must never take for an RPC.
fn greeting_in(frame: &[u8], magic: [u8; 8]) -> &[u8] {
    assert!(rpc::decode_length(&frame[..8], u32::MAX as usize).is_err());
    assert_eq!(frame[..12], [&magic[..], &(frame.len() as u32 - 12).to_le_bytes()].concat());
    &frame[12..]
}

/// The body of a stream frame.
fn frame_body(frame: &[u8], kind: stream::Kind, horizon: u64, time_us: u64) -> &[u8] {
    let (header, body) = frame.split_first_chunk().unwrap();
    assert_eq!(
        Header::decode(header),
        Ok(Header { kind, body_bytes: body.len(), job_age: 0, slot: None, horizon, time_us })
    );
    body
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn segment_metadata(
        (name, protocol, tcp_data_host, rdma_server_name) in (text(), text(), text(), text()),
        (tcp_data_port, tcp_proto_version) in any::<(u16, u32)>(),
        buffers in vec(buffer(), 0..3),
        devices in vec((text(), any::<u32>(), text()), 0..3),
        priority_matrix in topology(),
        weir in maybe((identity(), maybe(text()))),
        damage in damage(),
    ) {
        let message = SegmentMetadata {
            name, protocol, buffers, tcp_data_port, tcp_data_host, tcp_proto_version, priority_matrix, rdma_server_name,
            devices: devices.into_iter().map(|(name, lid, gid)| Device { name, lid, gid }).collect(),
            weir_version: weir.as_ref().map(|_| stream::VERSION),
            weir_verify: tcp_data_port % 2 == 0,
            weir_key_epoch: weir.as_ref().map(|_| tcp_data_port.into()),
            weir_network: weir.as_ref().and_then(|(_, host)| host.clone()),
            weir_v1: None,
            weir: weir.map(|(identity, host)| metadata::Extension { identity, host }),
        };
        let frame = rpc::encode(rpc::Kind::Metadata, &message);
        let json = body_of(&frame, rpc::Kind::Metadata);
        prop_assert_eq!(rpc::decode_refusal(json), None);
        check_json(json, &message, &damage)?;
    }

    #[test]
    fn handshakes(
        (local_nic_path, peer_nic_path, local_gid, reply_msg) in (text(), text(), text(), text()),
        qp_num in vec(any::<u32>(), 0..4),
        (local_lid, ready_ack) in any::<(u32, Option<bool>)>(),
        weir in maybe((identity(), number(), any::<u32>(), number())),
        damage in damage(),
    ) {
        let weir = weir.map(|(identity, attempt, mtu, epoch)| handshake::Extension { identity, attempt, mtu, epoch, key_epoch: epoch / 2, psn: mtu, closes: u64::is_multiple_of(attempt, 2) });
        let message = Handshake { local_nic_path, peer_nic_path, qp_num, local_gid, local_lid, ready_ack, reply_msg, weir };
        check_json(body_of(&rpc::encode(rpc::Kind::Handshake, &message), rpc::Kind::Handshake), &message, &damage)?;
    }

    #[test]
    fn notifies(name in text(), notify_msg in text()) {
        let frame = rpc::encode(rpc::Kind::Notify, &rpc::Notify { name: name.clone(), notify_msg: notify_msg.clone() });
        let found: rpc::Notify = rpc::decode_json(body_of(&frame, rpc::Kind::Notify)).unwrap();
        prop_assert_eq!((found.name, found.notify_msg), (name, notify_msg));
    }

    #[test]
    fn a_refusal_reads_as_a_failure_in_every_kind_of_reply(reason in text(), passing: bool, damage in damage()) {
        let refusal = Refusal { reason: format!("no: {reason}"), passing };
        let frame = rpc::encode_refusal(rpc::Kind::Probe, &refusal);
        let json = body_of(&frame, rpc::Kind::Probe);
        prop_assert_eq!(&rpc::decode_json::<Handshake>(json).unwrap().reply_msg, &refusal.reason);
        prop_assert_eq!(&rpc::decode_json::<SegmentMetadata>(json).unwrap().protocol, &refusal.reason);
        prop_assert_eq!(rpc::decode_json::<rpc::Notify>(json).unwrap().notify_msg, "");
        prop_assert_eq!(rpc::decode_refusal(json), Some(refusal));
        rpc::decode_refusal(&damaged(json, &damage));
    }

    #[test]
    fn records(ip_or_host_name in text(), rpc_port: u16, weir in maybe((identity(), any::<u16>())), damage in damage()) {
        let weir = weir.map(|(identity, tcp_data_port)| record::Extension { identity, tcp_data_port });
        let message = RpcMeta { ip_or_host_name, rpc_port, weir };
        check_json(&encode_json(&message), &message, &damage)?;
    }

    #[test]
    fn two_names_share_no_key(cluster in maybe(text()), one in text(), other in text()) {
        let keys = Keys::new(cluster.as_deref());
        prop_assert_eq!(keys.metadata(&one) == keys.metadata(&other), one == other);
        prop_assert_eq!(keys.rpc_meta(&one) == keys.rpc_meta(&other), one == other);
        prop_assert_ne!(keys.rpc_meta(&one), keys.metadata(&other));
    }

    #[test]
    fn gids_and_nic_paths(gid: [u8; 16], engine in text(), device in text(), damage in damage()) {
        let (text, device) = (encode_gid(&gid), device.replace('@', ""));
        prop_assert_eq!(decode_gid(&text), Some(gid));
        let text = String::from_utf8_lossy(&damaged(text.as_bytes(), &damage)).into_owned();
        prop_assert!(decode_gid(&text).is_none() || text.split(':').count() == 16);
        let path = nic_path(&engine, &device);
        prop_assert_eq!(split_nic_path(&path), Some((&*engine, &*device)));
    }

    #[test]
    fn topologies(topology in topology(), comment in text(), damage in damage()) {
        // The pretty form has a line break wherever JSON allows a comment, and none inside a string.
        let pretty = serde_json::to_string_pretty(&topology).unwrap();
        let mut lines: Vec<String> = pretty.lines().map(String::from).collect();
        let last = lines.len() - 1;
        lines[..last].iter_mut().filter(|line| line.ends_with(['"', ']'])).for_each(|line| line.push(','));
        let lenient = lines.join(&format!(" /*{}*/ //{}\n", comment.replace('*', ""), comment.replace('\n', "")));
        let wide: Vec<u8> = format!("\u{feff}{lenient}").encode_utf16().flat_map(u16::to_be_bytes).collect();
        for file in [pretty.as_bytes(), lenient.as_bytes(), &wide] {
            prop_assert_eq!(&Topology::parse_file(file).unwrap(), &topology);
            if let Err(why) = Topology::parse_file(&damaged(file, &damage)) {
                prop_assert!(why.message().contains("write it like"));
            }
        }
    }

    #[test]
    fn refusals(reason in text(), passing: bool, damage in damage()) {
        let refusal = Refusal { reason, passing };
        check_json(greeting_in(&refusal.encode(), refusal::MAGIC), &refusal, &damage)?;
    }

    #[test]
    fn greetings(
        versions in vec(any::<u32>(), 0..3),
        (name, identity, ring) in (text(), identity(), maybe(ring())),
        (version, channel, attempt, epoch_age_us) in (any::<u32>(), number(), number(), maybe(number())),
        damage in damage(),
    ) {
        let welcome = Answer::Welcome { version, identity, epoch: channel, epoch_age_us, horizon: attempt, defers: true, ring: ring.clone() };
        for answer in [welcome, Answer::Refusal { reason: name.clone() }] {
            check_json(greeting_in(&stream::encode_greeting(&answer), stream::MAGIC), &answer, &damage)?;
        }
        let hello = Hello { versions, name, identity, channel, attempt, extra: attempt % 2 == 0, ring };
        check_json(greeting_in(&stream::encode_greeting(&hello), stream::MAGIC), &hello, &damage)?;
    }

    #[test]
    fn stream_requests(
        kind in select(&[stream::Kind::Read, stream::Kind::Write, stream::Kind::Check]),
        horizon in number(),
        time_us in number(),
        entries in vec(entry(), 1..8),
        bytes_max in select(&[stream::PAYLOAD_MAX_BYTES, gpu_ring::SLOT_MAX_BYTES]),
        changes in vec(any::<(Index, u8)>(), 0..8),
    ) {
        let mut frame = Vec::new();
        stream::encode_request(&mut frame, kind, horizon, time_us, entries.iter().copied());
        let body = frame_body(&frame, kind, horizon, time_us);
        prop_assert_eq!(stream::decode_entries(body, stream::PAYLOAD_MAX_BYTES), Ok(entries));
        let taken = stream::decode_entries(&damaged(body, &(changes, None)), bytes_max).unwrap_or_default();
        for Entry { length, offset, bytes, .. } in &taken {
            prop_assert!(*bytes > 0 && u128::from(*offset) + u128::from(*bytes) <= u128::from(*length));
        }
        prop_assert!(taken.iter().map(|entry| u64::from(entry.bytes)).sum::<u64>() <= bytes_max);
    }

    #[test]
    fn stream_headers(kind in 0..12u32, bits in any::<u32>(), shift in 0..32u32, rest: [u8; 16]) {
        let bytes = [&kind.to_le_bytes()[..], &(bits >> shift).to_le_bytes(), &rest].concat();
        let limit = [0, 32_768, 32_768, (1 << 20) + 4, 1024, 0, 32_768, 9216, 8, 8, 8, 0][kind as usize];
        let header = Header::decode(bytes.first_chunk().unwrap());
        prop_assert_eq!(header.is_ok(), (1..=limit).contains(&(bits >> shift)));
        if let Ok(header) = header {
            let mut again = Vec::new();
            header.encode(&mut again);
            prop_assert_eq!(again, bytes);
        }
    }

    #[test]
    fn stream_slots(kind in 0..11u8, code in prop_oneof![1..7u8, 1..=u8::MAX], rest: [u8; 16]) {
        let bytes = [&[kind, code, 0, 0, 8, 0, 0, 0][..], &rest].concat();
        let header = Header::decode(bytes.first_chunk().unwrap());
        prop_assert_eq!(header.is_ok(), (1..=2).contains(&kind) && code <= 4);
        if let Ok(header) = header {
            prop_assert_eq!((header.slot, header.payload_max_bytes()), (Some(code - 1), 8 << 20));
            let (mut again, mut set) = (Vec::new(), Vec::new());
            header.encode(&mut again);
            Header { slot: None, ..header }.encode(&mut set);
            stream::set_slot(&mut set, code - 1);
            prop_assert_eq!([again, set], [bytes.clone(), bytes]);
        }
    }

    #[test]
    fn gpu_ring_messages(address in number(), mib in 0..70usize, extra in select(&[0, 0, 1]), reason in text(), damage in damage()) {
        use gpu_ring::Message;
        let (bytes, times) = ((mib << 20) + extra, Message::Times { ring_ns: address, staging_ns: !address });
        let refusal = Message::Refusal { reason, passing: extra == 0 };
        for message in [Message::Ask { address }, Message::Ring { bytes }, Message::Trial, Message::Ready, times, refusal] {
            let is_valid = !matches!(message, Message::Ring { .. }) || extra == 0 && [4, 8, 16, 32].contains(&mib);
            let _ = Message::decode(&damaged(&message.encode(), &damage));
            prop_assert_eq!(Message::decode(&message.encode()).ok(), is_valid.then_some(message));
        }
    }

    #[test]
    fn stream_replies(horizon in number(), time_us in number(), codes in vec(prop_oneof![0..11u8, any::<u8>()], 1..=stream::ENTRIES_MAX)) {
        let (mut frame, verdicts) = (Vec::new(), codes.iter().copied().map(Verdict::decode).collect::<Vec<_>>());
        stream::encode_reply(&mut frame, horizon, time_us, &verdicts);
        let known: Vec<u8> = codes.iter().map(|&code| if code > Verdict::OutOfReach as u8 { Verdict::Failed as u8 } else { code }).collect();
        prop_assert_eq!(frame_body(&frame, stream::Kind::Reply, horizon, time_us), known);
    }

    #[test]
    fn stream_hashes(horizon in number(), time_us in number(), entries in vec((0..8u8, number()), 1..=stream::ENTRIES_MAX), damage in damage()) {
        let results: Vec<_> = entries.iter().map(|&(code, hash)| if code == 0 { Ok(hash) } else { Err(Verdict::decode(code)) }).collect();
        let (mut frame, verdicts) = (Vec::new(), Vec::from_iter(entries.iter().map(|entry| Verdict::decode(entry.0))));
        stream::encode_hashes(&mut frame, horizon, time_us, &verdicts, &Vec::from_iter(results.iter().flatten().copied()));
        let body = frame_body(&frame, stream::Kind::Hashes, horizon, time_us);
        prop_assert_eq!(stream::decode_hashes(body), Ok(results));
        let body = damaged(body, &damage);
        prop_assert_eq!(stream::decode_hashes(&body).ok().map(|taken| 9 * taken.len()), Some(body.len()).filter(|bytes| bytes % 9 == 0));
    }

    #[test]
    fn stream_notices(name in vec(any::<u8>(), 0..8), text in vec(any::<u8>(), 0..8), damage in damage()) {
        let (mut frame, notice) = (Vec::new(), Notice { name, text });
        stream::encode_notice(&mut frame, &notice);
        let body = frame_body(&frame, stream::Kind::Notice, 0, 0);
        prop_assert_eq!(stream::decode_notice(body), Ok(notice));
        let body = damaged(body, &damage);
        if let Ok(Notice { name, text }) = stream::decode_notice(&body) {
            prop_assert_eq!([&(name.len() as u32).to_le_bytes()[..], &name, &text].concat(), body);
        }
    }

    #[test]
    fn stream_marks(sent in number(), received in number(), inline: u32) {
        let (mut bytes, marks) = (Vec::new(), Marks { sent, received, inline });
        marks.encode(&mut bytes);
        prop_assert_eq!(Marks::decode(&bytes.try_into().unwrap()), marks);
    }

    #[test]
    fn mooncake_tcp_requests(
        (length, address, op, with_status) in (number(), number(), select(&[Op::Read, Op::Write]), any::<bool>()),
        damage in damage(),
    ) {
        let request = mooncake_tcp::Request { length, address, op, with_status };
        prop_assert_eq!(mooncake_tcp::Request::decode(&request.encode()), Some(request));
        let bytes = damaged(&request.encode(), &damage);
        match mooncake_tcp::Request::decode(&bytes) {
            Some(request) => prop_assert_eq!(&request.encode()[..17], &bytes[..17]),
            None => prop_assert!(bytes.get(16).is_none_or(|opcode| opcode & 0x7f > 1)),
        }
    }
}
