//! A failed write never lands, whatever holds its bytes back, and a slow link still makes progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use weir::internal::base::error::ErrorKind;
use weir::internal::engine::{Span, TaskState};
use weir::internal::wire::Op;

use super::accelerator::{Accelerator, DEVICE_START};
use super::node::{Node, TIMEOUT, eventually, pattern};
use super::relay::Relay;
use super::{shm, tcp};

const BYTES: usize = 2048;

/// A writer that is connected to a blank target through a relay, and the relay's name.
fn through_a_relay(bytes: usize) -> (Node, Node, Arc<Relay>, String) {
    let (writer, target) = (tcp(pattern(1, bytes)), tcp(vec![0; bytes]));
    let (relay, name) = Relay::to(target.engine.name());
    writer.engine.peers.open_segment(&name).unwrap();
    (writer, target, relay, name)
}

#[test]
fn bytes_that_a_relay_holds_back_do_not_land_after_the_failure() {
    type Ending = fn(&Node, &Relay, &str, u64);
    let endings: [(Ending, _); 3] = [
        (|writer, _, _, batch| writer.engine.batches.cancel(batch).unwrap(), ErrorKind::Cancelled),
        (|writer, _, name, _| writer.engine.batches.cancel_peer(name).unwrap(), ErrorKind::Cancelled),
        (|_, relay, _, _| relay.play_dead(), ErrorKind::PeerLost),
    ];
    for (end, kind) in endings {
        let (writer, mut target, relay, name) = through_a_relay(BYTES);
        let gate = relay.gate.lock().unwrap();
        let batch = writer.start(&name, Op::Write, &writer.blocks(&target, BYTES));
        eventually("the write to reach the relay", || relay.held.load(SeqCst) > 0);
        end(&writer, &relay, &name, batch);
        assert!(
            kind != ErrorKind::Cancelled
                || writer.engine.batches.batch_state(batch) != Ok(TaskState::Waiting)
        );
        assert_eq!(writer.finish(batch).unwrap_err().kind(), kind);
        drop((gate, writer));
        eventually("the target to have read it all", || target.counter("stream.connections") == 0);
        assert!(target.memory() == [0; BYTES], "the write landed after it had failed as {kind:?}");
    }
}

/// Runs `end` while a relay holds back what `write` sends from another thread.
fn end_beside(write: impl FnOnce(&Node, &str, &[Span]) + Send, end: impl FnOnce(&Node, &str)) {
    let (writer, mut target, relay, name) = through_a_relay(BYTES);
    let (gate, spans) = (relay.gate.lock().unwrap(), writer.blocks(&target, BYTES));
    std::thread::scope(|scope| {
        scope.spawn(|| write(&writer, &name, &spans));
        eventually("the write to reach the relay", || relay.held.load(SeqCst) > 0);
        end(&writer, &name);
        drop(gate);
    });
    drop(writer);
    eventually("the target to have read it all", || target.counter("stream.connections") == 0);
    assert!(target.memory() == [0; BYTES]);
}

#[test]
fn cancelling_a_peer_also_waits_for_the_writes_of_blocking_calls() {
    let write = |writer: &Node, name: &str, spans: &[Span]| {
        // SAFETY: the local memory is registered.
        unsafe { writer.engine.batches.transfer_sync(name, Op::Write, spans.iter().copied(), TIMEOUT) }
            .unwrap_err();
    };
    end_beside(write, |writer, name| writer.engine.batches.cancel_peer(name).unwrap());
}

#[test]
fn a_caller_that_keeps_writing_does_not_hold_up_the_engines_end() {
    let is_destroyed = AtomicBool::new(false);
    let write = |writer: &Node, name: &str, spans: &[Span]| {
        while !is_destroyed.load(SeqCst) {
            writer.start(name, Op::Write, spans);
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    end_beside(write, |writer, _| {
        let began = Instant::now();
        writer.engine.destroy();
        is_destroyed.store(true, SeqCst);
        assert!(began.elapsed() < Duration::from_secs(5));
    });
}

/// Without the answer, each round would last until its write has expired.
#[test]
fn a_target_that_answers_is_not_waited_out() {
    let (writer, target) = (shm(pattern(1, 1 << 20)), shm(vec![0; 1 << 20]));
    let spans = writer.blocks(&target, 1 << 20).repeat(4096);
    let is_prompt = |_| {
        let before = writer.counter("shm.write_bytes");
        let batch = writer.start(target.engine.name(), Op::Write, &spans);
        eventually("the first bytes", || writer.counter("shm.write_bytes") > before);
        let began = Instant::now();
        writer.engine.batches.cancel(batch).unwrap();
        began.elapsed() < Duration::from_millis(300)
    };
    assert!((0..20).filter(|&round| is_prompt(round)).nth(9).is_some());
}

#[test]
fn a_link_that_is_too_slow_for_a_whole_chunk_still_makes_progress() {
    const CHUNK_BYTES: usize = 1 << 20;
    let (writer, mut target, relay, name) = through_a_relay(CHUNK_BYTES);
    // A second for the chunk.
    *relay.pause.lock().unwrap() = Duration::from_millis(4);
    assert_eq!(writer.transfer(&name, Op::Write, &writer.blocks(&target, CHUNK_BYTES)), Ok(()));
    assert!(target.memory() == pattern(1, CHUNK_BYTES));
    assert!(writer.counter("slices.expired") > 0);
}

#[test]
fn a_link_on_which_no_write_is_ever_in_time_counts_as_silent() {
    let variables = [("WEIR_SAME_HOST", "off"), ("MC_TRANSFER_TIMEOUT", "2")];
    let (writer, mut target) = (Node::new(&variables, pattern(1, BYTES)), tcp(vec![0; BYTES]));
    let (relay, name) = Relay::to(target.engine.name());
    writer.engine.peers.open_segment(&name).unwrap();
    let mut gate = relay.gate.lock().unwrap();
    let batch = writer.start(&name, Op::Write, &writer.blocks(&target, BYTES));
    *relay.pause.lock().unwrap() = Duration::from_millis(5);
    for _ in 0..20 {
        if let Ok(TaskState::Failed(why)) = writer.engine.batches.batch_state(batch) {
            assert_eq!((why.kind(), &*target.memory()), (ErrorKind::Timeout, &[0; BYTES][..]));
            return;
        }
        std::thread::sleep(Duration::from_millis(700));
        let _paused = relay.pause.lock().unwrap();
        drop(gate);
        eventually("the write to pass", || relay.held.load(SeqCst) == 0);
        gate = relay.gate.lock().unwrap();
    }
    panic!("expired writes kept the transfer alive");
}

#[test]
fn of_the_chunks_that_wait_for_a_device_only_the_one_that_it_has_begun_lands() {
    const CHUNK_BYTES: usize = 1 << 20;
    let (writer, owner) = (shm(vec![1; 3 * CHUNK_BYTES]), shm(vec![0]));
    let device = Arc::new(Accelerator::holding(vec![0; 3 * CHUNK_BYTES]));
    device.register_with(&owner);
    let held = device.memory.lock().unwrap();
    let span = Span { local: writer.address, remote: DEVICE_START, length: 3 * CHUNK_BYTES as u64 };
    let batch = writer.start(owner.engine.name(), Op::Write, &[span]);
    eventually("the chunks to queue", || owner.counter("staging.credits_in_use") == 3);
    writer.engine.batches.cancel(batch).unwrap();
    drop(held);
    eventually("the answers", || writer.counter("stream.credits_in_use") == 0);
    assert!(device.memory.lock().unwrap()[CHUNK_BYTES..].iter().all(|&byte| byte == 0));
}
