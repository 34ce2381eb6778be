//! What a NIC is given, and what a NIC or a device that is slow or hung must not hold up. Soft-RoCE shows neither.

use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weir::internal::base::error::{Error, ErrorKind};
use weir::internal::engine::{Span, TaskState};
use weir::internal::link::rdma::discover::Discovered;
use weir::internal::link::rdma::nic::FirstPackets;
use weir::internal::link::rdma::pipe::Rings;
use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;
use weir::internal::wire::topology::Topology;

use super::accelerator::{Accelerator, DEVICE_START};
use super::instant_nic::InstantNic;
use super::node::{Node, TIMEOUT, eventually};
use super::tcp;

fn with_nics(count: usize, bytes: usize) -> (Node, Vec<Arc<InstantNic>>) {
    add_nics(count, tcp(vec![0; bytes]))
}

fn add_nics(count: usize, node: Node) -> (Node, Vec<Arc<InstantNic>>) {
    let nics: Vec<_> = (0..count).map(|nic| Arc::new(InstantNic::slow(&format!("nic{nic}")))).collect();
    let topology = Topology::default();
    let discovered = Discovered { nics: nics.iter().map(|nic| nic.clone() as _).collect(), topology };
    node.engine.transports.install_nics(discovered).unwrap();
    (node, nics)
}

/// Makes it as unreachable for shared memory as a pod that shares no directory.
fn shut_same_host_socket(node: &Node) {
    let identity = node.engine.peers.describe_segment(0, false).unwrap().metadata.identity().unwrap();
    let (name, fds) = (format!("weir-{identity}"), std::fs::read_dir("/proc/self/fd").unwrap());
    let numbers = fds.filter_map(|fd| fd.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: none is closed here, and only the node's own, which stays open, is changed.
    let mut sockets = numbers.map(|fd| ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(fd) }));
    let own =
        sockets.find(|it| it.local_addr().is_ok_and(|at| at.as_abstract_name() == Some(name.as_bytes())));
    own.unwrap().shutdown(std::net::Shutdown::Read).unwrap();
}

#[test]
fn asking_for_nvlink_takes_a_peer_off_rdma_only_for_shared_memory() {
    let start = |variables| add_nics(1, Node::new(variables, vec![0; 4096])).0;
    let (near, far, installed) = (start(&[]), start(&[("WEIR_SAME_HOST", "off")]), start(&[]));
    let apart = start(&[]);
    shut_same_host_socket(&apart);
    installed.engine.transports.install_nvlink();
    for (node, shm_bytes) in
        [(start(&[]), 0), (start(&[("MC_INTRANODE_NVLINK", "1")]), 4096), (installed, 4096)]
    {
        for target in [&near, &far, &apart] {
            node.transfer(target.engine.name(), Op::Write, &node.blocks(target, 4096)).unwrap();
        }
        assert_eq!(
            ["shm.write_bytes", "rdma.write_bytes"].map(|name| node.counter(name)),
            [shm_bytes, 3 * 4096 - shm_bytes]
        );
    }
}

#[test]
fn a_peer_that_is_on_rdma_keeps_working_rails_when_nvlink_is_asked_for() {
    let [(node, nics), (target, _)] = [(); 2].map(|()| add_nics(1, Node::new(&[], vec![0; 4096])));
    let write = || node.transfer(target.engine.name(), Op::Write, &node.blocks(&target, 4096));
    write().unwrap();
    node.engine.transports.install_nvlink();
    // An idle peer would be forgotten, and choose its link afresh.
    nics[0].panel.is_hung.store(true, SeqCst);
    let running = node.start(target.engine.name(), Op::Read, &node.blocks(&target, 4096));
    node.engine.peers.reconnect(target.engine.name(), &Error::new(ErrorKind::PeerLost, "on purpose"));
    node.engine.peers.connect(target.engine.name(), TIMEOUT).unwrap();
    nics[0].panel.is_hung.store(false, SeqCst);
    node.finish(running).unwrap();
    write().unwrap();
    let chosen = node.engine.metrics().peers[target.engine.name()].chosen.clone().unwrap();
    assert_eq!((chosen.link.as_str(), node.counter("rdma.write_bytes")), ("rdma", 8192));
}

