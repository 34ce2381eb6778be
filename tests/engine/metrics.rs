//! The figures of real transfers, what a timeout says, and the metrics port.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use weir::internal::base::error::ErrorKind;
use weir::internal::base::metrics::{Figures, LinkKind, PEERS_MAX};
use weir::internal::engine::Span;
use weir::internal::wire::Op;

use super::accelerator::{Accelerator, DEVICE_START};
use super::node::{Node, TIMEOUT, eventually};
use super::{shm, tcp};

/// Below the ports that the kernel hands out, and away from those of engines.
const PORTS: (&str, &str) = ("WEIR_METRICS_PORT", "26000-26999");

fn of_peer(node: &Node, peer: &Node, link: &str) -> Figures {
    node.engine.metrics().peers[peer.engine.name()].links[link].clone()
}

fn port_of(node: &Node) -> u16 {
    node.engine.metrics().metrics_port.unwrap()
}

/// Empty if the engine hung up.
fn ask(host: &str, port: u16, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect((host, port)).unwrap(), String::new());
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let _ = socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_string(&mut answer));
    answer
}

fn scrape(node: &Node) -> String {
    let answer = ask("127.0.0.1", port_of(node), "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n");
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(
        head.starts_with("HTTP/1.1 200") && head.contains(&format!("Length: {}\r", body.len())),
        "{head}"
    );
    body.into()
}

#[test]
fn each_link_and_peer_is_charged_with_its_own_transfers() {
    let (node, near, far) = (shm(vec![0; 1 << 16]), shm(vec![1; 1 << 16]), tcp(vec![2; 1 << 16]));
    for (peer, link, op) in [(&near, "shm", Op::Read), (&far, "tcp", Op::Write), (&node, "local", Op::Read)] {
        (0..3).for_each(|_| node.transfer(peer.engine.name(), op, &node.blocks(peer, 4096)).unwrap());
        let figures = of_peer(&node, peer, link);
        let moved = if op == Op::Read { (3 << 16, 0) } else { (0, 3 << 16) };
        assert_eq!((figures.read_bytes, figures.write_bytes), moved, "{link}");
        assert_eq!((figures.descriptors, figures.latency.count(), figures.credits_in_use), (48, 3, 0));
        assert!((1..=16).contains(&figures.credits_high_water) && figures.latency.sum_seconds > 0.0);
        assert_eq!(node.engine.metrics().links[link], figures);
    }
    assert_eq!(of_peer(&far, &node, "tcp").served_bytes, 3 << 16);
    let why = node.engine.metrics().peers[far.engine.name()].chosen.clone().unwrap().why;
    assert!(why.contains("its WEIR_SAME_HOST"), "{why}");

    let outside = Span { local: node.address, remote: 4096, length: 1 };
    node.transfer(far.engine.name(), Op::Read, &[outside; 2]).unwrap_err();
    assert_eq!(of_peer(&node, &far, "tcp").failures, [("refused".into(), 2)].into());
    node.transfer("127.0.0.1:1", Op::Read, &[outside]).unwrap_err();
    assert_eq!(node.engine.metrics().links["none"].failures, [("unreachable".into(), 1)].into());
    let failed: u64 = node.engine.metrics().links.values().map(Figures::failed).sum();
    assert_eq!(failed, node.counter("descriptors.failed"));
}

#[test]
fn peers_that_never_answered_make_room_for_one_that_does() {
    let (node, peer) = (tcp(vec![0; 4096]), tcp(vec![1; 4096]));
    for host in 0..PEERS_MAX + 8 {
        let absent = format!("127.0.{}.{}:1", host / 200, 1 + host % 200);
        node.transfer(&absent, Op::Read, &node.blocks(&peer, 4096)).unwrap_err();
    }
    node.transfer(peer.engine.name(), Op::Read, &node.blocks(&peer, 4096)).unwrap();
    assert_eq!(of_peer(&node, &peer, "tcp").read_bytes, 4096);
}

fn timeout_of(node: &Node, peer: &str, spans: &[Span]) -> String {
    // SAFETY: the local memory is registered.
    let result = unsafe {
        node.engine.batches.transfer_sync(peer, Op::Read, spans.iter().copied(), Duration::from_millis(100))
    };
    let why = result.unwrap_err();
    assert!(why.kind() == ErrorKind::Timeout && why.message().contains(peer), "{why}");
    why.to_string()
}

#[test]
fn a_timeout_says_which_peer_which_link_how_far_and_what_for() {
    let (reader, target) = (tcp(vec![0; 4096]), tcp(vec![0; 4096]));
    let (name, device) = (target.engine.name(), Arc::new(Accelerator::holding(vec![0])));
    device.register_with(&target);
    let stuck = Span { local: reader.address, remote: DEVICE_START, length: 1 };
    reader.transfer(name, Op::Read, &[stuck]).unwrap();
    let held = device.memory.lock().unwrap();
    let why = timeout_of(&reader, name, &[stuck; 3]);
    assert!(
        why.ends_with("moved 0 of 3 bytes over tcp, and was waiting for answers to 3 slices in flight"),
        "{why}"
    );

    // More than a peer has credits for.
    let hog = reader.start(name, Op::Read, &vec![stuck; 100_000]);
    eventually("a wait for credit", || of_peer(&reader, &target, "tcp").credit_wait_seconds > 0.05);
    let why = timeout_of(&reader, name, &[stuck]);
    assert!(why.ends_with("waiting for credit, which earlier work holds"), "{why}");
    assert_eq!(of_peer(&reader, &target, "tcp").failures, [("timeout".into(), 4)].into());
    let waiting = || reader.engine.metrics().peers[name].waiting_descriptors;
    assert_eq!(waiting(), 100_000);
    reader.engine.batches.cancel(hog).unwrap();
    assert_eq!(waiting(), 0);
    drop(held);
    eventually("the credits", || of_peer(&reader, &target, "tcp").credits_in_use == 0);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let why = timeout_of(&reader, &silent.local_addr().unwrap().to_string(), &[stuck]);
    assert!(why.ends_with("had no link yet, and was waiting for a connection to the peer"), "{why}");
}

