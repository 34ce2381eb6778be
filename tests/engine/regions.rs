//! Regions on NICs that refuse them, are slow, hang, leave and come back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use weir::internal::base::error::{ErrorKind, Result};
use weir::internal::engine::Span;
use weir::internal::link::rdma::discover::Discovered;
use weir::internal::memory::{DmaBuf, RegionSpec};
use weir::internal::wire::Op;
use weir::internal::wire::topology::Topology;

use super::accelerator::{Accelerator, DEVICE_START};
use super::instant_nic::InstantNic;
use super::node::{Node, eventually};

/// Its NICs touch no memory, so a region can be any range that the engine takes for the host's.
struct Host {
    node: Node,
    nics: Vec<Arc<InstantNic>>,
}

const FIRST: u64 = 1 << 50;
const SECOND: u64 = 2 << 50;
const BYTES: u64 = 64 << 20;

fn watched_nic(place: usize) -> Arc<InstantNic> {
    let nic = InstantNic::new(&format!("nic{place}"));
    nic.panel.posted_keys.get_or_init(Default::default);
    nic.into()
}

impl Host {
    fn new(count: usize, variables: &[(&str, &str)]) -> Self {
        let node = Node::new(&[variables, &[("WEIR_SAME_HOST", "off")]].concat(), vec![0; 4096]);
        let nics = Vec::from_iter((0..count).map(watched_nic));
        let topology = Topology::default();
        let discovered = Discovered { nics: nics.iter().map(|nic| nic.clone() as _).collect(), topology };
        node.engine.transports.install_nics(discovered).unwrap();
        nics.iter().for_each(|nic| nic.panel.pins.lock().unwrap().clear());
        Self { node, nics }
    }

    fn register_bytes(&self, start: u64, bytes: u64) -> Result<()> {
        // SAFETY: only NICs are given the range, and these touch nothing.
        unsafe { self.node.engine.registrar.register([RegionSpec::host(start, bytes, "cpu:0", true)]) }
    }

    fn register_without(&self, start: u64, refusers: &[usize]) -> Result<()> {
        let refuse =
            |refuses| refusers.iter().for_each(|&nic| self.nics[nic].panel.refuses.store(refuses, SeqCst));
        refuse(true);
        let result = self.register_bytes(start, BYTES);
        refuse(false);
        result
    }

    fn unregister(&self, start: u64) -> std::result::Result<(), ErrorKind> {
        self.node.engine.registrar.unregister(&[start]).map_err(|why| why.kind())
    }

    fn holders(&self, start: u64) -> Vec<bool> {
        self.nics.iter().map(|nic| key(nic, start).is_some()).collect()
    }

    /// What a new peer is told.
    fn published_keys(&self, start: u64) -> Vec<u32> {
        let peer = Self::new(1, &[]);
        let segment = peer.node.engine.peers.open_segment(self.node.engine.name()).unwrap();
        let described = peer.node.engine.peers.describe_segment(segment, true).unwrap();
        described.metadata.buffers.iter().find(|buffer| buffer.addr == start).unwrap().rkey.clone()
    }
}

fn key(nic: &InstantNic, start: u64) -> Option<u32> {
    nic.panel.mrs.lock().unwrap().iter().find(|mr| *mr.1 == start).map(|mr| *mr.0)
}

fn take_posted_keys(nic: &InstantNic) -> BTreeSet<(u32, u32)> {
    std::mem::take(&mut nic.panel.posted_keys.get().unwrap().lock().unwrap())
}

fn pins(nic: &InstantNic) -> Vec<&'static str> {
    nic.panel.pins.lock().unwrap().clone()
}

/// Moves `length` bytes between the same addresses of both, and gives the NICs of each whose own keys were posted.
fn nics_used(near: &Host, far: &Host, op: Op, start: u64, length: u64) -> [Vec<usize>; 2] {
    let span = Span { local: start, remote: start, length };
    assert_eq!(near.node.transfer(far.node.engine.name(), op, &[span]), Ok(()));
    let posted = Vec::from_iter(near.nics.iter().flat_map(|nic| take_posted_keys(nic)));
    [
        (near, Vec::from_iter(posted.iter().map(|keys| keys.0))),
        (far, posted.iter().map(|keys| keys.1).collect()),
    ]
    .map(|(host, keys)| {
        let holder = |key| host.nics.iter().position(|nic| nic.panel.mrs.lock().unwrap().contains_key(key));
        Vec::from_iter(BTreeSet::from_iter(
            keys.iter().map(|key| holder(key).expect("a void key was posted")),
        ))
    })
}

