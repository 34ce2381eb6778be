//! What the C suite cannot reach: the Rust API, and faults that need a hand on the wire.

mod accelerator;
mod access;
mod callers;
mod every_link;
mod instant_nic;
mod lanes;
mod metrics;
mod node;
mod panics;
mod port;
mod protection;
mod rails;
mod regions;
mod relay;
mod replay;
mod sealing;
mod staging;
mod tls;
mod verifying;
mod versions;

use std::sync::Arc;

use accelerator::{Accelerator, DEVICE_START};
use node::{Node, eventually, pattern};
use weir::internal::base::error::ErrorKind;
use weir::internal::base::settings::Settings;
use weir::internal::engine::{Engine, Request, Span, TaskState};
use weir::internal::memory::RegionSpec;
use weir::internal::wire::{Notice, Op};

fn tcp(memory: Vec<u8>) -> Node {
    Node::new(&[("WEIR_SAME_HOST", "off")], memory)
}

fn shm(memory: Vec<u8>) -> Node {
    Node::new(&[], memory)
}

#[test]
fn a_fence_stops_old_writes_and_nothing_else() {
    every_link::a_fence_stops_old_writes_and_nothing_else(tcp, "tcp");
    every_link::a_fence_stops_old_writes_and_nothing_else(shm, "shm");
}

#[test]
fn a_source_that_the_kernel_cannot_read_fails_alone() {
    let (writer, mut target) = (tcp(pattern(1, 4096)), tcp(vec![0; 4096]));
    let name = target.engine.name().to_owned();
    let bad = writer.start(&name, Op::Write, &[Span { local: 4096, remote: target.address, length: 4096 }]);
    let good = writer.start(&name, Op::Write, &writer.blocks(&target, 4096));
    assert!(writer.finish(bad).unwrap_err().message().contains("not mapped"));
    assert_eq!(writer.finish(good), Ok(()));
    assert!(target.memory() == pattern(1, 4096));
}

#[test]
fn a_notice_is_not_given_to_a_later_start_of_its_peer() {
    let (sender, first, other) = (tcp(vec![1; 4096]), tcp(vec![0; 4096]), tcp(vec![0; 4096]));
    sender.engine.transports.install_tcp();
    let name = first.engine.name().to_owned();
    // The batch stays open for as long as its second peer's device is held.
    let device = Arc::new(Accelerator::holding(vec![0]));
    device.register_with(&other);
    let held = device.memory.lock().unwrap();
    let request = |node: &Node, remote| {
        let segment = sender.engine.peers.open_segment(node.engine.name()).unwrap();
        Ok(Request { op: Op::Write, segment, span: Span { local: sender.address, remote, length: 1 } })
    };
    let batch = sender.engine.batches.allocate_batch(2).unwrap();
    let requests = [request(&first, first.address), request(&other, DEVICE_START)];
    // SAFETY: the local memory is registered.
    unsafe { sender.engine.batches.submit(batch, requests.into_iter(), Some(Notice::default())) }.unwrap();
    eventually("the first write", || sender.engine.batches.task_state(batch, 0) != Ok(TaskState::Waiting));
    drop(first);
    let second = Engine::create("P2PHANDSHAKE", &name, Settings::from_source(&|_| None).unwrap()).unwrap();
    sender.engine.peers.reopen_segment(&name).unwrap();
    drop(held);
    assert_eq!(sender.finish(batch).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!((second.name(), second.take_notices()), (&*name, vec![]));
    second.destroy();
}

#[test]
fn more_busy_peers_than_one_turn_serves_all_finish() {
    const BYTES: usize = 1 << 20;
    let target = shm(pattern(5, BYTES));
    let mut readers: Vec<_> = (0..20).map(|n| if n % 2 == 0 { tcp } else { shm }(vec![0; BYTES])).collect();
    let read =
        |reader: &Node| reader.start(target.engine.name(), Op::Read, &reader.blocks(&target, 4096).repeat(4));
    let batches: Vec<_> = readers.iter().map(read).collect();
    for (reader, batch) in readers.iter_mut().zip(batches) {
        assert_eq!(reader.finish(batch), Ok(()));
        assert!(reader.memory() == pattern(5, BYTES));
    }
}

#[test]
fn a_local_write_that_waits_for_a_busy_link_misses_a_later_registration() {
    const BYTES: usize = 1 << 20;
    let (node, mut region) = (tcp(pattern(1, BYTES)), vec![0u8; 4096]);
    let (name, remote) = (node.engine.name(), region.as_mut_ptr() as u64);
    // SAFETY: the region is unregistered before it goes.
    let register =
        || unsafe { node.engine.registrar.register(vec![RegionSpec::host(remote, 4096, "*", true)]) };
    let busy = node.start(name, Op::Read, &node.blocks(&node, BYTES).repeat(100_000));
    for _ in 0..200 {
        register().unwrap();
        let write = node.start(name, Op::Write, &[Span { local: node.address, remote, length: 4096 }]);
        node.engine.registrar.unregister(&[remote]).unwrap();
        std::hint::black_box(&mut region).fill(0xee);
        register().unwrap();
        let _ = node.finish(write);
        node.engine.registrar.unregister(&[remote]).unwrap();
        assert!(std::hint::black_box(&region).iter().all(|&byte| byte == 0xee), "an old write landed");
    }
    node.engine.batches.cancel(busy).unwrap();
}
