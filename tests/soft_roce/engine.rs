//! The engine on Soft-RoCE, through a NIC that passes everything on but can be told to misbehave.

#[path = "../engine/accelerator.rs"]
mod accelerator;
#[path = "../engine/every_link.rs"]
mod every_link;
#[path = "nics.rs"]
mod nics;
#[path = "../engine/node.rs"]
mod node;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use accelerator::{Accelerator, DEVICE_START};
use node::{Node, pattern};
use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::engine::Span;
use weir::internal::link::rdma::discover::Discovered;
use weir::internal::link::rdma::nic::*;
use weir::internal::memory::{DmaBuf, RegionSpec};
use weir::internal::wire::handshake::Handshake;
use weir::internal::wire::metadata::encode_gid;
use weir::internal::wire::topology::Topology;
use weir::internal::wire::{Op, rpc};

use super::rig::{OPTIONS, Rig, Side, open};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Every twentieth chain is cut short after its first request.
    PartialPosts,
    /// Every request carries a wrong remote key.
    WrongKeys,
    /// Only those of every twentieth chain do.
    StrayRejections,
    /// The first two completion queues are flooded with completions that nobody reaps.
    Overruns,
    /// It reaches device memory as a real NIC does with dmabuf, or with a peer-memory driver.
    TakesDmaBufs,
    TakesPeerMemory,
    /// It shows no completion while `IS_HOLDING`.
    HoldsCompletions,
    /// It shows none at all, and reports a fatal error once something has been posted.
    Dies,
    /// No queue pair can be connected.
    Unroutable,
    /// A pin holds at most `SMALL_PIN_BYTES`.
    SmallPins,
}

static IS_HOLDING: AtomicBool = AtomicBool::new(true);
const SMALL_PIN_BYTES: u64 = 20_480;

struct FaultyNic(Arc<dyn Nic>, Fault);

struct FaultyCompletionQueue {
    real: Box<dyn CompletionQueue>,
    fault: Fault,
    posts: u32,
    rebuilds: u32,
}

/// Signalled requests: more than a completion queue of 16 holds, however that is rounded.
const FLOOD: u32 = 100;

impl FaultyCompletionQueue {
    fn floods(&self) -> bool {
        self.fault == Fault::Overruns && self.rebuilds < 2
    }
}

/// Where device memory that a NIC can reach appears to be. Nothing is mapped there but during a pin.
const WINDOW: u64 = 0x5555_0000_0000 - (1 << 40);
static PEER_MEMORY: OnceLock<DmaBuf> = OnceLock::new();

impl FaultyNic {
    /// Soft-RoCE keeps the pages that it has pinned, so the CPU's view of them can go again at once.
    unsafe fn pin_through(
        &self,
        pages: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn MemoryRegion>> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE);
        // SAFETY: nothing else is mapped there, and the caller's contract.
        unsafe {
            let view =
                libc::mmap(address as _, length as _, access, flags, pages.fd.as_raw_fd(), pages.offset as _);
            assert_eq!(view as u64, address);
            let pin = self.0.pin(address, length, remote);
            libc::munmap(view, length as _);
            pin
        }
    }
}

impl Nic for FaultyNic {
    fn info(&self) -> &NicInfo {
        static SMALL: OnceLock<NicInfo> = OnceLock::new();
        let small = || NicInfo { region_max_bytes: SMALL_PIN_BYTES, ..self.0.info().clone() };
        if self.1 == Fault::SmallPins { SMALL.get_or_init(small) } else { self.0.info() }
    }
    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>> {
        assert!(length <= self.info().region_max_bytes);
        let is_window = self.1 == Fault::TakesPeerMemory && address == WINDOW;
        let pages = PEER_MEMORY.get().filter(|_| is_window);
        // SAFETY: the same contract.
        unsafe {
            match pages {
                Some(pages) => self.pin_through(pages, address, length, remote),
                None => self.0.pin(address, length, remote),
            }
        }
    }
    unsafe fn pin_dmabuf(
        &self,
        dmabuf: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the same contract.
        unsafe {
            match self.1 {
                Fault::TakesDmaBufs => self.pin_through(dmabuf, address, length, remote),
                _ => self.0.pin_dmabuf(dmabuf, address, length, remote),
            }
        }
    }
    fn apart(&self) -> Result<Arc<dyn Nic>> {
        Ok(Arc::new(Self(self.0.apart()?, self.1)))
    }
    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        Ok(Box::new(FaultyCompletionQueue {
            real: self.0.open_cq(depth)?,
            fault: self.1,
            posts: 0,
            rebuilds: 0,
        }))
    }
}

