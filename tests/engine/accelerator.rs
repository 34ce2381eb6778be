//! Stands in for an accelerator. Its addresses are not mapped, so touching one crashes the test.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::memory::{Device, DeviceCopy, Direction, DmaBuf, Exposure, PinnedMemory, RegionSpec};

use super::node::Node;

/// Far from all mappings, and low enough that a NIC's double can map pages there.
pub const DEVICE_START: u64 = 1 << 38;

#[derive(Default)]
pub struct Accelerator {
    /// Holding the lock holds the copies up.
    pub memory: Mutex<Vec<u8>>,
    /// The same, for copies from the device alone.
    pub loads: Mutex<()>,
    /// Those that have begun.
    pub calls: AtomicUsize,
    pub pins_to_refuse: AtomicUsize,
    /// The next copy to the device has a bit flipped.
    pub damages_a_store: AtomicBool,
    pub has_kernel: bool,
    /// What it shows a NIC.
    pub pages: Option<DmaBuf>,
}

struct Pinned {
    address: u64,
    _memory: Vec<u8>,
}

impl Accelerator {
    pub fn holding(memory: Vec<u8>) -> Self {
        Self { memory: memory.into(), ..Self::default() }
    }

    pub fn register_with(self: &Arc<Self>, node: &Node) {
        let host = RegionSpec::host(DEVICE_START, self.memory.lock().unwrap().len() as u64, "npu:0", true);
        // SAFETY: the range is reached only through the device.
        unsafe { node.engine.registrar.register(vec![RegionSpec { device: Some(self.clone()), ..host }]) }
            .unwrap();
    }
}

// SAFETY: it owns the allocation.
unsafe impl PinnedMemory for Pinned {
    fn address(&self) -> u64 {
        self.address
    }
}

// SAFETY: it copies on the caller's thread, and allocates all the bytes.
unsafe impl Device for Accelerator {
    fn name(&self) -> &str {
        "npu:0"
    }

    unsafe fn copy(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        self.calls.fetch_add(1, SeqCst);
        let _load = (direction == Direction::FromDevice).then(|| self.loads.lock());
        let mut memory = self.memory.lock().unwrap();
        for &DeviceCopy { device, host, bytes } in copies {
            let device = &mut memory[(device - DEVICE_START) as usize..][..bytes];
            // SAFETY: the caller's contract.
            let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, bytes) };
            if direction == Direction::ToDevice {
                device.copy_from_slice(host);
                device[0] ^= u8::from(self.damages_a_store.swap(false, SeqCst));
            } else {
                host.copy_from_slice(device)
            }
        }
        Ok(())
    }

    fn has_kernel(&self) -> bool {
        self.has_kernel
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        if self.pins_to_refuse.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            return Err(Error::new(ErrorKind::Device, "no pinned memory is left"));
        }
        let mut memory = vec![0; bytes];
        Ok(Box::new(Pinned { address: memory.as_mut_ptr() as u64, _memory: memory }))
    }

    fn expose(&self, _: u64, _: u64) -> Option<Exposure> {
        let DmaBuf { fd, offset } = self.pages.as_ref()?;
        Some(Exposure { dmabuf: Some(DmaBuf { fd: fd.try_clone().unwrap(), offset: *offset }) })
    }
}
