//! Each peer's state, what a lost caller leaves behind, and for how long.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use weir::internal::base::metrics::{GONE_PEERS_STAY, LinkKind, Tie};
use weir::internal::wire::mooncake_tcp::Request;
use weir::internal::wire::stream::{self, Entry, Hello, Kind, NO_HORIZON};
use weir::internal::wire::{Identity, Op};

use super::access::data_port;
use super::node::{Node, eventually};
use super::{shm, tcp};

fn comes_to(node: &Node, peer: &str, state: &str) {
    eventually(state, || node.engine.metrics().peers.get(peer).is_some_and(|peer| peer.state == state));
}

/// A stream from "caller", once it has been welcomed.
fn call(target: &Node, channel: u64) -> TcpStream {
    let hello = serde_json::json!({
        "versions": [2], "name": "caller", "identity": Identity(7), "channel": channel, "attempt": 1,
    });
    let hello: Hello = serde_json::from_value(hello).unwrap();
    let (mut socket, mut head) = (TcpStream::connect(target.engine.name()).unwrap(), [0; 12]);
    socket.write_all(&stream::encode_greeting(&hello)).and_then(|()| socket.read_exact(&mut head)).unwrap();
    socket.read_exact(&mut vec![0; u32::from_le_bytes(head[8..].try_into().unwrap()) as usize]).unwrap();
    socket
}

#[test]
fn a_caller_that_says_goodbye_is_not_lost_and_its_row_goes_while_the_totals_stay() {
    for (start, link) in [(tcp as fn(_) -> Node, "tcp"), (shm, "shm")] {
        let (target, stays, goes) = (start(vec![0; 4096]), start(vec![1; 4096]), start(vec![2; 4096]));
        let name = goes.engine.name().to_owned();
        for caller in [&stays, &goes] {
            caller.transfer(target.engine.name(), Op::Write, &caller.blocks(&target, 4096)).unwrap();
            comes_to(caller, target.engine.name(), "connected");
        }
        comes_to(&target, &name, "connected");
        drop(goes);
        comes_to(&target, &name, "closed");
        assert_eq!(target.counter("callers.lost"), 0);

        target.engine.counters().metrics().peers(Instant::now() + GONE_PEERS_STAY);
        let report = target.engine.metrics();
        assert_eq!(Vec::from_iter(report.peers.keys()), [stays.engine.name()]);
        assert_eq!(report.links[link].served_bytes, 2 * 4096);
    }
}

#[test]
fn a_caller_that_is_destroyed_in_mid_transfer_is_not_lost() {
    let target = tcp(vec![0; 1 << 20]);
    for op in [Op::Read, Op::Write].repeat(10) {
        let caller = tcp(vec![1; 1 << 20]);
        caller.start(target.engine.name(), op, &caller.blocks(&target, 1 << 16).repeat(1000));
        eventually("the first bytes", || caller.counter("descriptors.completed") > 0);
        drop(caller);
        eventually("its end", || target.counter("stream.connections") == 0);
    }
    assert_eq!(target.counter("callers.lost"), 0);
}

#[test]
fn a_caller_is_lost_once_whatever_its_lanes_and_again_after_it_came_back() {
    let target = tcp(vec![0; 4096]);
    for lost in [1, 2] {
        let lanes = [0, 1, 2].map(|channel| call(&target, channel));
        comes_to(&target, "caller", "connected");
        drop(lanes);
        comes_to(&target, "caller", "lost");
        assert_eq!(target.counter("callers.lost"), lost);
    }
    assert!(
        target.engine.metrics().to_prometheus().contains("weir_peer_state{peer=\"caller\",state=\"lost\"} 1")
    );
}

#[test]
fn a_payload_that_breaks_off_on_the_byte_of_a_goodbye_is_a_loss() {
    let target = tcp(vec![0; 4096]);
    let (mut socket, mut frame) = (call(&target, 0), Vec::new());
    let entry = Entry { address: target.address, length: 4096, offset: 0, bytes: 4096 };
    stream::encode_request(&mut frame, Kind::Write, NO_HORIZON, u64::MAX, [entry].into_iter());
    socket.write_all(&[frame, vec![5]].concat()).unwrap();
    comes_to(&target, "caller", "connected");
    drop(socket);
    comes_to(&target, "caller", "lost");
}

#[test]
fn a_stock_caller_is_lost_only_if_it_goes_in_the_middle_of_a_request() {
    let target = tcp(vec![0; 4096]);
    for (sent, state, lost) in [(4096, "closed", 0), (100, "lost", 1)] {
        let mut socket = TcpStream::connect(("127.0.0.1", data_port(&target))).unwrap();
        let request = Request { length: 4096, address: target.address, op: Op::Write, with_status: false };
        socket.write_all(&[&request.encode()[..], &vec![1; sent]].concat()).unwrap();
        comes_to(&target, "127.0.0.1", "connected");
        drop(socket);
        comes_to(&target, "127.0.0.1", state);
        assert_eq!(target.counter("callers.lost"), lost);
    }
}

#[test]
fn a_peer_that_was_called_shows_how_it_went() {
    let (node, peer) = (tcp(vec![0; 4096]), tcp(vec![1; 4096]));
    let (name, spans) = (peer.engine.name().to_owned(), node.blocks(&peer, 4096));
    node.transfer(&name, Op::Read, &spans).unwrap();
    drop(peer);
    comes_to(&node, &name, "closed");
    node.transfer("127.0.0.1:1", Op::Read, &spans).unwrap_err();
    comes_to(&node, "127.0.0.1:1", "unreachable");
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let name = silent.local_addr().unwrap().to_string();
    node.start(&name, Op::Read, &spans);
    comes_to(&node, &name, "connecting");
}

#[test]
fn an_idle_stock_peer_is_left_out_until_it_is_used_again() {
    let node = tcp(vec![0]);
    let (metrics, now) = (node.engine.counters().metrics(), Instant::now());
    let stock = metrics.peer("stock").contact(Tie::Metadata);
    comes_to(&node, "stock", "idle");
    assert!(metrics.peers(now + 2 * GONE_PEERS_STAY).is_empty());
    stock.meters.on(Some(LinkKind::MooncakeTcp)).count_completed(1);
    assert_eq!([2, 3].map(|times| metrics.peers(now + times * GONE_PEERS_STAY).len()), [1, 0]);
}
