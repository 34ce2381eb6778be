//! Each way into an engine that has a key or a peer at its limit, tried byte by byte.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use serde_json::{Value, json};
use weir::internal::base::error::ErrorKind;
use weir::internal::wire::{Notice, Op};

use super::node::{Node, TIMEOUT, eventually, key_file, pattern};
use super::port::{connect, frame, greet, rest, rpc};
use super::tcp;

fn keyed(memory: Vec<u8>) -> Node {
    Node::new(&[("WEIR_KEY_FILE", key_file())], memory)
}

fn send(socket: &mut impl Write, magic: &[u8; 8], message: &Value) {
    let json = message.to_string();
    socket.write_all(&[magic, &(json.len() as u32).to_le_bytes()[..], json.as_bytes()].concat()).unwrap();
}

fn receive(socket: &mut impl Read) -> Value {
    let mut prefix = [0; 12];
    socket.read_exact(&mut prefix).unwrap();
    let mut json = vec![0; u32::from_le_bytes(prefix[8..].try_into().unwrap()) as usize];
    socket.read_exact(&mut json).unwrap();
    serde_json::from_slice(&json).unwrap()
}

fn hello(identity: u32, channel: u32) -> Value {
    json!({"versions": [2], "name": "test", "identity": identity.to_string(), "channel": channel, "attempt": 1})
}

fn same_host_socket(node: &Node) -> std::io::Result<UnixStream> {
    let identity = node.engine.peers.describe_segment(0, false).unwrap().metadata.identity().unwrap();
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(format!("weir-{identity}"))?)
}

pub fn data_port(node: &Node) -> u16 {
    node.engine.peers.describe_segment(0, false).unwrap().metadata.tcp_data_port
}

fn assert_every_port_refuses(node: &mut Node, words: &str) {
    let mut probe = connect(node);
    probe.write_all(&frame(3, "{}")).unwrap();
    assert_eq!(rest(probe), b"");
    for kind in 0..3 {
        let reply = rpc(node, kind, r#"{"name":"a","notify_msg":"b","qp_num":[1]}"#);
        assert!(reply["reply_msg"].as_str().unwrap().contains(words), "{reply}");
        assert!(
            ["buffers", "weir_v2", "status", "notify_msg"].iter().all(|key| reply[key].is_null()),
            "{reply}"
        );
    }
    assert!(greet(node, &[1], 1).1["reason"].as_str().unwrap().contains(words));
    for opcode in [0, 1] {
        let mut socket = TcpStream::connect(("127.0.0.1", data_port(node))).unwrap();
        let _ = socket.write_all(&[8, node.address, opcode, 0].map(u64::to_le_bytes).concat());
        let _ = socket.shutdown(Shutdown::Write);
        assert_eq!(rest(socket), b"");
    }
    assert_eq!((node.engine.take_notices(), node.counter("access.refusals")), (vec![], 7));
    assert_eq!(node.memory(), [7; 8]);
}

#[test]
fn without_the_key_every_way_in_is_shut() {
    let mut node = keyed(vec![7; 8]);
    assert_every_port_refuses(&mut node, "WEIR_KEY_FILE");
    let mut socket = same_host_socket(&node).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    send(&mut socket, b"WEIRSTRM", &hello(1, 1));
    socket.write_all(&[0]).unwrap();
    assert!(receive(&mut socket)["reason"].as_str().unwrap().contains("WEIR_KEY_FILE"));
}

#[test]
fn a_peer_with_all_its_streams_leaves_room_for_its_neighbours() {
    let (mut node, neighbour) = (tcp(vec![0; 4096]), tcp(pattern(1, 4096)));
    let open = |channel| {
        let mut socket = connect(&node);
        send(&mut socket, b"WEIRSTRM", &hello(1, channel));
        (receive(&mut socket), socket)
    };
    let mut streams: Vec<_> = (0..64).map(open).collect();
    assert!(streams.iter().all(|(answer, _)| answer["answer"] == "welcome"));
    assert!(open(64).0["reason"].as_str().unwrap().contains("one peer 64 streams"));
    assert_eq!(neighbour.transfer(node.engine.name(), Op::Write, &neighbour.blocks(&node, 4096)), Ok(()));
    streams.pop();
    eventually("room for a stream", || open(65).0["answer"] == "welcome");
    assert!(node.memory() == pattern(1, 4096));
}

#[test]
fn a_peer_with_a_full_inbox_leaves_room_for_its_neighbours() {
    let (node, hog, neighbour) = (tcp(vec![0]), tcp(vec![0]), tcp(vec![0]));
    let notify = |from: &Node| {
        from.engine.peers.notify_by_name(node.engine.name(), Notice { name: vec![], text: vec![0; 1 << 20] })
    };
    (0..64).for_each(|_| notify(&hog).unwrap());
    assert_eq!(notify(&hog).unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(notify(&neighbour), Ok(()));
    assert_eq!(node.engine.take_notices().len(), 65);
    assert_eq!(notify(&hog), Ok(()));
}

#[test]
fn an_address_with_large_unfinished_requests_leaves_room_for_others() {
    let node = Node::new(&[("WEIR_BIND", "::"), ("MC_HANDSHAKE_MAX_LENGTH", "134217728")], vec![0]);
    let begin = |_| {
        let mut socket = connect(&node);
        socket.write_all(&(128u64 << 20).to_le_bytes()).unwrap();
        socket
    };
    let unfinished: Vec<_> = (0..3).map(begin).collect();
    eventually("the third to be refused", || node.counter("access.refusals") == 1);
    let other = tcp(vec![0]);
    assert_eq!(other.engine.peers.probe(&node.engine.name().replace("127.0.0.1", "[::1]")), Ok(()));
    drop(unfinished);
    eventually("room for a request", || other.engine.peers.probe(node.engine.name()).is_ok());
}
