//! One peer's work on several streams.

use std::io::copy;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use weir::internal::base::error::ErrorKind;
use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;

use super::node::{Node, eventually, pattern};

const LANES: u64 = 3;
const BYTES: usize = 6 << 20;
const BLOCK: usize = 64 << 10;

fn node(memory: Vec<u8>) -> Node {
    Node::new(&[("WEIR_SAME_HOST", "off"), ("WEIR_LANES", "3")], memory)
}

/// Lanes are dialled by the first large transfer.
fn open_lanes(initiator: &Node, target: &Node, name: &str) {
    eventually("every lane", || {
        assert_eq!(initiator.transfer(name, Op::Write, &initiator.blocks(target, BLOCK)), Ok(()));
        initiator.counter("stream.connections") == LANES
    });
}

/// Passes connections on, and keeps both ends of each.
struct Relay {
    name: String,
    ends: Arc<Mutex<Vec<Arc<Ends>>>>,
}

struct Ends {
    sockets: [TcpStream; 2],
    /// While it is held, nothing passes towards the target.
    gate: Mutex<()>,
    passed: Mutex<usize>,
}

impl std::io::Write for &Ends {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        drop(self.gate.lock());
        (&self.sockets[1]).write(bytes).inspect(|bytes| *self.passed.lock().unwrap() += bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Relay {
    fn to(target: &Node) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), target.engine.name().to_owned());
        let relay = Self { name: listener.local_addr().unwrap().to_string(), ends: Arc::default() };
        let all = relay.ends.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().take(100) {
                let Ok(far) = TcpStream::connect(&target) else { return };
                let (sockets, (gate, passed)) = ([near.unwrap(), far], Default::default());
                let ends = Arc::new(Ends { sockets, gate, passed });
                all.lock().unwrap().push(ends.clone());
                let back = ends.clone();
                std::thread::spawn(move || {
                    let _ = copy(&mut &back.sockets[1], &mut &back.sockets[0]);
                    let _ = back.sockets[0].shutdown(Shutdown::Write);
                });
                std::thread::spawn(move || {
                    let _ = copy(&mut &ends.sockets[0], &mut &*ends);
                    let _ = ends.sockets[1].shutdown(Shutdown::Write);
                });
            }
        });
        relay
    }

    /// The connections that have carried a part of a large write.
    fn lanes(&self) -> Vec<Arc<Ends>> {
        self.ends
            .lock()
            .unwrap()
            .iter()
            .filter(|ends| *ends.passed.lock().unwrap() >= 1 << 20)
            .cloned()
            .collect()
    }

    fn use_every_lane(&self, initiator: &Node, target: &Node) {
        eventually("bytes on every lane", || {
            open_lanes(initiator, target, &self.name);
            self.lanes().len() as u64 == LANES
        });
    }
}

#[test]
fn a_large_batch_takes_every_lane_and_outlives_the_loss_of_each() {
    let (mut initiator, mut target) = (node(pattern(1, BYTES)), node(vec![0; BYTES]));
    let relay = Relay::to(&target);
    relay.use_every_lane(&initiator, &target);
    initiator.memory().fill(0);
    let lanes = relay.lanes();
    let gates: Vec<_> = lanes.iter().map(|lane| lane.gate.lock()).collect();
    let read = initiator.start(&relay.name, Op::Read, &initiator.blocks(&target, BLOCK));
    lanes.iter().for_each(|lane| lane.sockets[0].shutdown(Shutdown::Both).unwrap());
    assert_eq!(initiator.finish(read), Ok(()));
    drop(gates);
    assert!(initiator.memory() == pattern(1, BYTES) && target.memory() == pattern(1, BYTES));
    initiator.engine.peers.remove_segment(&relay.name).unwrap();
    assert_eq!(initiator.counter("stream.connections") + initiator.counter("stream.credits_in_use"), 0);
}

#[test]
fn a_transfer_and_its_descriptors_count_once_however_they_are_cut() {
    let (initiator, target) = (node(pattern(1, BYTES)), node(vec![0; BYTES]));
    let name = target.engine.name();
    open_lanes(&initiator, &target, name);
    let counts = || {
        let peer = &initiator.engine.metrics().peers[name];
        let figures = &peer.links["tcp"];
        assert_eq!(peer.waiting_descriptors, 0);
        [figures.latency.count(), figures.descriptors, figures.read_bytes, figures.failed()]
    };
    let [transfers, descriptors, ..] = counts();
    assert_eq!(initiator.transfer(name, Op::Read, &initiator.blocks(&target, BYTES / 2)), Ok(()));
    assert_eq!(counts(), [transfers + 1, descriptors + 2, BYTES as u64, 0]);

    target.engine.registrar.unregister(&[target.address]).unwrap();
    initiator.transfer(name, Op::Read, &initiator.blocks(&target, BYTES / 2)).unwrap_err();
    assert_eq!(counts(), [transfers + 1, descriptors + 2, BYTES as u64, 2]);
}

#[test]
fn a_late_part_stays_out_of_memory_that_was_registered_again() {
    let (initiator, mut target) = (node(pattern(1, BYTES)), node(vec![0; BYTES]));
    let relay = Relay::to(&target);
    relay.use_every_lane(&initiator, &target);
    let (lanes, mut stalls) = (relay.lanes(), 0..);
    // If the stalled lane is the one that leads, no part moves, and the round shows nothing.
    loop {
        let gate = lanes[stalls.next().unwrap() % lanes.len()].gate.lock();
        let served = target.counter("tcp.served_bytes");
        let write = initiator.start(&relay.name, Op::Write, &initiator.blocks(&target, BLOCK));
        let _ = initiator.engine.batches.wait(write, Some(std::time::Duration::from_millis(200)));
        let has_begun = target.counter("tcp.served_bytes") > served;
        target.engine.registrar.unregister(&[target.address]).unwrap();
        target.memory().fill(0xee);
        // SAFETY: as in `Node::new`.
        unsafe {
            target.engine.registrar.register(vec![RegionSpec::host(target.address, BYTES as u64, "*", true)])
        }
        .unwrap();
        drop(gate);
        let result = initiator.finish(write);
        if has_begun {
            assert!(target.memory().iter().all(|&byte| byte == 0xee), "a late part landed");
            return assert_eq!(result.unwrap_err().kind(), ErrorKind::NotRegistered);
        }
    }
}

#[test]
fn a_fence_and_a_cancel_stop_every_lane() {
    let (writer, mut target) = (node(pattern(1, BYTES)), node(vec![0; BYTES]));
    let name = target.engine.name().to_owned();
    for is_fence in [false, true] {
        open_lanes(&writer, &target, &name);
        let written = writer.counter("tcp.write_bytes");
        let endless = writer.start(&name, Op::Write, &writer.blocks(&target, 1 << 20).repeat(100_000));
        eventually("the writes", || writer.counter("tcp.write_bytes") > written + 2 * BYTES as u64);
        if is_fence {
            target.engine.fence(writer.engine.name()).unwrap();
            target.memory().fill(0xee);
        } else {
            writer.engine.batches.cancel_peer(&name).unwrap();
            assert_eq!(writer.counter("descriptors.waiting"), 0);
        }
        let kind = if is_fence { ErrorKind::PeerLost } else { ErrorKind::Cancelled };
        assert_eq!(writer.finish(endless).unwrap_err().kind(), kind);
    }
    assert!(target.memory().iter().all(|&byte| byte == 0xee), "a write landed after the fence");
}