struct FaultyQueuePairs(Arc<dyn QueuePairs>, Fault);

impl QueuePairs for FaultyQueuePairs {
    fn create_qp(&self, depth: u32) -> Result<QueuePair> {
        self.0.create_qp(depth + if self.1 == Fault::Overruns { FLOOD } else { 0 })
    }
    fn connect(&self, pair: u32, far: &FarEnd) -> Result<()> {
        if self.1 == Fault::Unroutable {
            return Err(Error::new(ErrorKind::Device, "no route"));
        }
        self.0.connect(pair, far)
    }
    fn fail_qp(&self, pair: u32) -> Result<()> {
        self.0.fail_qp(pair)
    }
    fn destroy_qp(&self, pair: u32) -> Result<()> {
        self.0.destroy_qp(pair)
    }
}

impl CompletionQueue for FaultyCompletionQueue {
    unsafe fn post(&mut self, pair: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        self.posts += 1;
        if self.floods() && self.posts == 1 {
            // SAFETY: the same contract, as nothing completes until the pair has been destroyed.
            (0..FLOOD).try_for_each(|_| unsafe { self.real.post(pair, &chain[..1]) })?;
        }
        let cut = self.fault == Fault::PartialPosts && self.posts.is_multiple_of(20);
        let mut chain = chain[..if cut { 1 } else { chain.len() }].to_vec();
        let is_wrong = self.fault == Fault::WrongKeys
            || self.fault == Fault::StrayRejections && self.posts.is_multiple_of(20);
        chain.iter_mut().for_each(|request| request.remote_key ^= u32::from(is_wrong));
        // SAFETY: the same contract.
        unsafe { self.real.post(pair, &chain) }?;
        if cut {
            Err(PartialPost { accepted: 1, error: Error::new(ErrorKind::Device, "cut short") })
        } else {
            Ok(())
        }
    }
    fn depth(&self) -> u32 {
        self.real.depth()
    }
    fn qps(&self) -> Arc<dyn QueuePairs> {
        Arc::new(FaultyQueuePairs(self.real.qps(), self.fault))
    }
    fn rebuild(&mut self) -> Result<()> {
        (self.posts, self.rebuilds) = (0, self.rebuilds + 1);
        self.real.rebuild()
    }
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let holds =
            self.fault == Fault::Dies || self.fault == Fault::HoldsCompletions && IS_HOLDING.load(SeqCst);
        if holds || self.floods() { Ok(()) } else { self.real.poll(completions) }
    }
    fn arm(&mut self) -> Result<()> {
        self.real.arm()
    }
    fn take_events(&mut self, events: &mut Vec<Event>) {
        self.real.take_events(events);
        events.extend((self.fault == Fault::Dies && self.posts > 0).then_some(Event::DeviceFailed));
    }
    fn wake_fds(&self) -> Vec<RawFd> {
        self.real.wake_fds()
    }
}

fn faulty(fault: Fault, cq_depth: &str, memory: Vec<u8>) -> Node {
    node_on(Arc::new(FaultyNic(open("rxe0", &OPTIONS), fault)), cq_depth, memory)
}

