//! Whole engines with a healthy store.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use serde_json::json;
use weir::internal::base::error::ErrorKind::{Store, Unreachable};
use weir::internal::memory::RegionSpec;

use crate::node::{BYTES, Node, Records, json, keys};
use crate::process::{for_each, reserve_port};
use crate::server::{Kind, STORES, Server};
use crate::stand_in::{StandIn, forward};
use crate::{PASSWORD, USER, assert_fails, eventually};

#[test]
fn peers_find_each_other_by_any_name() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let (a, b) = (Node::start(&server, "prefill 0 & é?", 1), Node::start(&server, "[decode]:x", 2));
        assert_eq!(b.engine.name(), "[decode]:x");
        a.engine.peers.open_segment("[decode]:x").unwrap();
        assert_eq!(a.read("[decode]:x", b.address), Ok(2));
        a.exchange(&b, 3);
        b.exchange(&a, 4);
        assert_fails(a.engine.peers.open_segment("nobody"), Unreachable, &["mooncake/rpc_meta/nobody"]);
    });
}

#[test]
#[cfg(feature = "cli")]
fn ping_finds_a_peer_in_each_store() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let _peer = Node::start(&server, "prefill-0", 1);
        let mut ping = std::process::Command::new(env!("CARGO_BIN_EXE_weir"));
        ping.args(["ping", "prefill-0", "--host", "127.0.0.1", "--metadata", &server.connection()]);
        let output = ping.env("MC_TE_FILTERS", "none").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && text.contains("3 reads of"), "{text}");
    });
}

/// Stock peers and other releases of Weir read these, so a change here breaks mixed clusters.
#[test]
fn the_records_keep_their_format_and_go_at_a_clean_exit() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let (client, node) = (server.client(), Node::start(&server, "n:1x", 1));
        let records = Records::of(&*client, "n:1x").unwrap();
        let ([rpc_port, data_port], identity) =
            (records.ports(), records.meta["weir"]["identity"].as_str().unwrap());
        assert!(identity.len() == 32 && u128::from_str_radix(identity, 16).is_ok(), "{identity}");
        let meta = json!({
            "ip_or_host_name": "127.0.0.1",
            "rpc_port": rpc_port,
            "weir": { "identity": identity, "tcp_data_port": data_port },
        });
        let descriptor = json!({
            "name": "n:1x",
            "protocol": "tcp",
            "buffers": [{ "name": "cpu:0", "addr": node.address, "length": BYTES }],
            "tcp_data_host": "127.0.0.1",
            "tcp_data_port": data_port,
            "tcp_proto_version": 2,
            "weir_v2": { "identity": identity },
            "weir_version": 2,
        });
        assert_eq!(records, Records { meta, descriptor });
        for port in [rpc_port, data_port] {
            TcpStream::connect(("127.0.0.1", port)).unwrap();
        }
        drop(node);
        assert_eq!(keys("n:1x").map(|key| client.get(&key)), [Ok(None), Ok(None)]);
    });
}

#[test]
fn clusters_share_a_store_under_stocks_keys() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let client = server.client();
        let join = |cluster, name, seed| {
            Node::create(&server.connection(), name, seed, &[("MC_METADATA_CLUSTER_ID", cluster)]).unwrap()
        };
        let (plain, red, slashed) =
            (Node::start(&server, "n", 1), join("red", "n", 2), join("red/", "rack/7", 3));
        for key in ["red/rpc_meta/n", "red/ram/n", "red/rpc_meta/rack/7", "red/rack/7"] {
            eventually(key, || json(&*client, &format!("mooncake/{key}")).is_some());
        }
        assert_eq!(slashed.read("n", red.address), Ok(2));
        assert_eq!(red.read("/rack/7", slashed.address), Ok(3));
        assert_fails(plain.engine.peers.open_segment("rack/7"), Unreachable, &["MC_METADATA_CLUSTER_ID"]);
    });
}

#[test]
fn the_redis_login_may_come_from_variables() {
    for_each(&[Kind::Redis], |kind| {
        let server = Server::start(kind);
        let join = |password| {
            let login =
                [("MC_REDIS_USERNAME", USER), ("MC_REDIS_PASSWORD", password), ("MC_REDIS_DB_INDEX", "3")];
            Node::create(&format!("redis://127.0.0.1:{}", server.port), "a", 1, &login)
        };
        assert_fails(join("hunter2").map(drop), Store, &["WRONGPASS", "MC_REDIS_PASSWORD"]);
        Node::start(&server, "b", 2).exchange(&join(PASSWORD).unwrap(), 3);
    });
}

/// Passes everything on to `server`, and counts the writes.
fn counting_relay(port: u16, server: &Server, writes: Arc<AtomicUsize>) -> StandIn {
    let behind = server.port;
    StandIn::start(port, move |mut near| {
        let mut far = TcpStream::connect(("127.0.0.1", behind))?;
        let (mut from, mut to) = (far.try_clone()?, near.try_clone()?);
        thread::spawn(move || forward(&mut from, &mut to, |_| true));
        // A client waits for each reply, so a request starts a read.
        forward(&mut near, &mut far, |bytes| {
            let starts = ["PUT /", "POST /v3/kv/put ", "*3\r\n$3\r\nSET\r\n"];
            writes.fetch_add(starts.iter().any(|start| bytes.starts_with(start.as_bytes())).into(), SeqCst);
            true
        })
    })
}

#[test]
fn thousands_of_registrations_cost_few_writes() {
    for_each(STORES, |kind| {
        const REGIONS: usize = 5000;
        let (server, port, relayed) = (Server::start(kind), reserve_port(), Arc::<AtomicUsize>::default());
        let _relay = counting_relay(port, &server, relayed.clone());
        let writes = || match kind {
            Kind::Https => server.log().matches("\"PUT /").count(),
            _ => relayed.load(SeqCst),
        };
        let mut memory = vec![0u8; REGIONS * 64];
        let starts: Vec<_> = memory.chunks_mut(64).map(|chunk| chunk.as_mut_ptr() as u64).collect();
        let (client, node) = (server.client(), Node::create(&kind.connection(port), "n", 1, &[]).unwrap());
        let published = || {
            let records = Records::of(&*client, "n")?;
            Some(
                records.descriptor["buffers"]
                    .as_array()?
                    .iter()
                    .flat_map(|buffer| buffer["addr"].as_u64())
                    .collect(),
            )
        };

        let began = Instant::now();
        for &start in &starts {
            // SAFETY: `node` is dropped before `memory`.
            unsafe { node.engine.registrar.register(vec![RegionSpec::host(start, 64, "cpu:0", true)]) }
                .unwrap();
            // As the C faces do for `update_metadata`.
            node.engine.publication.await_publication();
        }
        let all: Vec<_> = [node.address].iter().chain(&starts).copied().collect();
        eventually("the last region", || published().as_ref() == Some(&all));
        // Writes are spaced in time, so a slower machine may make more.
        let (count, allowed) = (writes(), 25 + 25 * began.elapsed().as_millis() as usize / 1000);
        println!("{kind:?}: {count} writes for {REGIONS} regions");
        assert!((2..=allowed.min(REGIONS / 10)).contains(&count), "{count} writes, {allowed} allowed");

        starts.iter().for_each(|&start| node.engine.registrar.unregister(&[start]).unwrap());
        eventually("the regions to go", || published() == Some(vec![node.address]));
    });
}