#[test]
fn work_takes_the_nics_that_accept_both_its_ends() {
    let (near, far) = (Host::new(4, &[]), Host::new(4, &[]));
    // The second is registered after the peer's metadata was fetched.
    for (start, near_refusers, far_refusers, used) in [
        (FIRST, &[0, 1][..], &[1, 2][..], [vec![2, 3], vec![0, 3]]),
        (SECOND, &[0, 1, 2], &[0, 1, 3], [vec![3], vec![2]]),
    ] {
        near.register_without(start, near_refusers).unwrap();
        far.register_without(start, far_refusers).unwrap();
        assert_eq!(
            [Op::Write, Op::Read].map(|op| nics_used(&near, &far, op, start, BYTES)),
            [used.clone(), used]
        );
    }
    assert_eq!(near.node.counter("rdma.write_bytes") + near.node.counter("rdma.read_bytes"), 4 * BYTES);
    assert_eq!(near.node.counter("rdma.bounced_bytes"), 0);
}

#[test]
fn a_range_that_no_one_nic_reaches_takes_the_stream() {
    let (near, far, mut memory) = (Host::new(2, &[]), Host::new(2, &[]), vec![7u8; 4096]);
    let start = memory.as_mut_ptr() as u64;
    for half in 0..2 {
        far.nics[half].panel.refuses.store(true, SeqCst);
        far.register_bytes(start + 2048 * half as u64, 2048).unwrap();
        far.nics[half].panel.refuses.store(false, SeqCst);
    }
    let span = Span { local: near.node.address, remote: start, length: 4096 };
    assert_eq!(near.node.transfer(far.node.engine.name(), Op::Write, &[span]), Ok(()));
    drop(far);
    assert!(std::hint::black_box(memory).ends_with(&[0; 2048]));
    assert_eq!(near.node.counter("rdma.write_bytes") + near.node.counter("tcp.write_bytes"), 4096);
}