#[test]
fn descriptors_that_are_adjacent_on_both_sides_share_a_request() {
    const BYTES: u64 = 1 << 20;
    let ((node, nics), (target, _)) = (with_nics(1, BYTES as usize), with_nics(1, BYTES as usize));
    let spaced = |count: u64, length, local_step: u64, remote_step: u64| {
        let span = |index: u64| Span {
            local: node.address + index * local_step,
            remote: target.address + index * remote_step,
            length,
        };
        Vec::from_iter((0..count).map(span))
    };
    let requests_for = |spans: &[Span]| {
        let (before, batch) = (nics[0].posted_requests(), node.start(target.engine.name(), Op::Write, spans));
        let _ = node.finish(batch);
        let has_failed =
            |&task: &usize| matches!(node.engine.batches.task_state(batch, task), Ok(TaskState::Failed(_)));
        (nics[0].posted_requests() - before, Vec::from_iter((0..spans.len()).filter(has_failed)))
    };
    assert_eq!(requests_for(&spaced(32, 1152, 1152, 1152)), (1, vec![]));
    assert_eq!(requests_for(&spaced(32, 256, 256, 512)), (32, vec![]));
    assert_eq!(requests_for(&spaced(32, 256, 512, 256)), (32, vec![]));
    // None grows beyond MC_SLICE_SIZE.
    assert_eq!(requests_for(&spaced(16, 64 << 10, 64 << 10, 64 << 10)), (4, vec![]));
    // The last of this run leaves the target's region.
    let mut overrun = spaced(8, 100, 100, 100);
    overrun.iter_mut().for_each(|span| span.remote += BYTES - 750);
    assert_eq!(requests_for(&overrun), (1, vec![7]));
    // A bounce block gathers unregistered memory.
    let (loose, mut gathered) = (vec![0u8; 1 << 14], spaced(32, 256, 512, 256));
    gathered.iter_mut().for_each(|span| span.local = span.local - node.address + loose.as_ptr() as u64);
    assert_eq!(requests_for(&gathered), (1, vec![]));
    assert_eq!(node.counter("rdma.credits_in_use"), 0);
}

#[test]
fn sixteen_hung_nics_leave_unregistering_under_a_second() {
    let ((reader, nics), (target, _)) = (with_nics(16, 16 << 20), with_nics(16, 16 << 20));
    nics.iter().for_each(|nic| nic.panel.is_hung.store(true, SeqCst));
    let read = reader.start(target.engine.name(), Op::Read, &reader.blocks(&target, 1 << 20));
    eventually("work in every NIC", || nics.iter().all(|nic| nic.posted_bytes() > 0));
    let began = Instant::now();
    reader.engine.registrar.unregister(&[reader.address]).unwrap();
    assert!(began.elapsed() < Duration::from_secs(1), "it took {:?}", began.elapsed());
    assert_eq!(reader.counter("rdma.credits_in_use"), 0);
    assert_eq!(reader.finish(read).unwrap_err().kind(), ErrorKind::NotRegistered);
}

#[test]
fn a_stuck_turn_and_a_cancel_that_waits_for_it_hold_up_nothing_else() {
    let ((node, nics), (target, _), (caller, _)) =
        (with_nics(1, 4096), with_nics(1, 4096), with_nics(1, 4096));
    let (name, spans) = (target.engine.name(), node.blocks(&target, 4096));
    nics[0].panel.is_stuck.store(true, SeqCst);
    let stuck = node.start(name, Op::Read, &spans);
    eventually("the post", || nics[0].posted_bytes() > 0);
    std::thread::scope(|scope| {
        let cancel = scope.spawn(|| node.engine.batches.cancel(stuck));
        // These need the rail: a submit, a handshake, and new metadata.
        let others = scope.spawn(|| {
            let queued = node.start(name, Op::Read, &spans);
            let called = caller.start(node.engine.name(), Op::Read, &caller.blocks(&node, 4096));
            node.engine.peers.sync_segments().unwrap();
            // Under another name, the engine's own work waits for a connection, and then moves to its link.
            let alias = node.engine.name().replace("127.0.0.1", "localhost");
            for _ in 0..20 {
                assert_eq!(node.transfer(&alias, Op::Read, &node.blocks(&node, 4096)), Ok(()));
                node.engine.peers.reconnect(&alias, &Error::new(ErrorKind::PeerLost, "the test closed it"));
                caller.engine.peers.probe(node.engine.name()).unwrap();
            }
            (queued, called)
        });
        let began = Instant::now();
        while !others.is_finished() && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let were_finished = [others.is_finished(), cancel.is_finished()];
        nics[0].panel.is_stuck.store(false, SeqCst);
        assert_eq!(were_finished, [true, false]);
        let (queued, called) = others.join().unwrap();
        assert_eq!(
            [node.finish(queued), caller.finish(called), cancel.join().unwrap()],
            [Ok(()), Ok(()), Ok(())]
        );
    });
}