fn node_on(nic: Arc<dyn Nic>, cq_depth: &str, memory: Vec<u8>) -> Node {
    let (node, nics) =
        (Node::new(&[("WEIR_CQ_DEPTH", cq_depth), ("WEIR_PACK_BYTES", "0")], memory), vec![nic]);
    let topology = Topology::parse(r#"{"cpu:0": [["rxe0"], []]}"#).unwrap();
    node.engine.transports.install_nics(Discovered { nics, topology }).unwrap();
    node
}

/// The whole buffer backwards, so that each block is a request of its own.
fn apart(node: &Node, other: &Node, bytes: usize) -> Vec<Span> {
    node.blocks(other, bytes).into_iter().rev().collect()
}

fn rdma(memory: Vec<u8>) -> Node {
    faulty(Fault::None, "4096", memory)
}

#[test]
fn a_fence_stops_old_writes_and_nothing_else() {
    every_link::a_fence_stops_old_writes_and_nothing_else(rdma, "rdma");
}

#[test]
fn verifying_passes_right_bytes_and_names_the_nic_that_moved_wrong_ones() {
    const BYTES: usize = 16 << 10;
    let (mut near, far) = (rdma(pattern(1, BYTES)), Node::new(&[("WEIR_VERIFY", "1")], vec![0; BYTES]));
    let discovered = Discovered { nics: vec![open("rxe0", &OPTIONS)], topology: Topology::default() };
    far.engine.transports.install_nics(discovered).unwrap();
    let (name, spans) = (far.engine.name(), near.blocks(&far, 4096));
    assert_eq!(near.transfer(name, Op::Write, &spans), Ok(()));
    near.memory().fill(0);
    assert_eq!(near.transfer(name, Op::Read, &spans), Ok(()));
    assert!(near.memory() == pattern(1, BYTES));
    // The second overwrites the first before it is checked.
    let why = near
        .transfer(name, Op::Write, &[spans[0], Span { remote: spans[0].remote, ..spans[1] }])
        .unwrap_err();
    assert!(
        why.kind() == ErrorKind::Mismatch && why.message().contains("rdma on rxe0 and the peer's rxe0"),
        "{why}"
    );
    let counters = ["descriptors.verified", "descriptors.mismatched", "rdma.read_bytes", "tcp.read_bytes"];
    assert_eq!(counters.map(|name| near.counter(name)), [9, 1, BYTES as u64, 0]);
}

/// Moves all of `host`'s buffer to or from the device memory at `start` of `owner`.
fn exchange(
    owner: &Node,
    start: u64,
    host: &Node,
    bytes: u64,
    to_device: bool,
    by_owner: bool,
) -> Result<()> {
    let (initiator, target, local, remote) =
        if by_owner { (owner, host, start, host.address) } else { (host, owner, host.address, start) };
    let op = if to_device == by_owner { Op::Read } else { Op::Write };
    initiator.transfer(target.engine.name(), op, &[Span { local, remote, length: bytes }])
}

#[test]
fn device_memory_that_a_nic_takes_is_never_staged() {
    const BYTES: usize = 1 << 18;
    let path = std::env::temp_dir().join("weir-device-pages");
    let pages = std::fs::File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    pages.set_len(4096 + BYTES as u64).unwrap();
    let share = || DmaBuf { fd: pages.try_clone().unwrap().into(), offset: 4096 };
    PEER_MEMORY.get_or_init(share);
    for (seed, fault) in [(1, Fault::TakesDmaBufs), (2, Fault::TakesPeerMemory)] {
        let (owner, mut host) = (faulty(fault, "4096", vec![0]), rdma(pattern(seed, BYTES)));
        let device = Arc::new(Accelerator { pages: Some(share()), ..Accelerator::default() });
        let spec = RegionSpec::host(WINDOW, BYTES as u64, "cuda:0", true);
        // SAFETY: the range is reached only through the NIC.
        unsafe { owner.engine.registrar.register(vec![RegionSpec { device: Some(device.clone()), ..spec }]) }
            .unwrap();
        for by_owner in [true, false] {
            let mut held = vec![0; BYTES];
            pages.write_all_at(&held, 4096).unwrap();
            assert_eq!(exchange(&owner, WINDOW, &host, BYTES as u64, true, by_owner), Ok(()));
            pages.read_exact_at(&mut held, 4096).unwrap();
            assert!(held == pattern(seed, BYTES));
            host.memory().fill(0);
            assert_eq!(exchange(&owner, WINDOW, &host, BYTES as u64, false, by_owner), Ok(()));
            assert!(host.memory() == pattern(seed, BYTES));
        }
        assert_eq!((device.calls.load(SeqCst), owner.counter("staging.bytes")), (0, 0));
        owner.engine.registrar.unregister(&[WINDOW]).unwrap();
        assert!(exchange(&owner, WINDOW, &host, BYTES as u64, true, false).is_err());
    }
}

#[test]
fn a_fence_stops_writes_to_staged_memory_too() {
    const BYTES: usize = 1 << 20;
    let (owner, writer) = (rdma(vec![0]), rdma(pattern(1, BYTES)));
    let device = Arc::new(Accelerator::holding(vec![0; BYTES]));
    device.register_with(&owner);
    let whole = Span { local: writer.address, remote: DEVICE_START, length: BYTES as u64 };
    let endless = writer.start(owner.engine.name(), Op::Write, &[whole; 20_000]);
    node::eventually("the first write", || owner.counter("rdma.served_bytes") > 0);
    owner.engine.fence(writer.engine.name()).unwrap();
    device.memory.lock().unwrap().fill(0xee);
    assert!(writer.finish(endless).unwrap_err().message().contains("fenced"));
    assert!(device.memory.lock().unwrap().iter().all(|&byte| byte == 0xee));
    assert_eq!(exchange(&owner, DEVICE_START, &writer, BYTES as u64, true, false), Ok(()));
    assert!(*device.memory.lock().unwrap() == pattern(1, BYTES));
}

#[test]
fn chains_that_are_cut_short_lose_no_byte_and_no_credit() {
    const BYTES: usize = 1 << 18;
    let (writer, mut target) = (faulty(Fault::PartialPosts, "16", pattern(1, BYTES)), rdma(vec![0; BYTES]));
    assert_eq!(writer.transfer(target.engine.name(), Op::Write, &apart(&writer, &target, 512)), Ok(()));
    assert!(target.memory() == pattern(1, BYTES));
    assert!(writer.counter("rdma.queue_pair_errors") >= 3);
    assert_eq!((writer.counter("rdma.credits_in_use"), writer.counter("rdma.cq_errors")), (0, 0));
}

#[test]
fn a_key_that_never_works_fails_its_descriptors_instead_of_looping() {
    let (writer, mut target) = (faulty(Fault::WrongKeys, "16", pattern(1, 1 << 16)), rdma(vec![0; 1 << 16]));
    let why = writer.transfer(target.engine.name(), Op::Write, &writer.blocks(&target, 64)).unwrap_err();
    assert!(why.message().contains("1024 of 1024") && why.message().contains("remote access error"), "{why}");
    assert!(target.memory().iter().all(|&byte| byte == 0));
    assert_eq!((writer.counter("rdma.credits_in_use"), writer.counter("rdma.cq_errors")), (0, 0));
}

#[test]
fn rejections_do_not_add_up_against_a_key_that_works() {
    const BYTES: usize = 1 << 17;
    let (writer, mut target) =
        (faulty(Fault::StrayRejections, "16", pattern(1, BYTES)), rdma(vec![0; BYTES]));
    // Two runs to a chain.
    let runs: Vec<_> = writer.blocks(&target, 64).rchunks(4).flatten().copied().collect();
    assert_eq!(writer.transfer(target.engine.name(), Op::Write, &runs), Ok(()));
    assert!(target.memory() == pattern(1, BYTES));
    assert!(writer.counter("rdma.queue_pair_errors") > 3);
}

#[test]
fn an_overrun_fails_only_posted_work_and_the_queue_is_rebuilt() {
    const BYTES: usize = 1 << 16;
    let (mut writer, mut target) = (faulty(Fault::Overruns, "16", pattern(1, BYTES)), rdma(vec![0; BYTES]));
    let blocks = apart(&writer, &target, 64);
    // The second overrun shows that the new queue takes the device's events too.
    let why = writer.transfer(target.engine.name(), Op::Write, &blocks).unwrap_err();
    assert!(why.message().contains("overran"), "{why}");
    assert!((2..=32).contains(&writer.counter("descriptors.failed")), "{why}");
    assert_eq!((writer.counter("rdma.credits_in_use"), writer.counter("rdma.cq_errors")), (0, 2));

    assert_eq!(writer.transfer(target.engine.name(), Op::Write, &blocks), Ok(()));
    assert!(target.memory() == pattern(1, BYTES));
    writer.memory().fill(0);
    assert_eq!(target.transfer(writer.engine.name(), Op::Write, &target.blocks(&writer, 4096)), Ok(()));
    assert!(writer.memory() == pattern(1, BYTES));
}

#[test]
fn an_overrun_of_another_queue_on_the_device_is_counted_and_spares_the_rail() {
    let nic = open("rxe0", &OPTIONS);
    let (writer, target) = (node_on(nic.clone(), "16", pattern(1, 64)), rdma(vec![0; 64]));
    let write = || writer.transfer(target.engine.name(), Op::Write, &writer.blocks(&target, 64));
    assert_eq!(write(), Ok(()));
    let side = |nic| Side::new(nic, 16, vec![0; 64], true);
    let mut rig = Rig::connect(side(nic), side(open("rxe0", &OPTIONS)));
    (0..FLOOD.into()).for_each(|id| rig.post(&rig.small_writes(id..id + 1)));
    node::eventually("the overrun", || writer.counter("rdma.cq_errors") > 0);
    assert_eq!((write(), writer.counter("rdma.handshakes")), (Ok(()), 1));
}

/// As a stock peer on rxe0 would.
fn shake(node: &Node, nic_path: &str, qp_num: Vec<u32>, ready_ack: Option<bool>) -> Handshake {
    let request = Handshake {
        local_nic_path: nic_path.into(),
        peer_nic_path: format!("{}@rxe0", node.engine.name()),
        qp_num,
        local_gid: encode_gid(&open("rxe0", &OPTIONS).info().gid),
        ready_ack,
        ..Handshake::default()
    };
    let (mut socket, mut reply) = (TcpStream::connect(node.engine.name()).unwrap(), Vec::new());
    socket.write_all(&rpc::encode(rpc::Kind::Handshake, &request)).unwrap();
    socket.read_to_end(&mut reply).unwrap();
    rpc::decode_json(&reply[9..]).unwrap()
}

/// Gives the node's own ring, or null.
fn offer_ring(node: &Node, channel: u32, ring: serde_json::Value) -> (serde_json::Value, TcpStream) {
    let hello = serde_json::json!({"versions": [weir::internal::wire::stream::VERSION], "name": "hog", "identity": "1", "channel": channel,
        "attempt": 1, "ring": ring});
    let (mut socket, mut welcome) = (TcpStream::connect(node.engine.name()).unwrap(), [0; 1024]);
    socket.write_all(&weir::internal::wire::stream::encode_greeting(&hello)).unwrap();
    let bytes = socket.read(&mut welcome).unwrap();
    (rpc::decode_json::<serde_json::Value>(&welcome[12..bytes]).unwrap()["ring"].take(), socket)
}

/// Pairs that kept their sequence numbers would acknowledge the reset side's writes without making them.
#[test]
fn old_stock_that_dials_again_gets_new_queue_pairs() {
    let node = rdma(vec![0]);
    let pairs_for = |ready_ack| {
        let reply = shake(&node, &format!("{ready_ack:?}@rxe0"), vec![900_001, 900_002], ready_ack);
        <[u32; 2]>::try_from(reply.qp_num).unwrap()
    };
    assert_ne!(pairs_for(None), pairs_for(None));
    assert_eq!(pairs_for(Some(false)), pairs_for(Some(false)));
}

#[test]
fn a_peer_with_all_its_queue_pairs_and_rings_leaves_room_for_its_neighbours() {
    let (mut node, neighbour) = (rdma(vec![0; 4096]), rdma(pattern(1, 4096)));
    let gid = encode_gid(&open("rxe0", &OPTIONS).info().gid);
    let refusal_of = |device: u32| {
        shake(&node, &format!("hog@nic{device}"), (900_000..900_256).collect(), Some(false)).reply_msg
    };
    assert_eq!([0, 1, 2, 3, 3].map(refusal_of), [""; 5]);
    assert!(refusal_of(4).contains("one peer 1024 queue pairs"));

    Arc::new(Accelerator::holding(vec![0])).register_with(&node);
    let ring = serde_json::json!({"nic": "rxe0", "far_nic": "rxe0", "gid": gid, "lid": 0, "mtu": 1024,
        "pair": 900_000, "psn": 0, "address": 0, "key": 0});
    let streams: Vec<_> = (0..9).map(|channel| offer_ring(&node, channel, ring.clone())).collect();
    assert_eq!(streams.iter().position(|(ring, _)| ring.is_null()), Some(8));
    assert_eq!(neighbour.transfer(node.engine.name(), Op::Write, &neighbour.blocks(&node, 4096)), Ok(()));
    assert!(node.memory() == pattern(1, 4096));
}

#[test]
fn the_key_of_a_ring_works_on_its_own_queue_pair_and_not_on_a_rails() {
    let node = rdma(vec![0]);
    Arc::new(Accelerator::holding(vec![0])).register_with(&node);
    let [for_ring, for_rail] = [(); 2].map(|()| Side::new(open("rxe0", &OPTIONS), 16, vec![0; 8], false));
    let gid = encode_gid(&for_ring.far_end.gid);
    let ring = serde_json::json!({"nic": "rxe0", "far_nic": "rxe0", "gid": gid, "lid": 0, "mtu": 4096,
        "pair": for_ring.pair.number, "psn": 0, "address": 0, "key": 0});
    let (ring, _stream) = offer_ring(&node, 0, ring);
    let number = |field: &str| ring[field].as_u64().unwrap();
    let handshake = shake(&node, "peer@rxe0", vec![for_rail.pair.number], None);
    let read_ring = |mut side: Side, qp: u32, psn: u64| {
        let first_packets = FirstPackets { sent: 0, received: psn as u32 };
        side.queues
            .qps()
            .connect(side.pair.number, &FarEnd { number: qp, first_packets, ..side.far_end })
            .unwrap();
        let request = WorkRequest {
            id: 0,
            write: false,
            local_address: side.memory.as_mut_ptr() as u64,
            local_key: side.local_key,
            remote_address: number("address"),
            remote_key: number("key") as u32,
            length: 8,
        };
        // SAFETY: the range is the side's memory, which outlives its queues.
        unsafe { side.queues.post(side.pair.number, &[request]) }.unwrap();
        let mut completions = Vec::new();
        node::eventually("the READ", || {
            side.queues.poll(&mut completions).is_ok() && !completions.is_empty()
        });
        completions[0].status
    };
    assert_eq!(read_ring(for_ring, number("pair") as u32, number("psn")), Status::Success);
    assert_eq!(read_ring(for_rail, handshake.qp_num[0], 0), Status::Rejected("remote access error"));
}

#[test]
fn engines_with_a_key_reach_staged_memory_through_a_ring() {
    let keyed = |memory| {
        let node = Node::new(&[("WEIR_KEY_FILE", node::key_file())], memory);
        node.engine
            .transports
            .install_rdma(Topology::parse(r#"{"cpu:0": [["rxe0"], []]}"#).unwrap())
            .unwrap();
        node
    };
    let (owner, writer) = (keyed(vec![0]), keyed(pattern(1, 1 << 16)));
    let device = Arc::new(Accelerator::holding(vec![0; 1 << 16]));
    device.register_with(&owner);
    assert_eq!(exchange(&owner, DEVICE_START, &writer, 1 << 16, true, false), Ok(()));
    assert!(*device.memory.lock().unwrap() == pattern(1, 1 << 16));
    assert_eq!(writer.counter("rdma.write_bytes"), 1 << 16);
    let [written, served] = [&writer, &owner].map(|node| node.engine.metrics().nics["rxe0"].figures.clone());
    assert_eq!((written.write_bytes, served.served_bytes), (1 << 16, 1 << 16));
}
