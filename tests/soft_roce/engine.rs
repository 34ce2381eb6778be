//! The engine on Soft-RoCE, through a NIC that passes everything on but can be told to misbehave.

#[path = "../engine/every_link.rs"]
mod every_link;
#[path = "../engine/node.rs"]
mod node;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::RawFd;
use std::sync::Arc;

use node::{Node, pattern};
use weir::base::error::{Error, ErrorKind, Result};
use weir::link::rdma::discover::Discovered;
use weir::link::rdma::nic::*;
use weir::wire::descriptor::encode_gid;
use weir::wire::handshake::Handshake;
use weir::wire::topology::Topology;
use weir::wire::{Op, rpc};

use super::rig::{OPTIONS, open};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Every twentieth chain is cut short after its first request.
    PartialPosts,
    /// Every request carries a wrong remote key.
    WrongKeys,
}

struct FaultyNic(Arc<dyn Nic>, Fault);

struct FaultyQueues {
    real: Box<dyn Queues>,
    fault: Fault,
    posts: u32,
}

impl Nic for FaultyNic {
    fn info(&self) -> &NicInfo {
        self.0.info()
    }
    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn Pin>> {
        // SAFETY: the same contract.
        unsafe { self.0.pin(address, length, remote) }
    }
    fn open_queues(&self, depth: u32) -> Result<Box<dyn Queues>> {
        Ok(Box::new(FaultyQueues { real: self.0.open_queues(depth)?, fault: self.1, posts: 0 }))
    }
}

impl Queues for FaultyQueues {
    unsafe fn post(&mut self, pair: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        self.posts += 1;
        let cut = self.fault == Fault::PartialPosts && self.posts.is_multiple_of(20);
        let mut chain = chain[..if cut { 1 } else { chain.len() }].to_vec();
        chain.iter_mut().for_each(|request| request.remote_key ^= u32::from(self.fault == Fault::WrongKeys));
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
    fn create_pair(&mut self, depth: u32) -> Result<QueuePair> {
        self.real.create_pair(depth)
    }
    fn connect(&mut self, pair: u32, far: &FarEnd) -> Result<()> {
        self.real.connect(pair, far)
    }
    fn fail_pair(&mut self, pair: u32) -> Result<()> {
        self.real.fail_pair(pair)
    }
    fn destroy_pair(&mut self, pair: u32) -> Result<()> {
        self.real.destroy_pair(pair)
    }
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        self.real.poll(completions)
    }
    fn arm(&mut self) -> Result<()> {
        self.real.arm()
    }
    fn take_events(&mut self, events: &mut Vec<Event>) {
        self.real.take_events(events);
    }
    fn wake_fds(&self) -> Vec<RawFd> {
        self.real.wake_fds()
    }
}

fn faulty(fault: Fault, cq_depth: &str, memory: Vec<u8>) -> Node {
    let node = Node::new(&[("WEIR_CQ_DEPTH", cq_depth)], memory);
    let nics: Vec<Arc<dyn Nic>> = vec![Arc::new(FaultyNic(open("rxe0", &OPTIONS), fault))];
    let topology = Topology::parse(r#"{"cpu:0": [["rxe0"], []]}"#).unwrap();
    node.engine.install_nics(Discovered { nics, topology }).unwrap();
    node
}

fn rdma(memory: Vec<u8>) -> Node {
    faulty(Fault::None, "4096", memory)
}

#[test]
fn a_fence_stops_old_writes_and_nothing_else() {
    every_link::a_fence_stops_old_writes_and_nothing_else(rdma, "rdma");
}

#[test]
fn the_initiators_device_memory_is_bounced() {
    every_link::memory_behind_a_device_is_staged(rdma, true);
}

#[test]
fn chains_that_are_cut_short_lose_no_byte_and_no_credit() {
    const BYTES: usize = 1 << 18;
    let (writer, mut target) = (faulty(Fault::PartialPosts, "16", pattern(1, BYTES)), rdma(vec![0; BYTES]));
    assert_eq!(writer.transfer(target.engine.name(), Op::Write, &writer.blocks(&target, 512)), Ok(()));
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

/// Pairs that kept their sequence numbers would acknowledge the reset side's writes without making them.
#[test]
fn old_stock_that_dials_again_gets_new_queue_pairs() {
    let node = rdma(vec![0]);
    let pairs_for = |ready_ack| {
        let request = Handshake {
            local_nic_path: format!("{ready_ack:?}@rxe0"),
            peer_nic_path: format!("{}@rxe0", node.engine.name()),
            qp_num: vec![900_001, 900_002],
            local_gid: encode_gid(&open("rxe0", &OPTIONS).info().gid),
            ready_ack,
            ..Handshake::default()
        };
        let (mut socket, mut reply) = (TcpStream::connect(node.engine.name()).unwrap(), Vec::new());
        socket.write_all(&rpc::encode(rpc::Kind::Handshake, &request)).unwrap();
        socket.read_to_end(&mut reply).unwrap();
        <[u32; 2]>::try_from(rpc::decode_json::<Handshake>(&reply[9..]).unwrap().qp_num).unwrap()
    };
    assert_ne!(pairs_for(None), pairs_for(None));
    assert_eq!(pairs_for(Some(false)), pairs_for(Some(false)));
}