#[test]
fn hung_firmware_holds_up_no_transfer_and_no_fence_that_does_not_need_it() {
    let [(node, nics), (target, _), (caller, _)] = [(); 3].map(|()| with_nics(1, 4096));
    let (stranger, panel) = (tcp(vec![0; 4096]), &nics[0].panel);
    let read = |from: &Node, to: &Node| from.transfer(to.engine.name(), Op::Read, &from.blocks(to, 4096));
    assert_eq!([read(&node, &target), read(&stranger, &node)], [Ok(()), Ok(())]);
    let commands = panel.commands.load(SeqCst);
    panel.is_firmware_hung.store(true, SeqCst);
    let called = caller.start(node.engine.name(), Op::Read, &caller.blocks(&node, 4096));
    eventually("the command", || panel.commands.load(SeqCst) > commands);
    std::thread::scope(|scope| {
        let others = scope.spawn(|| [read(&node, &target), node.engine.fence(stranger.engine.name())]);
        let began = Instant::now();
        while !others.is_finished() && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let had_finished = others.is_finished();
        // This peer has queue pairs there, through which it could still write.
        let needy = node.engine.fence(target.engine.name()).map_err(|why| why.kind());
        panel.is_firmware_hung.store(false, SeqCst);
        assert_eq!((had_finished, needy), (true, Err(ErrorKind::Device)));
        assert_eq!(others.join().unwrap(), [Ok(()), Ok(())]);
    });
    eventually("the fence", || node.engine.fence(target.engine.name()).is_ok());
    assert_eq!(caller.finish(called), Ok(()));
}

#[test]
fn unregistering_gives_up_on_firmware_that_hangs_with_the_regions_work() {
    let ((node, nics), (target, _)) = (with_nics(1, 4096), with_nics(1, 4096));
    let panel = &nics[0].panel;
    panel.is_hung.store(true, SeqCst);
    let read = node.start(target.engine.name(), Op::Read, &node.blocks(&target, 4096));
    eventually("the post", || nics[0].posted_bytes() > 0);
    panel.is_firmware_hung.store(true, SeqCst);
    let outcome = std::thread::scope(|scope| {
        let unregistering = scope.spawn(|| node.engine.registrar.unregister(&[node.address]));
        let began = Instant::now();
        while !unregistering.is_finished() && began.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        panel.is_firmware_hung.store(false, SeqCst);
        unregistering.join().unwrap()
    });
    assert_eq!(outcome.map_err(|why| why.kind()), Err(ErrorKind::Device));
    assert!(node.finish(read).is_err());
}

#[test]
fn a_peer_gets_its_turn_while_other_addresses_are_registered_over_and_over() {
    let [(node, _), (target, far)] = [(); 2].map(|()| with_nics(1, 4096));
    let (commands, mut other) = (far[0].panel.slow_commands.get_or_init(Mutex::default), vec![0u8; 4096]);
    let address = other.as_mut_ptr() as u64;
    let first =
        |name| commands.lock().unwrap().iter().find(|command| command.0 == name).map(|command| command.1);
    let read = |_| node.transfer(target.engine.name(), Op::Read, &node.blocks(&target, 4096));
    let outcome = std::thread::scope(|scope| {
        let reads =
            scope.spawn(|| (0..100_000).take_while(|_| first("destroy").is_none()).try_for_each(read));
        while !reads.is_finished() {
            // SAFETY: it is unregistered before the vector goes.
            unsafe { target.engine.registrar.register([RegionSpec::host(address, 4096, "*", true)]) }
                .unwrap();
            // So that the peer is likely to be shown it.
            std::thread::sleep(Duration::from_millis(1));
            target.engine.registrar.unregister(&[address]).unwrap();
        }
        reads.join().unwrap()
    });
    // Three queue pairs took 30 ms to make and connect, and were left for as long again.
    let life = first("destroy").unwrap() - first("create").unwrap();
    assert!(outcome.is_ok() && life >= Duration::from_millis(60), "{outcome:?} after {life:?}");
}

