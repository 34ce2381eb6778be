//! The copier's joining of orders, on a device that only notes its calls.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Instant;

use super::copier::Copier;
use crate::base::counters::Counters;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::sync::lock;
use crate::memory::{Device, DeviceCopy, Direction, PinnedMemory};

const BAD: u64 = 13;

struct Noting {
    has_kernel: bool,
    /// Each call's device addresses.
    calls: Sender<Vec<u64>>,
    /// Holding it holds a call up.
    gate: Mutex<()>,
}

// SAFETY: it touches no memory, and gives none.
unsafe impl Device for Noting {
    fn name(&self) -> &str {
        "cuda:0"
    }

    unsafe fn copy(&self, _: Direction, copies: &[DeviceCopy]) -> Result<()> {
        self.calls.send(copies.iter().map(|copy| copy.device).collect()).unwrap();
        drop(lock(&self.gate));
        if copies.iter().any(|copy| copy.device == BAD) { Err(error!(Device, "it is bad")) } else { Ok(()) }
    }

    fn has_kernel(&self) -> bool {
        self.has_kernel
    }

    fn allocate_pinned(self: Arc<Self>, _: usize) -> Result<Box<dyn PinnedMemory>> {
        unreachable!("a copier takes no block")
    }
}

/// Queues an order for each address while the device is busy. Gives the calls that follow, and each order's failure.
fn queue(has_kernel: bool, addresses: &[u64], expired: u64) -> (Vec<Vec<u64>>, Vec<Option<ErrorKind>>) {
    let (calls, noted) = channel();
    let device = Arc::new(Noting { has_kernel, calls, gate: Mutex::default() });
    let copier = Copier::new(Direction::ToDevice, Counters::default());
    let order = |address| {
        let lists = vec![(device.clone() as _, vec![DeviceCopy { device: address, host: 0, bytes: 1 }])];
        // SAFETY: the device touches no memory.
        unsafe {
            copier.order_work(
                super::Work::across(lists),
                (address == expired).then(Instant::now),
                Waker::noop(),
            )
        }
        .unwrap()
    };
    let gate = lock(&device.gate);
    order(u64::MAX);
    noted.recv().unwrap();
    let orders = Vec::from_iter(addresses.iter().copied().map(order));
    drop(gate);
    copier.stop();
    let failure = |&order: &u64| copier.result(order).unwrap().err().map(|why| why.kind());
    (noted.try_iter().collect(), orders.iter().map(failure).collect())
}

#[test]
fn a_kernel_takes_up_to_32_queued_orders_at_once() {
    let addresses = Vec::from_iter(100..140);
    assert_eq!(
        queue(true, &addresses, 0),
        (vec![addresses[..32].into(), addresses[32..].into()], vec![None; 40])
    );
    assert_eq!(queue(false, &[1, 2], 0).0, [[1], [2]]);
}

#[test]
fn a_bad_order_fails_alone() {
    let (calls, failures) = queue(true, &[1, BAD, 2], 0);
    assert_eq!(calls, [vec![1, BAD, 2], vec![1], vec![BAD], vec![2]]);
    assert_eq!(failures, [None, Some(ErrorKind::Device), None]);
}

#[test]
fn an_expired_order_is_not_copied_with_the_others() {
    assert_eq!(
        queue(true, &[1, 2, 3], 2),
        (vec![vec![1], vec![3]], vec![None, Some(ErrorKind::Stale), None])
    );
}
