//! Whole engines while the store is dead, silent or answers nonsense, and after it is back.

use std::fs;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::FromRawFd;

use weir::internal::base::error::ErrorKind::{Store, Unreachable};
use weir::internal::memory::RegionSpec;

use crate::node::{Node, Records, keys};
use crate::process::{for_each, reserve_port};
use crate::server::{Kind, STORES, Server};
use crate::stand_in::{NONSENSE, StandIn};
use crate::{assert_fails, eventually};

/// `a` and `b` know each other. Nobody has opened the stranger.
struct Cluster {
    a: Node,
    b: Node,
    stranger: Node,
    b_records: Records,
    server: Server,
}

impl Cluster {
    fn start(kind: Kind) -> Self {
        let server = Server::start(kind);
        let [a, b, stranger] = ["a", "b", "stranger"].map(|name| Node::start(&server, name, 1));
        a.exchange(&b, 2);
        b.exchange(&a, 3);
        Self { a, b, stranger, b_records: Records::of(&*server.client(), "b").unwrap(), server }
    }

    /// Breaks the connections to `b`, as a network would.
    fn cut(&self) {
        let names = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
        let cut = names.filter(|name| {
            // SAFETY: it is never closed, and what is no socket only fails `peer_addr`.
            let socket =
                ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(name.to_str().unwrap().parse().unwrap()) });
            socket.peer_addr().is_ok_and(|peer| peer.port() == self.b_records.ports()[0])
                && socket.shutdown(Shutdown::Both).is_ok()
        });
        assert!(cut.count() > 0);
    }

    fn assert_peers_go_on(&self) {
        self.a.exchange(&self.b, 4);
        self.b.exchange(&self.a, 5);
        self.cut();
        self.a.exchange(&self.b, 6);
        self.a.engine.peers.reopen_segment("b").unwrap();
        self.a.exchange(&self.b, 7);
    }

    fn assert_recovers(&self) {
        let client = self.server.client();
        eventually("b's records", || Records::of(&*client, "b").as_ref() == Some(&self.b_records));
        eventually("the stranger's records", || Records::of(&*client, "stranger").is_some());
        self.a.exchange(&self.stranger, 8);
        Node::start(&self.server, "newcomer", 9).exchange(&self.b, 10);
    }
}

#[test]
fn a_store_that_is_killed_and_comes_back_empty() {
    for_each(STORES, |kind| {
        let mut cluster = Cluster::start(kind);
        cluster.server.kill();
        cluster.assert_peers_go_on();
        let (Cluster { a, stranger, server, .. }, port) = (&cluster, cluster.server.port.to_string());
        let words = ["metadata store", &port, "nothing listens"];
        assert_fails(a.engine.peers.open_segment("stranger"), Store, &words);
        assert_fails(a.read("stranger", stranger.address), Store, &words);
        assert_fails(Node::create(&server.connection(), "late", 1, &[]).map(drop), Store, &words);

        let extra = Vec::leak(vec![0u8; 64]).as_mut_ptr() as u64;
        // SAFETY: the memory is never freed.
        unsafe { a.engine.registrar.register(vec![RegionSpec::host(extra, 64, "cpu:0", true)]) }.unwrap();
        cluster.server.restart();
        cluster.assert_recovers();
        eventually("the region from the outage", || {
            Records::of(&*cluster.server.client(), "a")
                .is_some_and(|a| a.descriptor["buffers"][1]["addr"] == extra)
        });

        // So quickly, on some stores, that no call fails.
        cluster.server.restart();
        eventually("b's records", || Records::of(&*cluster.server.client(), "b").is_some());
    });
}

#[test]
fn a_store_that_is_silent() {
    for_each(STORES, |kind| {
        let cluster = Cluster::start(kind);
        let (leaver, server) = (Node::start(&cluster.server, "leaver", 1), &cluster.server);
        server.process().freeze();
        std::thread::scope(|scope| {
            let words = ["metadata store", "did not answer"];
            scope.spawn(move || drop(leaver));
            scope.spawn(move || {
                assert_fails(Node::create(&server.connection(), "late", 1, &[]).map(drop), Store, &words)
            });
            let a = &cluster.a;
            scope.spawn(move || assert_fails(a.engine.peers.open_segment("stranger"), Store, &words));
            cluster.assert_peers_go_on();
        });
        server.process().thaw();
        eventually("the store", || server.client().get("ready").is_ok());
        cluster.assert_recovers();
    });
}

#[test]
fn a_store_that_answers_nonsense() {
    for_each(STORES, |kind| {
        let mut cluster = Cluster::start(kind);
        cluster.server.kill();
        for reply in NONSENSE {
            let _stand_in = StandIn::answering(cluster.server.port, reply);
            assert_fails(cluster.a.engine.peers.open_segment("stranger"), Store, &["metadata store"]);
            assert_fails(Node::create(&cluster.server.connection(), "late", 1, &[]).map(drop), Store, &[]);
            cluster.a.exchange(&cluster.b, 11);
        }
        let stand_in = StandIn::answering(cluster.server.port, NONSENSE[1]);
        cluster.assert_peers_go_on();
        drop(stand_in);
        cluster.server.restart();
        cluster.assert_recovers();
    });
}

#[test]
fn a_store_that_holds_nonsense() {
    for_each(STORES, |kind| {
        let cluster = Cluster::start(kind);
        let client = cluster.server.client();
        // The owner may put its record back in between, and HTTP servers then refuse ours.
        let replace = |key: &str, value: &[u8]| {
            eventually("the store to take it", || {
                client.delete(key).and_then(|()| client.put(key, value)).is_ok()
            })
        };
        let deep = vec![b'['; 100_000];
        let values: [&[u8]; 8] = [
            b"\xff\0\x1b[2J",
            b"null",
            b"\"hunter2\"",
            b"{\"ip_or_host_name\":",
            br#"{"ip_or_host_name":"127.0.0.1","rpc_port":"hunter2","buffers":7}"#,
            br#"{"ip_or_host_name":"127.0.0.1","rpc_port":65536,"tcp_data_port":-1}"#,
            br#"{"ip_or_host_name":"a b\n","rpc_port":1,"name":[]}"#,
            &deep,
        ];
        let [meta, descriptor] = keys("ghost");
        let stock = format!(r#"{{"ip_or_host_name":"127.0.0.1","rpc_port":{}}}"#, reserve_port());
        for value in values {
            replace(&meta, value);
            assert_fails(cluster.a.engine.peers.open_segment("ghost"), Store, &["metadata store"]);
            replace(&meta, stock.as_bytes());
            replace(&descriptor, value);
            assert_fails(cluster.a.engine.peers.open_segment("ghost"), Store, &[&descriptor]);
        }
        client.delete(&descriptor).unwrap();
        assert_fails(cluster.a.engine.peers.open_segment("ghost"), Unreachable, &[&descriptor]);
        // Nonsense holds no name.
        replace(&meta, values[0]);
        cluster.a.exchange(&Node::start(&cluster.server, "ghost", 1), 12);

        keys("b").iter().rev().for_each(|key| replace(key, values[0]));
        cluster.assert_peers_go_on();
        cluster.assert_recovers();
    });
}

/// Stock peers read the descriptor from the store, so it matters even when the other key is intact.
#[test]
fn a_descriptor_that_is_lost_alone_is_published_again() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let (client, _node) = (server.client(), Node::start(&server, "n", 1));
        let records = Records::of(&*client, "n");
        client.delete(&keys("n")[1]).unwrap();
        eventually("the descriptor", || Records::of(&*client, "n") == records);
    });
}
