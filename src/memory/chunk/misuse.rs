//! Safe calls that would reach memory which is not the chunk's, or not yet. Each must panic or fail first.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::Chunk;
use crate::base::counters::Counters;
use crate::base::error::{ErrorKind, Result};
use crate::memory::*;

/// Its copies touch nothing.
struct Idle;

// SAFETY: it owns the allocation.
unsafe impl PinnedMemory for Vec<u8> {
    fn address(&self) -> u64 {
        self.as_ptr() as u64
    }
}

// SAFETY: it copies nothing, and allocates all the bytes.
unsafe impl Device for Idle {
    fn name(&self) -> &str {
        "idle:0"
    }

    unsafe fn copy(&self, _: Direction, _: &[DeviceCopy]) -> Result<()> {
        Ok(())
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        Ok(Box::new(vec![0; bytes]))
    }
}

fn staging_handle() -> StagingHandle {
    StagingHandle::new(Staging::new(2 * BLOCK_BYTES, &Counters::default()), Waker::noop().clone())
}

/// Four bytes of constants.
fn constants(is_registered: bool) -> (Bindings, Binding, u64) {
    let (start, mut bindings) = (b"weir".as_ptr() as u64, Bindings::default());
    // SAFETY: it is mapped for good. If it is loose, it is only read.
    let lent = unsafe { Lent::new(RegionSpec::host(start, 4, "*", true)) };
    let binding = if is_registered {
        let table = RegionTable::default();
        table.insert(&table.prepare(vec![lent]).unwrap()).unwrap();
        table.binder().bind(&mut bindings, start, 4).unwrap()
    } else {
        bindings.bind_loose(lent).unwrap()
    };
    (bindings, binding, start)
}

fn add_device_memory(chunk: &mut Chunk) {
    add_memory_of(Arc::new(Idle), chunk);
}

fn add_memory_of(device: Arc<dyn Device>, chunk: &mut Chunk) {
    let spec = RegionSpec { device: Some(device), ..RegionSpec::host(1, 8, "*", true) };
    let mut bindings = Bindings::default();
    // SAFETY: the device touches nothing.
    let binding = bindings.bind_loose(unsafe { Lent::new(spec) }).unwrap();
    assert!(chunk.add(0, &bindings, binding, 1, 8));
}

#[test]
fn adding_what_was_not_bound() {
    for (bindings, binding, start) in [false, true].map(constants) {
        let add = |address, bytes| {
            let add = || Chunk::default().add(0, &bindings, binding, address, bytes);
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(add)).ok()
        };
        assert_eq!(add(start, 4), Some(true));
        assert_eq!([add(start - 8, 4), add(start - 1, 2), add(start + 1, 4), add(start + 4, 1)], [None; 4]);
    }
}

#[test]
#[should_panic = "only writable memory"]
fn filling_read_only_memory() {
    let ((bindings, binding, start), mut chunk) = (constants(true), Chunk::default());
    assert!(chunk.add(0, &bindings, binding, start, 4));
    chunk.fill(b"WEIR");
}

#[test]
#[should_panic = "no more than it has"]
fn moving_past_the_end() {
    Chunk::default().advance(1);
}

#[test]
#[should_panic = "built before it is staged"]
fn adding_once_the_block_is_chosen() {
    let mut chunk = Chunk::default();
    add_device_memory(&mut chunk);
    assert!(chunk.make_room(&staging_handle()));
    add_device_memory(&mut chunk);
}

fn being_loaded() -> Chunk {
    let mut chunk = Chunk::default();
    add_device_memory(&mut chunk);
    assert!(chunk.load(&staging_handle()).is_pending());
    chunk
}

#[test]
#[should_panic = "loaded before it is set aside"]
fn letting_go_during_a_copy() {
    being_loaded().set_aside();
}

#[test]
#[should_panic = "staged before it moves"]
fn moving_during_a_copy() {
    being_loaded().drain(&mut [0; 8]);
}

// SAFETY: the device touches nothing.
unsafe impl SharedMemory for Idle {
    fn range(&self) -> std::ops::Range<u64> {
        64..128
    }

    fn export(&self) -> Result<std::os::fd::OwnedFd> {
        unreachable!("it has no peer")
    }
}

/// Its slot has 16 bytes, and it fills them.
fn filling_a_slot() -> (Chunk, Arc<dyn Device>) {
    let (mut chunk, device): (_, Arc<dyn Device>) = (Chunk::default(), Arc::new(Idle));
    chunk.go_through(GpuRing::new(&device, Box::new(Idle), drop).slot(3).unwrap());
    chunk.add_discarded(8);
    add_memory_of(device.clone(), &mut chunk);
    assert!(chunk.suits_its_slot() && chunk.remaining() == 0);
    (chunk, device)
}

#[test]
fn storing_from_a_slot_too_late() {
    let (mut chunk, staging_handle) = (filling_a_slot().0, staging_handle());
    assert!(chunk.make_room(&staging_handle));
    chunk.store_only_before(Instant::now());
    while chunk.store(&staging_handle).is_pending() {
        std::thread::yield_now();
    }
    assert_eq!(chunk.store(&staging_handle).map_err(|why| why.kind()), Poll::Ready(Err(ErrorKind::Stale)));
}

#[test]
#[should_panic = "a chunk suits its slot"]
fn copying_past_the_end_of_a_slot() {
    let (mut chunk, device) = filling_a_slot();
    add_memory_of(device, &mut chunk);
    assert!(!chunk.suits_its_slot(), "it has been found to fit");
    let _ = chunk.store(&staging_handle());
}

#[test]
#[should_panic = "staged before it moves"]
fn giving_a_slot_to_a_pipe() {
    filling_a_slot().0.vectors(&mut Vec::new(), usize::MAX);
}