#[test]
fn a_host_region_fails_only_if_every_nic_refuses_it() {
    let host = Host::new(3, &[]);
    assert_eq!(host.register_without(FIRST, &[0, 2]), Ok(()));
    assert_eq!(host.holders(FIRST), [false, true, false]);
    assert_eq!(host.register_without(SECOND, &[0, 1, 2]).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_nic_that_comes_gets_every_region_and_peers_get_its_keys() {
    let (host, new) = (Host::new(2, &[]), watched_nic(1));
    host.register_without(FIRST, &[]).unwrap();
    let stays = key(&host.nics[0], FIRST).unwrap();
    assert_eq!(host.published_keys(FIRST), [stays, key(&host.nics[1], FIRST).unwrap()]);
    host.node.engine.registrar.set_nic(1, None);
    eventually("the release", || host.nics[1].panel.mrs.lock().unwrap().is_empty());
    assert_eq!(host.published_keys(FIRST), [stays, 0]);
    host.register_without(SECOND, &[]).unwrap();
    host.node.engine.registrar.set_nic(1, Some(new.clone()));
    assert_eq!(host.published_keys(FIRST), [stays, key(&new, FIRST).unwrap()]);
    assert!(key(&new, SECOND).is_some());
    assert_eq!([FIRST, SECOND].map(|start| (host.unregister(start), key(&new, start))), [(Ok(()), None); 2]);
}

#[test]
fn a_nic_that_comes_during_a_registration_gets_the_region_too() {
    let (host, new) = (Host::new(2, &[]), watched_nic(0));
    std::thread::scope(|scope| {
        let _held = host.nics[1].panel.pinning.lock();
        scope.spawn(|| host.register_without(FIRST, &[]).unwrap());
        eventually("the pin", || !pins(&host.nics[1]).is_empty());
        host.node.engine.registrar.set_nic(0, Some(new.clone()));
    });
    assert_eq!(host.published_keys(FIRST)[0], key(&new, FIRST).unwrap());
    assert_eq!(
        (host.unregister(FIRST), host.holders(FIRST), key(&new, FIRST)),
        (Ok(()), vec![false; 2], None)
    );
}

#[test]
fn unregistering_waits_for_a_nic_that_is_taking_the_region_unless_it_hangs() {
    for hangs in [false, true] {
        let (host, new) = (Host::new(2, &[]), watched_nic(0));
        host.register_without(FIRST, &[]).unwrap();
        std::thread::scope(|scope| {
            let mut held = Some(new.panel.pinning.lock());
            scope.spawn(|| host.node.engine.registrar.set_nic(0, Some(new.clone())));
            eventually("the pin", || !pins(&new).is_empty());
            assert_eq!(host.unregister(FIRST), Ok(()), "the NIC has yet to come to this one");
            let unregistering =
                scope.spawn(|| (host.unregister(host.node.address), new.panel.mrs.lock().unwrap().len()));
            std::thread::sleep(Duration::from_millis(20));
            held.take_if(|_| !hangs);
            assert_eq!(
                unregistering.join().unwrap(),
                (if hangs { Err(ErrorKind::Device) } else { Ok(()) }, 0)
            );
        });
        assert_eq!((pins(&new).len(), new.panel.mrs.lock().unwrap().len()), (1, 0));
    }
}

#[test]
fn a_nic_that_hangs_or_fails_at_a_release_holds_up_only_its_own_regions() {
    const THIRD: u64 = 3 << 50;
    let host = Host::new(4, &[]);
    [FIRST, THIRD].into_iter().for_each(|start| host.register_without(start, &[]).unwrap());
    host.register_without(SECOND, &[0, 1, 2]).unwrap();
    host.nics[0].panel.fails_to_release.store(true, SeqCst);
    let held = [1, 2].map(|nic| host.nics[nic].panel.releasing.lock());
    let began = Instant::now();
    assert_eq!(
        (host.unregister(FIRST), host.holders(FIRST)),
        (Err(ErrorKind::Device), vec![false, true, true, false])
    );
    assert_eq!((host.unregister(SECOND), host.holders(SECOND)), (Ok(()), vec![false; 4]));
    // A NIC that has left its place still holds what it has not released.
    [1, 2].into_iter().for_each(|place| host.node.engine.registrar.set_nic(place, None));
    host.nics[0].panel.fails_to_release.store(false, SeqCst);
    assert_eq!(host.unregister(THIRD), Err(ErrorKind::Device));
    assert!(began.elapsed() < Duration::from_secs(1), "they took {:?}", began.elapsed());
    drop(held);
    eventually("the late releases", || [FIRST, THIRD].iter().all(|&start| host.holders(start) == [false; 4]));
}

#[test]
fn large_regions_are_pinned_on_all_nics_at_once() {
    for (setting, bytes, is_at_once) in
        [("", 4 << 30, true), ("", BYTES, false), ("1", 4096, true), ("0", 4 << 30, false)]
    {
        let host = Host::new(3, &[("MC_ENABLE_PARALLEL_REG_MR", setting)]);
        let asked = || host.nics.iter().filter(|nic| !pins(nic).is_empty()).count();
        std::thread::scope(|scope| {
            let _held = Vec::from_iter(host.nics.iter().map(|nic| nic.panel.pinning.lock()));
            scope.spawn(|| host.register_bytes(FIRST, bytes).unwrap());
            eventually("the pins", || asked() >= if is_at_once { 3 } else { 1 });
            std::thread::sleep(Duration::from_millis(10));
            assert_eq!(asked() == 3, is_at_once, "{setting:?} {bytes}");
        });
        let held = Vec::from_iter(host.nics.iter().map(|nic| key(nic, FIRST).unwrap()));
        assert_eq!(host.published_keys(FIRST), held);
    }
}

fn exposed_device() -> Arc<Accelerator> {
    let pages = DmaBuf { fd: std::fs::File::open("/dev/null").unwrap().into(), offset: 0 };
    Arc::new(Accelerator { pages: Some(pages), ..Accelerator::holding(vec![0; 4096]) })
}

#[test]
fn the_peermem_variable_chooses_what_is_tried_first() {
    for (setting, accepted, refused) in [
        ("", &["address"][..], ["address", "dmabuf"]),
        ("True", &["address"], ["address", "dmabuf"]),
        ("0", &["dmabuf", "address"], ["dmabuf", "address"]),
    ] {
        let host = Host::new(2, &[("WITH_NVIDIA_PEERMEM", setting)]);
        host.nics[1].panel.refuses.store(true, SeqCst);
        exposed_device().register_with(&host.node);
        assert_eq!((&pins(&host.nics[0])[..], pins(&host.nics[1])), (accepted, refused.to_vec()));
        assert_eq!(host.holders(DEVICE_START), [true, false]);
    }
}

#[test]
fn a_nic_without_the_local_key_bounces() {
    let (near, far) = (Host::new(1, &[]), Host::new(1, &[]));
    let old = key(&near.nics[0], near.node.address).unwrap();
    let write = || {
        let span = Span { local: near.node.address, remote: far.node.address, length: 4096 };
        assert_eq!(near.node.transfer(far.node.engine.name(), Op::Write, &[span]), Ok(()));
        take_posted_keys(&near.nics[0]).iter().any(|keys| keys.0 == old)
    };
    assert!(write());
    near.node.engine.registrar.set_nic(0, None);
    assert!(!write());
    assert_eq!(near.node.counter("rdma.bounced_bytes"), 4096);
}
