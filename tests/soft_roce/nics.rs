//! Engines with two NICs each: spreading, failover, the way over TCP, and pins in parts.

#[path = "returns.rs"]
mod returns;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::ftruncate;
use weir::internal::base::error::ErrorKind;
use weir::internal::engine::Span;
use weir::internal::link::rdma::discover::Discovered;
use weir::internal::link::rdma::nic::Nic;
use weir::internal::link::rdma::verbs;
use weir::internal::memory::{DmaBuf, RegionSpec};
use weir::internal::wire::Op;
use weir::internal::wire::topology::Topology;

use super::accelerator::{Accelerator, DEVICE_START};
use super::node::{Node, eventually, pattern};
use super::{Fault, FaultyNic, IS_HOLDING, SMALL_PIN_BYTES, apart, exchange};
use crate::rig::{OPTIONS, has_passed_with_memlock, in_guest, open};

const BYTES: usize = 1 << 20;
/// Pieces of 64 KiB.
const SMALL_SLICES: (&str, &str) = ("MC_SLICE_SIZE", "16384");
const BOTH: &str = r#"{"cpu:0": [["rxe0", "rxe1"], []]}"#;

fn node_with(faults: [Fault; 2], matrix: &str, variables: &[(&str, &str)], memory: Vec<u8>) -> Node {
    let (node, topology) = (Node::new(variables, memory), Topology::parse(matrix).unwrap());
    let nic = |name: &str| {
        Arc::new(FaultyNic(open(name, &OPTIONS), faults[usize::from(name == "rxe1")])) as Arc<dyn Nic>
    };
    let nics = topology.devices().into_iter().map(nic).collect();
    node.engine.transports.install_nics(Discovered { nics, topology }).unwrap();
    node
}

/// Writes new bytes as blocks, and reads them back as one descriptor.
fn round_trip(near: &mut Node, far: &mut Node, seed: u8) {
    let (name, bytes) = (far.engine.name().to_owned(), pattern(seed, near.memory().len()));
    near.memory().copy_from_slice(&bytes);
    assert_eq!(near.transfer(&name, Op::Write, &near.blocks(far, 8192)), Ok(()));
    assert!(far.memory() == bytes, "wrong bytes were written");
    near.memory().fill(0);
    assert_eq!(near.transfer(&name, Op::Read, &near.blocks(far, bytes.len())), Ok(()));
    assert!(near.memory() == bytes, "wrong bytes were read");
}

fn over_tcp(node: &Node) -> u64 {
    node.counter("tcp.write_bytes") + node.counter("tcp.read_bytes")
}