#[test]
fn promtool_takes_the_text_whatever_a_peer_calls_itself() {
    let (node, peer) = (Node::new(&[PORTS], vec![0; 4096]), tcp(vec![1; 4096]));
    node.transfer(peer.engine.name(), Op::Read, &node.blocks(&peer, 1024)).unwrap();
    node.transfer("127.0.0.1:1", Op::Read, &node.blocks(&peer, 1024)).unwrap_err();
    let (metrics, odd) = (node.engine.counters().metrics(), "a\"} 1\nweir_forged{b=\"\\ 鍵\0");
    metrics.peer(odd).on(Some(LinkKind::Tcp)).count_served(7);
    metrics.link_metrics(Some(LinkKind::Rdma), Some(odd)).meter.set_bytes_per_second(9);

    let text = scrape(&node);
    let labels = format!("peer=\"{}\",link=\"tcp\"", peer.engine.name());
    for line in [
        &format!("weir_peer_bytes_total{{{labels},op=\"read\"}} 4096"),
        &format!("weir_peer_transfer_duration_seconds_bucket{{{labels},le=\"+Inf\"}} 1"),
        r#"weir_peer_bytes_total{peer="a\"} 1\\nweir_forged{b=\"\\ 鍵\\u{0}",link="tcp",op="served"} 7"#,
        r#"weir_link_descriptor_failures_total{link="none",cause="unreachable"} 4"#,
        r#"weir_link_descriptor_failures_total{link="tcp",cause="timeout"} 0"#,
        "# TYPE weir_regions gauge",
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in\n{text}");
    }
    assert!(!text.contains("\nweir_forged"));
    let mut promtool = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/promtool"));
    let mut promtool =
        promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _ = promtool.stdin.take().unwrap().write_all(text.as_bytes());
    let verdict = promtool.wait_with_output().unwrap();
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&verdict.stderr));
}

#[test]
fn the_metrics_port_refuses_what_it_does_not_serve() {
    let node = Node::new(&[PORTS], vec![0]);
    let long = format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(9000));
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
        ("GET\n\n", "400"),
        (&long, "431"),
    ] {
        let answer = ask("127.0.0.1", port_of(&node), request);
        assert_eq!(answer.split(' ').nth(1), Some(status), "{answer}");
    }
    assert!(
        ask("127.0.0.1", port_of(&node), "HEAD /metrics?a=b HTTP/1.1\r\n\r\n").ends_with("close\r\n\r\n")
    );
}

#[test]
fn clients_that_linger_make_way_for_a_scraper() {
    let node = Node::new(&[PORTS], vec![0]);
    // An answer larger than a connection's buffers.
    for peer in 0..600 {
        node.engine.counters().metrics().peer(&format!("{peer:250}")).on(Some(LinkKind::Tcp));
    }
    let (mut slow, mut answer) = (TcpStream::connect(("127.0.0.1", port_of(&node))).unwrap(), String::new());
    slow.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    slow.read_exact(&mut [0]).unwrap();
    let idle = Vec::from_iter((0..40).map(|_| TcpStream::connect(("127.0.0.1", port_of(&node))).unwrap()));
    assert!(ask("127.0.0.1", port_of(&node), "GET / HTTP/1.0\r\n\r\n").contains("404"));
    slow.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.contains(&format!("Length: {}\r", body.len())), "the answer was cut short");
    let is_open = |mut socket: &TcpStream| {
        socket.set_nonblocking(true).unwrap();
        socket.read(&mut [0]).is_err()
    };
    assert!(idle.iter().filter(|socket| is_open(socket)).count() <= 16);
}

#[test]
fn the_metrics_port_is_opt_in_and_keeps_to_weir_bind() {
    const REQUEST: &str = "GET /metrics.json HTTP/1.0\r\n\r\n";
    assert_eq!(shm(vec![0]).engine.metrics().metrics_port, None);
    let ports = ("WEIR_METRICS_PORT", "27000-27999");
    let bound = Node::new(&[ports, ("WEIR_BIND", "127.0.0.3")], vec![0]);
    let port = port_of(&bound);
    assert!(ask("127.0.0.3", port, REQUEST).contains(bound.engine.name()));
    assert!(TcpListener::bind(("127.0.0.4", port)).is_ok(), "it listens on one address alone");
    let late = Node::new(&[(ports.0, &port.to_string()), ("WEIR_BIND", "127.0.0.3")], vec![0]);
    assert_eq!(late.engine.metrics().metrics_port, None, "a taken port fails no engine");
    drop(bound);
    assert!(TcpListener::bind(("127.0.0.3", port)).is_ok(), "the port goes with its engine");
}
