//! NVIDIA GPUs, through the driver API.

mod calls;
mod choices;
mod copy_stream;
mod copying;
mod driver;
mod exposing;
mod kernel;
mod pinned;
mod ranges;
mod sharing;
mod stalls;
mod trial;
mod waiting;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

pub use choices::{Choice, Outcome, try_gpu};
use copying::Copying;
pub use driver::DRIVER;
use driver::{CAPTURE_MODE_RELAXED, Driver, Handle};
pub use ranges::is_pinned;
pub use stalls::{Turn, does_a_stream_wait, oldest_call};
pub use waiting::{Event, Stream, StreamName};

use super::{Device, DeviceCopy, Direction, Exposure, Move, PinnedMemory, SharedMemory};
use crate::base::counters::Counters;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::base::sync::lock;

/// The GPUs that an engine has met, by ordinal.
#[derive(Default)]
pub struct Gpus(Mutex<BTreeMap<c_int, Arc<Gpu>>>);

impl Gpus {
    pub fn locate(&self, driver: &'static Driver, address: u64) -> Result<Option<Arc<dyn Device>>> {
        let Some(ordinal) = driver.ordinal_of(address)? else { return Ok(None) };
        Ok(Some(self.of_ordinal(driver, ordinal)?))
    }

    fn of_ordinal(&self, driver: &'static Driver, ordinal: c_int) -> Result<Arc<Gpu>> {
        let mut gpus = lock(&self.0);
        if let std::collections::btree_map::Entry::Vacant(place) = gpus.entry(ordinal) {
            place.insert(Arc::new(Gpu::open(driver, ordinal)?));
        }
        Ok(gpus[&ordinal].clone())
    }

    pub fn flush_nic_writes(&self) -> Result<()> {
        let gpus = Vec::from_iter(lock(&self.0).values().cloned());
        gpus.iter().try_for_each(|gpu| gpu.flush_writes())
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

struct Gpu {
    driver: &'static Driver,
    name: String,
    device: c_int,
    /// The primary one. It reaches the memory of any context, and stays while we retain it.
    context: Handle,
    copying: Copying,
    /// By subject.
    choices: Mutex<BTreeMap<&'static str, Choice>>,
}

impl Gpu {
    fn open(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        let (mut device, mut context) = (0, 0);
        // SAFETY: the results outlive the calls.
        unsafe {
            driver.check("cuDeviceGet", (driver.cuDeviceGet)(&mut device, ordinal))?;
            driver
                .check("cuDevicePrimaryCtxRetain", (driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
        }
        Ok(Self {
            driver,
            name: format!("cuda:{ordinal}"),
            device,
            context,
            copying: Copying::default(),
            choices: Mutex::default(),
        })
    }

    fn in_context<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let (driver, mut mode) = (self.driver, CAPTURE_MODE_RELAXED);
        // SAFETY: the context is retained, and the thread gets its own context and mode back.
        let result = unsafe {
            driver.check("cuCtxPushCurrent", (driver.cuCtxPushCurrent_v2)(self.context)).and_then(|()| {
                // In the default mode, waiting for a stream spoils a graph that another thread is capturing.
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                let result = work(driver);
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                (driver.cuCtxPopCurrent_v2)(&mut 0);
                result
            })
        };
        result.map_err(|why| why.context(&self.name))
    }
}

// SAFETY: `copy` waits for the runtime, and `allocate_pinned` asks it for all the bytes.
unsafe impl Device for Gpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn pci_address(&self) -> Option<String> {
        let mut text = [0u8; 32];
        // SAFETY: the driver writes at most the length that it is given.
        let code = unsafe {
            self.driver.cuDeviceGetPCIBusId?(text.as_mut_ptr().cast(), text.len() as c_int, self.device)
        };
        Some(CStr::from_bytes_until_nul(&text).ok().filter(|_| code == 0)?.to_str().ok()?.to_owned())
    }

    unsafe fn copy(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        let _call = stalls::Call::begin();
        // SAFETY: the caller's contract.
        unsafe { self.copy_and_wait(direction, copies) }
    }

    unsafe fn copy_within(&self, moves: &[Move], mapped: Range<u64>) -> Result<()> {
        let _call = stalls::Call::begin();
        // SAFETY: the caller's contract.
        unsafe { self.move_and_wait(moves, mapped) }
    }

    fn prepare(&self, settings: &Settings, counters: &Counters) {
        self.try_kernel(settings.gpu_kernel, counters);
    }

    fn has_kernel(&self) -> bool {
        self.kernel_crosses_bus()
    }

    fn can_share(&self) -> bool {
        true
    }

    fn map_shared(
        self: Arc<Self>,
        bytes: usize,
        exported: Option<BorrowedFd<'_>>,
    ) -> Result<Box<dyn SharedMemory>> {
        sharing::map(self, bytes, exported)
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        let _call = stalls::Call::begin();
        pinned::allocate(self, bytes)
    }

    fn default_stream(self: Arc<Self>) -> Option<Stream> {
        Some(Stream::default_of(self))
    }

    fn needs_flush(&self) -> bool {
        self.flush_call().is_some()
    }

    fn flush_nic_writes(&self) -> Result<()> {
        self.flush_writes()
    }

    fn expose(&self, start: u64, length: u64) -> Option<Exposure> {
        self.expose_range(start, length)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let copying = std::mem::take(&mut self.copying);
        let _ = self.in_context(|_| {
            drop(copying);
            Ok(())
        });
        // SAFETY: the context was retained once.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