/// Two cables, `a` and `b`, each from a NIC of the near engine to one of the far engine's.
struct Cables(&'static str);

impl Cables {
    fn string(name: &'static str, subnet: u8) -> Self {
        in_guest(&format!(
            "at={subnet}
             for cable in {name}a {name}b; do
               echo \"link add ${{cable}}0 mtu 9000 up type veth peer name ${{cable}}1 mtu 9000
                     link set ${{cable}}1 up
                     addr add 198.51.100.$((at + 1))/30 dev ${{cable}}0
                     addr add 198.51.100.$((at + 2))/30 dev ${{cable}}1\" | ip -batch -
               for end in ${{cable}}0 ${{cable}}1; do
                 echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
                 rdma link add $end type rxe netdev $end
               done
               at=$((at + 4))
             done"
        ));
        let nics = ["a0", "a1", "b0", "b1"].map(|end| format!("{name}{end}"));
        let has_address =
            |nic: &String| verbs::open(nic, &OPTIONS).is_ok_and(|nic| nic.info().gid[..10] == [0; 10]);
        eventually("the ports", || nics.iter().all(has_address));
        Self(name)
    }

    fn lay(name: &'static str, subnet: u8) -> (Self, Node, Node) {
        let cables = Self::string(name, subnet);
        let node = |end| {
            let (node, nics) = (
                Node::new(&[SMALL_SLICES], vec![0; BYTES]),
                ["a", "b"].map(|cable| format!("{name}{cable}{end}")),
            );
            node.engine
                .transports
                .install_rdma(Topology::parse(&format!(r#"{{"cpu:0": [{nics:?}, []]}}"#)).unwrap())
                .unwrap();
            node
        };
        (cables, node(0), node(1))
    }

    /// What the kernel has seen the near end send.
    fn sent(&self, cable: char) -> u64 {
        let text = std::fs::read_to_string(format!("/sys/class/net/{}{cable}0/statistics/tx_bytes", self.0));
        text.unwrap().trim().parse().unwrap()
    }

    /// Both ports notice.
    fn set(&self, cable: char, state: &str) {
        in_guest(&format!("ip link set {}{cable}0 {state}", self.0));
    }

    /// As a switch that drops everything: neither port notices.
    fn set_silent(&self, cable: char, is_silent: bool) {
        for end in 0..2 {
            let path = format!("/proc/sys/net/ipv4/conf/{}{cable}{end}/accept_local", self.0);
            std::fs::write(path, if is_silent { "0" } else { "1" }).unwrap();
        }
    }
}

/// Keeps round trips going while `fault` runs, and then until `is_over`.
fn under_load(near: &mut Node, far: &mut Node, fault: impl FnOnce() + Send, is_over: impl Fn(&Node) -> bool) {
    std::thread::scope(|scope| {
        let (fault, mut seed) = (scope.spawn(fault), 0u8);
        eventually("the effect", || {
            let has_struck = fault.is_finished();
            seed = seed.wrapping_add(1);
            round_trip(near, far, seed);
            has_struck && is_over(near)
        });
    });
}

fn check_comes_back(
    cables: &Cables,
    cable: char,
    near: &mut Node,
    far: &mut Node,
    mend: impl FnOnce() + Send,
) {
    let before = cables.sent(cable);
    under_load(near, far, mend, |near| {
        near.counter("rdma.peers_on_tcp") == 0 && cables.sent(cable) > before + BYTES as u64 / 4
    });
    let before = over_tcp(near);
    round_trip(near, far, 0xff);
    assert_eq!(over_tcp(near), before);
}

#[test]
fn links_go_down_and_come_back_under_load() {
    let (cables, mut near, mut far) = Cables::lay("loud", 0);
    let (near, far) = (&mut near, &mut far);
    under_load(near, far, || (), |_| cables.sent('a').min(cables.sent('b')) > BYTES as u64 / 4);
    under_load(near, far, || cables.set('a', "down"), |near| near.counter("rdma.paths_down") > 0);
    check_comes_back(&cables, 'a', near, far, || cables.set('a', "up"));
    assert_eq!((over_tcp(near), near.counter("rdma.tcp_fallbacks")), (0, 0));

    let device = Arc::new(Accelerator::holding(vec![0; BYTES]));
    device.register_with(far);
    let write_staged = |near: &mut Node, far: &Node, seed| {
        near.memory().copy_from_slice(&pattern(seed, BYTES));
        let before = over_tcp(near);
        assert_eq!(exchange(far, DEVICE_START, near, BYTES as u64, true, false), Ok(()));
        assert!(*device.memory.lock().unwrap() == pattern(seed, BYTES));
        over_tcp(near) - before
    };
    assert_eq!(write_staged(near, far, 1), 0);

    let cut_both = || ['a', 'b'].into_iter().for_each(|cable| cables.set(cable, "down"));
    under_load(near, far, cut_both, |near| over_tcp(near) > 2 * BYTES as u64);
    assert_eq!((near.counter("rdma.peers_on_tcp"), near.counter("rdma.tcp_fallbacks")), (1, 1));
    assert!(near.engine.metrics().to_json().contains("no RDMA path works"));
    assert_eq!(write_staged(near, far, 2), BYTES as u64);
    check_comes_back(&cables, 'b', near, far, || cables.set('b', "up"));
    eventually("the ring", || write_staged(near, far, 3) == 0);
}

#[test]
fn links_that_fall_silent_under_load_are_left_and_taken_back() {
    let (cables, mut near, mut far) = Cables::lay("mute", 8);
    let (near, far) = (&mut near, &mut far);
    round_trip(near, far, 1);
    under_load(near, far, || cables.set_silent('a', true), |near| near.counter("rdma.paths_down") > 0);
    assert_eq!(over_tcp(near), 0);
    under_load(near, far, || cables.set_silent('b', true), |near| over_tcp(near) > 0);
    assert!(near.counter("slices.replayed") > 0);

    // Nothing is submitted meanwhile, so only the backlog on TCP has the path probed.
    let backlog = near.start(far.engine.name(), Op::Read, &near.blocks(far, BYTES).repeat(100_000));
    cables.set_silent('a', false);
    eventually("the return", || near.counter("rdma.peers_on_tcp") == 0);
    assert_eq!(near.counter("descriptors.failed"), 0);
    near.engine.batches.cancel(backlog).unwrap();
    check_comes_back(&cables, 'a', near, far, || ());
}

/// The bytes of this transfer that the target's CPU has served, over a ring.
fn packed_of(near: &Node, far: &Node, op: Op, spans: &[Span]) -> u64 {
    let before = far.counter("rdma.served_bytes");
    assert_eq!(near.transfer(far.engine.name(), op, spans), Ok(()));
    far.counter("rdma.served_bytes") - before
}

#[test]
fn many_tiny_pieces_of_host_memory_are_packed_and_nothing_else_is() {
    const BYTES: usize = 1024 * 288;
    const ONE: &str = r#"{"cpu:0": [["rxe0"], []]}"#;
    let mut near = node_with([Fault::None; 2], ONE, &[], vec![0; BYTES]);
    let mut far = node_with([Fault::None; 2], ONE, &[], pattern(1, BYTES));
    let (tiny, small) = (apart(&near, &far, 32), apart(&near, &far, 288));
    let (few, enough) = (&tiny[..1023], &tiny[..1024]);
    eventually("the ring", || packed_of(&near, &far, Op::Read, enough) > 0);
    assert_eq!(packed_of(&near, &far, Op::Read, &small), BYTES as u64);
    assert!(near.memory() == pattern(1, BYTES));
    near.memory().copy_from_slice(&pattern(2, BYTES));
    assert_eq!(packed_of(&near, &far, Op::Write, &tiny), BYTES as u64);
    assert!(far.memory() == pattern(2, BYTES));

    assert_eq!(packed_of(&near, &far, Op::Read, few), 0);
    assert_eq!(packed_of(&near, &far, Op::Write, &small), 0);
    assert_eq!(packed_of(&near, &far, Op::Read, &near.blocks(&far, 32)[..1024]), 0, "they are adjacent");
    Arc::new(Accelerator::holding(vec![0; BYTES])).register_with(&near);
    let on_device = |span: &Span| Span { local: span.local - near.address + DEVICE_START, ..*span };
    assert_eq!(packed_of(&near, &far, Op::Read, &Vec::from_iter(enough.iter().map(on_device))), 0);

    let (mut with_bad, before) = (enough.to_vec(), far.counter("rdma.served_bytes"));
    with_bad[0].length += 1;
    with_bad[0].local -= 1;
    let why = near.transfer(far.engine.name(), Op::Write, &with_bad).unwrap_err();
    assert!(why.message().contains("1 of 1024"), "{why}");
    assert_eq!((far.counter("rdma.served_bytes") - before, over_tcp(&near)), (1023 * 32, 0));

    far.engine.registrar.unregister(&[far.address]).unwrap();
    let as_gpu = RegionSpec::host(far.address, BYTES as u64, "cuda:0", true);
    // SAFETY: the node destroys its engine before its memory goes.
    unsafe { far.engine.registrar.register(vec![as_gpu]) }.unwrap();
    near.engine.peers.open_segment(far.engine.name()).unwrap();
    near.engine.peers.sync_segments().unwrap();
    assert_eq!(packed_of(&near, &far, Op::Read, enough), 0, "the target's end is on a device");
}

#[test]
fn tiny_pieces_are_packed_only_between_gpus_that_both_have_the_kernel() {
    const BYTES: usize = 1024 * 32;
    const ONE: &str = r#"{"cuda:0": [["rxe0"], []]}"#;
    // Its NIC reaches other pages than its copies do, so the bytes show which way they took.
    let with_gpu = |has_kernel, bytes| {
        let node = node_with([Fault::TakesDmaBufs; 2], ONE, &[], vec![0]);
        let fd = memfd_create(c"pages", MFdFlags::MFD_CLOEXEC).unwrap();
        ftruncate(&fd, BYTES as i64).unwrap();
        let pages = Some(DmaBuf { fd, offset: 0 });
        let gpu = Arc::new(Accelerator { has_kernel, pages, ..Accelerator::holding(bytes) });
        let spec = RegionSpec::host(DEVICE_START, BYTES as u64, "cuda:0", true);
        // SAFETY: the range is reached only through the device and the NIC.
        unsafe { node.engine.registrar.register(vec![RegionSpec { device: Some(gpu.clone()), ..spec }]) }
            .unwrap();
        (node, gpu)
    };
    let places = (0..BYTES as u64).step_by(32).map(|offset| DEVICE_START + offset);
    let mut spans = Vec::from_iter(places.map(|at| Span { local: at, remote: at, length: 32 }));
    spans.reverse();
    let ((near, near_gpu), (far, _)) = (with_gpu(true, vec![0; BYTES]), with_gpu(true, pattern(1, BYTES)));
    eventually("the ring", || packed_of(&near, &far, Op::Read, &spans) > 0);
    assert!(*near_gpu.memory.lock().unwrap() == pattern(1, BYTES));
    assert_eq!(packed_of(&near, &far, Op::Read, &spans[..1023]), 0, "the NICs reach both");

    let (plain, plain_gpu) = with_gpu(false, vec![0; BYTES]);
    for _ in 0..3 {
        assert_eq!(
            [packed_of(&near, &plain, Op::Read, &spans), packed_of(&plain, &far, Op::Read, &spans)],
            [0; 2]
        );
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_eq!(plain_gpu.calls.load(SeqCst), 0);
}

#[test]
fn tiny_pieces_stay_one_sided_if_the_target_gives_no_ring() {
    let near = node_with([Fault::None; 2], BOTH, &[], vec![0; 8192]);
    let far = node_with([Fault::None; 2], BOTH, &[("WEIR_PACK_BYTES", "0")], vec![0; 8192]);
    for _ in 0..3 {
        assert_eq!((packed_of(&near, &far, Op::Read, &apart(&near, &far, 8)), over_tcp(&near)), (0, 0));
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}

#[test]
fn packed_work_outlives_its_cable_and_is_then_packed_on_the_other() {
    let (cables, mut near, mut far) = Cables::lay("pack", 16);
    let spans = apart(&near, &far, 64)[..2048].to_vec();
    eventually("the ring", || packed_of(&near, &far, Op::Write, &spans) > 0);
    let nics = far.engine.metrics().nics;
    let cable = if nics.get("packa1").is_some_and(|nic| nic.figures.served_bytes > 0) { 'a' } else { 'b' };
    cables.set_silent(cable, true);
    near.memory().copy_from_slice(&pattern(1, BYTES));
    assert_eq!(near.transfer(far.engine.name(), Op::Write, &spans), Ok(()));
    assert!(far.memory()[BYTES - 2048 * 64..] == pattern(1, BYTES)[BYTES - 2048 * 64..]);
    eventually("the next ring", || {
        // A lane pauses before it is dialled again.
        std::thread::sleep(std::time::Duration::from_secs(1));
        packed_of(&near, &far, Op::Write, &spans) > 0
    });
    assert_eq!(near.counter("descriptors.failed"), 0);
}

#[test]
fn a_nic_that_does_not_drain_loses_its_share_to_the_other() {
    let variables = [SMALL_SLICES, ("WEIR_CQ_DEPTH", "8"), ("MC_TRANSFER_TIMEOUT", "1000")];
    let near = node_with([Fault::HoldsCompletions, Fault::None], BOTH, &variables, pattern(1, 2 * BYTES));
    let mut far = node_with([Fault::None; 2], BOTH, &[], vec![0; 2 * BYTES]);
    let batch = near.start(far.engine.name(), Op::Write, &near.blocks(&far, 2 * BYTES));
    eventually("three quarters", || near.counter("rdma.write_bytes") >= 3 * BYTES as u64 / 2);
    assert_eq!(near.counter("descriptors.completed"), 0);
    IS_HOLDING.store(false, SeqCst);
    assert_eq!(near.finish(batch), Ok(()));
    assert!(far.memory() == pattern(1, 2 * BYTES));
    let figures = &near.engine.metrics().links["rdma"];
    assert_eq!((figures.descriptors, figures.latency.count()), (1, 1), "its pieces count as one");
    assert_eq!((near.counter("rdma.path_failures"), near.counter("slices.replayed")), (0, 0));
}

#[test]
fn the_work_of_a_device_that_fails_goes_to_the_other_until_it_has_been_opened_again() {
    let mut near = node_with([Fault::Dies, Fault::None], BOTH, &[SMALL_SLICES], vec![0; BYTES]);
    let mut far = node_with([Fault::None; 2], BOTH, &[], vec![0; BYTES]);
    under_load(&mut near, &mut far, || (), |near| near.counter("rdma.path_failures") > 0);
    under_load(
        &mut near,
        &mut far,
        || (),
        |near| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            near.engine.metrics().nics["rxe0"].figures.write_bytes > 0
        },
    );
    assert!(near.counter("slices.replayed") > 0 && over_tcp(&near) == 0);
}

#[test]
fn each_side_is_reached_through_the_nics_that_its_matrix_prefers() {
    const PREFERS_0: &str = r#"{"cpu:0": [["rxe0"], ["rxe1"]], "cpu:1": [["rxe1"], ["rxe0"]]}"#;
    const PREFERS_1: &str = r#"{"cpu:0": [["rxe1"], ["rxe0"]], "cpu:1": [["rxe0"], ["rxe1"]]}"#;
    for is_local in [true, false] {
        // Only the NIC for cpu:0 works, so any use of the other shows.
        let mut near =
            node_with([Fault::None, Fault::Unroutable], PREFERS_0, &[SMALL_SLICES], vec![0; BYTES / 4]);
        let mut far = node_with([Fault::Unroutable, Fault::None], PREFERS_1, &[], vec![0; BYTES / 4]);
        round_trip(&mut near, &mut far, 1);
        assert_eq!((near.counter("rdma.path_failures"), near.counter("rdma.endpoints")), (0, 1));

        let moved = if is_local { &near } else { &far };
        moved.engine.registrar.unregister(&[moved.address]).unwrap();
        // SAFETY: the node destroys its engine before its memory goes.
        unsafe {
            moved.engine.registrar.register(vec![RegionSpec::host(
                moved.address,
                BYTES as u64 / 4,
                "cpu:1",
                true,
            )])
        }
        .unwrap();
        under_load(&mut near, &mut far, || (), |near| near.counter("rdma.path_failures") > 0);
    }
}

#[test]
fn a_region_above_the_limit_of_a_nic_is_pinned_in_parts() {
    let bytes = 16 * SMALL_PIN_BYTES as usize;
    let mut near = node_with([Fault::None, Fault::SmallPins], BOTH, &[], vec![0; bytes]);
    let mut far = node_with([Fault::None; 2], BOTH, &[("MC_MAX_MR_SIZE", "50000")], vec![0; bytes]);
    round_trip(&mut near, &mut far, 1);
    round_trip(&mut far, &mut near, 2);
    assert_eq!((near.counter("rdma.queue_pair_errors"), over_tcp(&near), over_tcp(&far)), (0, 0, 0));
    far.engine.registrar.unregister(&[far.address]).unwrap();
    let last = Span { local: near.address, remote: far.address + bytes as u64 - 1, length: 1 };
    assert_eq!(near.transfer(far.engine.name(), Op::Write, &[last]).unwrap_err().kind(), ErrorKind::Refused);
}

#[test]
fn a_locked_memory_limit_that_only_one_nic_fits_in_leaves_the_region_to_that_nic() {
    if has_passed_with_memlock("a_locked_memory_limit_that_only_one_nic_fits_in", 1572864) {
        return;
    }
    let mut memory = pattern(3, 2 * BYTES);
    let [mut near, mut far] =
        [(); 2].map(|()| node_with([Fault::None; 2], BOTH, &[SMALL_SLICES], vec![0; 16384]));
    let [first, second] = [0, BYTES].map(|offset| memory[offset..].as_mut_ptr() as u64);
    // SAFETY: the memory outlives the engine.
    let register = |start| unsafe {
        near.engine.registrar.register(vec![RegionSpec::host(start, BYTES as u64, "cpu:0", true)])
    };
    register(first).unwrap();
    let why = register(second).unwrap_err();
    for part in ["rxe0 cannot pin 1048576 bytes", "(RLIMIT_MEMLOCK) is 1572864 bytes", "ulimit -l"] {
        assert!(why.message().contains(part), "{why}");
    }
    // Enough to be spread over both NICs, if both could take it.
    let reads = [Span { local: far.address, remote: first, length: 16384 }; 32];
    assert_eq!(far.transfer(near.engine.name(), Op::Read, &reads), Ok(()));
    assert!(far.memory() == pattern(3, 16384));
    assert_eq!((far.counter("rdma.queue_pair_errors"), over_tcp(&far), near.counter("regions")), (0, 0, 2));
    round_trip(&mut near, &mut far, 1);
}
