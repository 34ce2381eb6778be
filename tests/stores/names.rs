//! Who holds a name: crashes, rivals and moves.

use std::sync::Barrier;
use std::thread;

use weir::internal::base::error::ErrorKind::Invalid;

use crate::node::{Node, Outsider, Records, json, keys};
use crate::process::{for_each, reserve_port, reserve_ports};
use crate::server::{STORES, Server};
use crate::{assert_fails, eventually};

const NAME: &str = Outsider::NAME;

#[test]
fn a_restart_after_a_crash_keeps_the_name_and_the_ports() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let (peer, crashing) = (Node::start(&server, "peer", 1), Outsider::start(&server));
        let (segment, ports) = (peer.engine.peers.open_segment(NAME).unwrap(), crashing.records.ports());
        assert_eq!(peer.read(NAME, crashing.records.address()), Ok(Outsider::SEED));
        drop(crashing);
        assert_eq!(Records::of(&*server.client(), NAME).unwrap().ports(), ports);

        let restarted = Node::start(&server, NAME, 2);
        assert_eq!(Records::of(&*server.client(), NAME).unwrap().ports(), ports);
        assert_eq!(peer.engine.peers.reopen_segment(NAME), Ok(segment));
        peer.exchange(&restarted, 3);
    });
}

#[test]
fn a_live_owner_keeps_its_name_even_when_frozen() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let owner = Outsider::start(&server);
        let assert_refused = || {
            let words = [NAME, "live engine", &format!("127.0.0.1:{}", owner.records.ports()[0])];
            assert_fails(Node::create(&server.connection(), NAME, 1, &[]).map(drop), Invalid, &words);
            assert_eq!(Records::of(&*server.client(), NAME).as_ref(), Some(&owner.records));
        };
        assert_refused();
        // Frozen, it could not hide a deletion by publishing again.
        owner.process.freeze();
        assert_refused();
        owner.process.thaw();
        assert_eq!(Node::start(&server, "peer", 1).read(NAME, owner.records.address()), Ok(Outsider::SEED));
    });
}

#[test]
fn of_engines_that_start_together_one_gets_the_name() {
    for_each(STORES, |kind| {
        let (server, ports) = (Server::start(kind), reserve_ports());
        let [lowest, highest] = [ports.start, ports.end - 1].map(|port| port.to_string());
        let variables = [("MC_MIN_RPC_PORT", &*lowest), ("MC_MAX_RPC_PORT", &*highest)];
        let (client, together, [key, _]) = (server.client(), Barrier::new(3), keys(NAME));
        let crashed = format!(r#"{{"ip_or_host_name":"127.0.0.9","rpc_port":{}}}"#, reserve_port());
        for left in [None, Some(&crashed)].repeat(4) {
            left.inspect(|record| client.put(&key, record.as_bytes()).unwrap());
            let start = || {
                together.wait();
                Node::create(&server.connection(), NAME, 1, &variables)
            };
            let results =
                thread::scope(|scope| [(); 3].map(|()| scope.spawn(start)).map(|one| one.join().unwrap()));
            let (started, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
            assert_eq!(started.len(), 1, "after {left:?}");
            refused.into_iter().for_each(|result| assert_fails(result.map(drop), Invalid, &["live engine"]));
            let port = &json(&*client, &key).unwrap()["rpc_port"];
            assert_eq!(started[0].as_ref().unwrap().engine.address(), format!("127.0.0.1:{port}"));
            drop(started);
            assert_eq!(keys(NAME).map(|key| client.get(&key)), [Ok(None), Ok(None)]);
        }
    });
}

#[test]
fn an_old_owner_leaves_the_new_owners_keys_alone() {
    for_each(STORES, |kind| {
        let mut server = Server::start(kind);
        let old = Outsider::start(&server);
        old.process.freeze();
        server.restart();
        let new = Outsider::start(&server);
        // Or it would repair any damage before the test could see it.
        new.process.freeze();
        old.process.thaw();
        // Long enough to look at the store, wait for the frozen owner, and give way.
        std::thread::sleep(std::time::Duration::from_secs(4));
        old.exit_cleanly();
        assert_eq!(Records::of(&*server.client(), NAME).as_ref(), Some(&new.records));
    });
}

#[test]
fn a_peer_that_moved_is_noticed() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let (peer, crashing) = (Node::start(&server, "peer", 1), Outsider::start(&server));
        assert_eq!(peer.read(NAME, crashing.records.address()), Ok(Outsider::SEED));
        let [rpc_port, _] = crashing.records.ports();
        drop(crashing);

        // Another engine takes its port, and must not be taken for it.
        let squatter = Node::start(&server, &format!("127.0.0.1:{rpc_port}"), 2);
        assert_eq!(squatter.engine.address(), squatter.engine.name());
        assert!(peer.read(NAME, squatter.address).is_err());

        let moved = Node::start(&server, NAME, 3);
        assert_ne!(moved.engine.address(), squatter.engine.address());
        assert_eq!(peer.read(NAME, moved.address), Ok(3));

        // Work that is bound to the old engine may fail, but the peer needs no telling.
        drop(moved);
        let moved_again = Node::start(&server, NAME, 4);
        eventually("the move to be noticed", || peer.read(NAME, moved_again.address) == Ok(4));
        peer.exchange(&moved_again, 5);
    });
}
