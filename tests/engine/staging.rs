//! Staging with a device whose copies can be held up, on each side of each link that needs no NIC.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use weir::internal::base::error::ErrorKind;
use weir::internal::engine::Span;
use weir::internal::wire::Op;

use super::accelerator::{Accelerator, DEVICE_START};
use super::node::{Node, eventually, pattern};
use super::{shm, tcp};

const BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Initiator {
    Owner,
    Host,
    /// The owner, with itself as the peer.
    Alone,
}

/// An engine with a device, and one with as much host memory.
struct Scene {
    device: Arc<Accelerator>,
    owner: Node,
    host: Node,
    initiator: Initiator,
    to_device: bool,
}

impl Scene {
    fn ends(&self) -> (&Node, &Node) {
        match self.initiator {
            Initiator::Owner => (&self.owner, &self.host),
            Initiator::Host => (&self.host, &self.owner),
            Initiator::Alone => (&self.owner, &self.owner),
        }
    }

    fn start(&self) -> u64 {
        let ((initiator, target), by_host) = (self.ends(), self.initiator == Initiator::Host);
        let host = if by_host { initiator } else { target }.address;
        let (local, remote) = if by_host { (host, DEVICE_START) } else { (DEVICE_START, host) };
        let span = |at| Span { local: local + at, remote: remote + at, length: 4096 };
        let spans: Vec<_> = (0..BYTES as u64).step_by(4096).map(span).collect();
        initiator.start(
            target.engine.name(),
            if self.to_device == by_host { Op::Write } else { Op::Read },
            &spans,
        )
    }

    fn await_first_copy(&self) {
        eventually("a device copy", || self.device.calls.load(SeqCst) > 0);
    }

    fn check_arrived(&mut self) {
        let node = if self.initiator == Initiator::Alone { &mut self.owner } else { &mut self.host };
        let expected = pattern(if self.to_device { 1 } else { 2 }, BYTES);
        assert!(node.memory() == expected && *self.device.memory.lock().unwrap() == expected);
    }

    /// `fence` must wait for the copy that is under way, and none may follow it.
    fn check_fence(&self, fence: impl FnOnce(u64) + Send) {
        let held = self.device.memory.lock().unwrap();
        let batch = self.start();
        self.await_first_copy();
        std::thread::scope(|scope| {
            let fencing = scope.spawn(move || fence(batch));
            std::thread::sleep(Duration::from_millis(30));
            let has_returned = fencing.is_finished();
            drop(held);
            assert!(!has_returned, "the fence did not wait for the device");
        });
        let calls = self.device.calls.load(SeqCst);
        let _ = self.ends().0.finish(batch);
        eventually("the blocks to come back", || self.owner.counter("staging.credits_in_use") == 0);
        assert_eq!(self.device.calls.load(SeqCst), calls, "a copy began after the fence");
    }
}

fn in_every_scene(case: impl Fn(&mut Scene)) {
    let sides = [Initiator::Owner, Initiator::Host];
    let links = [tcp as fn(_) -> _, shm].into_iter().flat_map(|node| sides.map(|side| (node, side)));
    for (node, initiator) in links.chain([(shm as fn(_) -> _, Initiator::Alone)]) {
        for to_device in [true, false] {
            println!("{initiator:?} initiates, to the device: {to_device}");
            let device = Arc::new(Accelerator::holding(pattern(2, BYTES)));
            let (owner, host) = (node(pattern(1, BYTES)), node(pattern(1, BYTES)));
            device.register_with(&owner);
            case(&mut Scene { device, owner, host, initiator, to_device });
        }
    }
}

#[test]
fn nothing_completes_before_its_copy_and_the_link_goes_on_meanwhile() {
    in_every_scene(|scene| {
        let held = scene.device.memory.lock().unwrap();
        let batch = scene.start();
        scene.await_first_copy();
        if scene.initiator != Initiator::Alone {
            eventually("the next blocks", || scene.owner.counter("staging.bytes") >= 3 << 20);
        }
        let (initiator, _) = scene.ends();
        let early = initiator.engine.batches.wait(batch, Some(Duration::from_millis(20)));
        let completed = initiator.counter("descriptors.completed");
        drop(held);
        assert_eq!((early.map_err(|why| why.kind()), completed), (Err(ErrorKind::StillRunning), 0));
        assert_eq!(initiator.finish(batch), Ok(()));
        scene.check_arrived();
    });
}

#[test]
fn a_slow_device_holds_up_no_other_peer() {
    in_every_scene(|scene| {
        let held = scene.device.memory.lock().unwrap();
        scene.start();
        scene.await_first_copy();
        let other = shm(vec![0; 4096]);
        let spans = other.blocks(&scene.owner, 4096);
        let back = [Span { local: scene.owner.address, remote: other.address, length: 4096 }];
        let results = [
            other.transfer(scene.owner.engine.name(), Op::Read, &spans),
            scene.owner.transfer(other.engine.name(), Op::Write, &back),
        ];
        drop(held);
        assert_eq!(results, [Ok(()), Ok(())]);
    });
}

#[test]
fn unregistering_fences_device_copies() {
    in_every_scene(|scene| {
        scene.check_fence(|_| scene.owner.engine.registrar.unregister(&[DEVICE_START]).unwrap())
    });
}

#[test]
fn cancelling_fences_the_initiators_device_copies() {
    in_every_scene(|scene| {
        if scene.initiator != Initiator::Host {
            scene.check_fence(|batch| scene.owner.engine.batches.cancel(batch).unwrap());
        }
    });
}

#[test]
fn a_block_that_cannot_be_pinned_fails_its_work_and_the_next_call_works() {
    in_every_scene(|scene| {
        scene.device.pins_to_refuse.store(1, SeqCst);
        assert_eq!(scene.ends().0.finish(scene.start()).unwrap_err().kind(), ErrorKind::Device);
        assert_eq!(scene.ends().0.finish(scene.start()), Ok(()));
        scene.check_arrived();
    });
}
