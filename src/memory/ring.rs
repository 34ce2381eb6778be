//! GPU memory that Weir owns and shares with one peer, in slots that each carry one request's payload.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::{Device, SharedMemory};
use crate::wire::gpu_ring::SLOTS;

type Disposal = Box<dyn FnOnce(Box<dyn SharedMemory>) + Send + Sync>;

pub struct GpuRing {
    /// With what frees it, once no slot is in use.
    memory: Option<(Box<dyn SharedMemory>, Disposal)>,
    /// The GPU of this process that reaches it. The ring itself lies on the initiator's.
    device: Arc<dyn Device>,
    /// A bit for each slot.
    taken: AtomicU8,
}

/// One that was taken is free again when this is dropped.
pub struct Slot {
    pub ring: Arc<GpuRing>,
    pub number: u8,
}

impl GpuRing {
    /// Unmapping may wait for the GPU, so `release` gets the memory in the end, and can drop it elsewhere.
    pub fn new(
        device: &Arc<dyn Device>,
        memory: Box<dyn SharedMemory>,
        release: impl FnOnce(Box<dyn SharedMemory>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            memory: Some((memory, Box::new(release))),
            device: device.clone(),
            taken: AtomicU8::new(0),
        })
    }

    pub fn memory(&self) -> &dyn SharedMemory {
        &*self.memory.as_ref().expect("only `drop` takes it").0
    }

    pub fn slot_bytes(&self) -> usize {
        self.memory().bytes() / usize::from(SLOTS)
    }

    pub fn is_reached_by(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    pub(super) fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    pub fn is_full(&self) -> bool {
        self.taken.load(Acquire).trailing_ones() == u32::from(SLOTS)
    }

    /// For the initiator, which alone decides what each slot carries.
    pub fn take_slot(self: &Arc<Self>) -> Option<Arc<Slot>> {
        let take = |taken: u8| (taken.trailing_ones() < u32::from(SLOTS)).then(|| taken | (taken + 1));
        self.slot(self.taken.fetch_update(AcqRel, Acquire, take).ok()?.trailing_ones() as u8)
    }

    /// For the target: the slot that a request names, if there is one.
    pub fn slot(self: &Arc<Self>, number: u8) -> Option<Arc<Slot>> {
        (number < SLOTS).then(|| Arc::new(Slot { ring: self.clone(), number }))
    }
}

impl Drop for GpuRing {
    fn drop(&mut self) {
        self.memory.take().into_iter().for_each(|(memory, release)| release(memory));
    }
}

impl Slot {
    pub(super) fn address(&self) -> u64 {
        assert!(self.number < SLOTS, "a slot lies in its ring");
        self.ring.memory().range().start + (usize::from(self.number) * self.ring.slot_bytes()) as u64
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ring.taken.fetch_and(!(1 << self.number), Release);
    }
}
