//! NICs that come late, come back or get another address, while transfers run.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use weir::internal::memory::RegionSpec;
use weir::internal::wire::metadata::{SegmentMetadata, encode_gid};
use weir::internal::wire::rpc;

use super::*;

/// A piece for each of two NICs.
const BYTES: usize = 32 << 10;
const TINY_SLICES: (&str, &str) = ("MC_SLICE_SIZE", "4096");
const PAUSE: Duration = Duration::from_millis(50);

/// A script that runs `ip` commands, and then tells the ends of a cable of each other. An answer to ARP comes so soon
/// here that the kernel's RDMA code misses it, and waits a second.
fn ip_then_introduce(commands: &str, cable: &str, subnet: u8) -> String {
    let neighbour = |end: u8| {
        let (far, host) = (1 - end, subnet + 2 - end);
        format!(
            "read -r mac </sys/class/net/{cable}{far}/address; echo neigh replace 198.51.100.{host} lladdr $mac dev {cable}{end}"
        )
    };
    format!("{{ echo '{commands}'; {}; {}; }} | ip -batch -", neighbour(0), neighbour(1))
}

fn node_on(nics: &[&str]) -> Node {
    let node = Node::new(&[TINY_SLICES], vec![0; BYTES]);
    node.engine
        .transports
        .install_rdma(Topology::parse(&format!(r#"{{"cpu:0": [{nics:?}, []]}}"#)).unwrap())
        .unwrap();
    node
}

/// What a stock peer is told.
fn metadata_of(node: &Node) -> SegmentMetadata {
    let caller = SegmentMetadata { protocol: "rdma".into(), ..SegmentMetadata::default() };
    let (mut socket, mut reply) = (TcpStream::connect(node.engine.name()).unwrap(), Vec::new());
    socket.write_all(&rpc::encode(rpc::Kind::Metadata, &caller)).unwrap();
    socket.read_to_end(&mut reply).unwrap();
    rpc::decode_json(&reply[9..]).unwrap()
}

/// Runs the script under load, and goes on until `near` has moved bytes through `nic` after that.
fn await_use(near: &mut Node, far: &mut Node, nic: &str, script: &str) {
    let engine = near.engine.clone();
    let bytes =
        || engine.metrics().nics.get(nic).map_or(0, |nic| nic.figures.read_bytes + nic.figures.write_bytes);
    let mend = || {
        in_guest(script);
        let (before, began) = (bytes(), Instant::now());
        while bytes() == before {
            assert!(began.elapsed() < Duration::from_secs(20), "{nic} is not used after `{script}`");
            std::thread::sleep(PAUSE);
        }
        println!("{nic} carried bytes after {:?}", began.elapsed());
    };
    under_light_load(near, far, mend);
    assert_eq!(near.counter("descriptors.failed"), 0);
}

/// Round trips without pause would take the guest long.
fn under_light_load(near: &mut Node, far: &mut Node, change: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let change = scope.spawn(change);
        for seed in (0..=u8::MAX).cycle().take_while(|_| !change.is_finished()) {
            round_trip(near, far, seed);
            std::thread::sleep(PAUSE);
        }
    });
}

#[test]
fn a_device_that_is_removed_comes_back_with_its_regions_and_then_changes_its_address() {
    Cables::string("back", 24);
    in_guest(&[("backa", 24), ("backb", 28)].map(|(cable, at)| ip_then_introduce("", cable, at)).join(";"));
    let (near, far) = (&mut node_on(&["backa0", "backb0"]), &mut node_on(&["backa1", "backb1"]));
    await_use(near, far, "backa0", "");
    let mut others = [vec![0u8; 4096], vec![0u8; 4096]];
    let [goes, comes] = others.each_mut().map(|memory| memory.as_mut_ptr() as u64);
    // SAFETY: both are unregistered before their memory goes.
    let register = |node: &Node, start| unsafe {
        node.engine.registrar.register(vec![RegionSpec::host(start, 4096, "cpu:0", true)])
    };
    register(far, goes).unwrap();

    // Soft-RoCE reports no removal, and finishes it only once the engines have let go.
    let remove =
        "ip link set backa0 down; for end in backa0 backa1; do timeout 20 rdma link delete $end; done";
    under_light_load(near, far, || in_guest(remove));
    assert_eq!((register(far, comes), far.engine.registrar.unregister(&[goes])), (Ok(()), Ok(())));
    let add = "; for end in backa0 backa1; do rdma link add $end type rxe netdev $end; done";
    await_use(near, far, "backa0", &(ip_then_introduce("link set backa0 up", "backa", 24) + add));
    let metadata = metadata_of(far);
    assert!(metadata.buffers.len() == 2 && metadata.buffers.iter().all(|buffer| !buffer.rkey.contains(&0)));
    assert_eq!(near.counter("rdma.tcp_fallbacks"), 0);

    let renumber = "addr del 198.51.100.25/30 dev backa0\naddr del 198.51.100.26/30 dev backa1
        addr add 198.51.100.201/30 dev backa0\naddr add 198.51.100.202/30 dev backa1";
    await_use(near, far, "backa0", &ip_then_introduce(renumber, "backa", 200));
    let gid = Ipv4Addr::new(198, 51, 100, 202).to_ipv6_mapped().octets();
    assert_eq!(metadata_of(far).devices[0].gid, encode_gid(&gid));
    far.engine.registrar.unregister(&[comes]).unwrap();
}

#[test]
#[ignore = "slow: make soak-nics"]
fn a_peer_learns_of_a_nic_that_comes_late() {
    let cables = Cables::string("late", 32);
    in_guest(&(ip_then_introduce("", "latea", 32) + "; rdma link delete latea1"));
    // The far engine's late NIC is the only way to it.
    let (near, far) = (&mut node_on(&["latea0"]), &mut node_on(&["latea1", "lateb1"]));
    cables.set('b', "down");
    under_load(near, far, || (), |near| near.counter("rdma.peers_on_tcp") == 1);
    assert_eq!(metadata_of(far).devices.len(), 1);
    await_use(near, far, "latea0", "rdma link add latea1 type rxe netdev latea1");
    assert_eq!(metadata_of(far).devices[1].name, "latea1");
    await_use(far, near, "latea1", "");
    eventually("the end of the fallback", || near.counter("rdma.peers_on_tcp") == 0);
}

#[test]
#[ignore = "slow: make soak-nics"]
fn ports_that_are_down_at_the_start_come_into_use_one_by_one() {
    let cables = Cables::string("down", 40);
    ['a', 'b'].into_iter().for_each(|cable| cables.set(cable, "down"));
    let node = |end| {
        let node = Node::new(&[TINY_SLICES, ("WEIR_SAME_HOST", "off")], vec![0; BYTES]);
        let nics = ["a", "b"].map(|cable| format!("down{cable}{end}"));
        eventually("the ports", || nics.iter().all(|nic| verbs::open(nic, &OPTIONS).is_err()));
        node.engine.transports.install_best_among(&[&nics[0], &nics[1]]).unwrap();
        node
    };
    let (near, far) = (&mut node(0), &mut node(1));
    round_trip(near, far, 1);
    assert_eq!((over_tcp(near), metadata_of(far).protocol.as_str()), (2 * BYTES as u64, "tcp"));
    await_use(near, far, "downb0", &ip_then_introduce("link set downb0 up", "downb", 44));
    await_use(near, far, "downa0", &ip_then_introduce("link set downa0 up", "downa", 40));
}