#[test]
fn addresses_can_be_registered_again_once_a_stuck_queue_pair_has_gone() {
    let ((node, _), (target, nics)) = (with_nics(1, 4096), with_nics(1, 4096));
    assert_eq!(node.transfer(target.engine.name(), Op::Read, &node.blocks(&target, 4096)), Ok(()));
    nics[0].panel.fails_to_destroy.store(true, SeqCst);
    target.engine.registrar.unregister(&[target.address]).unwrap();
    // SAFETY: the node keeps this memory until its engine is destroyed.
    let again =
        || unsafe { target.engine.registrar.register([RegionSpec::host(target.address, 4096, "*", true)]) };
    assert_eq!(
        again().map_err(|why| why.kind()),
        Err(ErrorKind::Device),
        "the peer's old key could reach it"
    );
    nics[0].panel.fails_to_destroy.store(false, SeqCst);
    eventually("the registration", || again().is_ok());
}

#[test]
fn a_device_copy_holds_up_neither_a_poll_nor_the_nic() {
    let ((node, _), (target, _)) = (with_nics(1, 4096), with_nics(1, 4096));
    let (name, device) = (target.engine.name(), Arc::new(Accelerator::holding(vec![0; 4096])));
    device.register_with(&node);
    for (op, earlier_calls) in [(Op::Write, 0), (Op::Read, 1)] {
        let held = device.memory.lock().unwrap();
        let staged =
            node.start(name, op, &[Span { local: DEVICE_START, remote: target.address, length: 4096 }]);
        eventually("the copy", || device.calls.load(SeqCst) > earlier_calls);
        let plain = node.start(name, op, &node.blocks(&target, 4096));
        let outcomes = (
            node.engine.batches.wait(plain, Some(Duration::from_secs(20))),
            node.engine.batches.task_state(staged, 0),
        );
        drop(held);
        assert_eq!(outcomes, (Ok(()), Ok(TaskState::Waiting)));
        assert_eq!(node.finish(staged), Ok(()));
    }
    assert_eq!(node.counter("rdma.credits_in_use") + node.counter("staging.credits_in_use"), 0);
}

#[test]
fn a_read_that_arrives_during_its_cancel_is_not_copied_to_the_device() {
    let ((node, nics), (target, _)) = (with_nics(1, 4096), with_nics(1, 4096));
    let device = Arc::new(Accelerator::holding(vec![0; 4096]));
    device.register_with(&node);
    nics[0].panel.is_hung.store(true, SeqCst);
    nics[0].panel.succeeds_at_last.store(true, SeqCst);
    let spans = [Span { local: DEVICE_START, remote: target.address, length: 4096 }];
    let read = node.start(target.engine.name(), Op::Read, &spans);
    eventually("the post", || nics[0].posted_bytes() > 0);
    let held = device.memory.lock().unwrap();
    node.engine.batches.cancel(read).unwrap();
    let state = node.engine.batches.task_state(read, 0);
    drop(held);
    assert!(matches!(state, Ok(TaskState::Failed(_))), "{state:?}");
    assert_eq!(device.calls.load(SeqCst), 0);
}

#[test]
fn each_ring_starts_at_a_sequence_number_of_its_own() {
    let nic = InstantNic::new("nic");
    let mut rings: Vec<_> = (0..4).map(|_| Rings::open(&nic, "nic", Arc::default()).unwrap()).collect();
    assert!(rings.iter().any(|ring| ring.1.psn != rings[0].1.psn));
    let (sent, far) = (rings[0].1.psn, rings[1].1.clone());
    rings[0].0.connect(&far).unwrap();
    assert_eq!(nic.panel.far_ends.lock().unwrap()[0].first_packets, FirstPackets { sent, received: far.psn });
}
