//! NVIDIA GPUs, through the driver API.

mod calls;
mod choices;
mod copy_stream;
mod copying;
mod exposing;
mod kernel;
mod pinned;
mod ranges;
mod sharing;
mod trial;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

pub use choices::{Choice, Outcome};
use copying::Copying;
pub use ranges::is_pinned;

use super::cuda_api::driver::{DRIVER, Driver};
use super::cuda_api::{Context, Stream, StreamName, stalls};
use super::ring_trial::{RingTrial, Times};
use super::{Device, DeviceCopy, Direction, Exposure, Move, PinnedMemory, SharedMemory};
use crate::base::counters::Counters;
use crate::base::error::{Result, error};
use crate::base::settings::{KernelUse, Settings};
use crate::base::sync::lock;

/// The GPUs that an engine has met, by ordinal.
#[derive(Default)]
pub struct Gpus(Mutex<BTreeMap<c_int, Arc<Gpu>>>);

impl Gpus {
    pub fn locate(&self, driver: &'static Driver, address: u64) -> Result<Option<Arc<dyn Device>>> {
        let Some(ordinal) = driver.ordinal_of(address)? else { return Ok(None) };
        Ok(Some(self.of_ordinal(driver, ordinal)?))
    }

    /// # Safety
    /// As for `Stream::named`.
    pub unsafe fn stream(&self, name: StreamName) -> Result<Stream> {
        // SAFETY: the same contract.
        unsafe {
            Stream::named(name, |driver, ordinal| Ok(self.of_ordinal(driver, ordinal)?.context.clone()))
        }
    }

    /// `None` once they have been cleared.
    pub fn device_of(&self, stream: &Stream) -> Option<Arc<dyn Device>> {
        Some(lock(&self.0).values().find(|gpu| gpu.context.device == stream.gpu())?.clone())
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
        gpus.iter().try_for_each(|gpu| gpu.flush_nic_writes())
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// Runs every trial on a GPU, as an engine with these settings would. The caller has started CUDA.
pub fn try_gpu(ordinal: u16, settings: &Settings) -> Result<Vec<Choice>> {
    let driver = DRIVER.get().ok_or_else(|| error!(Device, "this process has no CUDA driver loaded"))?;
    let gpu = Arc::new(Gpu::open(driver, ordinal.into())?);
    gpu.prepare(settings, &Counters::default());
    // An engine tries each ring with its peer. This has none, so it plays both sides.
    let ring = match settings.gpu_ring {
        KernelUse::Off => Err(error!(Unsupported, "WEIR_GPU_RING is off")),
        wish => RingTrial::run_alone(&(gpu.clone() as _))
            .and_then(|rounds| Times::judge(&rounds, wish == KernelUse::On)),
    };
    let mut choices = vec![Choice::after("GPU ring", ring).logged(gpu.name())];
    // Only now, because the kernel may have failed in the ring's trial.
    choices.extend(gpu.copying.choice().cloned());
    Ok(choices)
}

struct Gpu {
    context: Arc<Context>,
    copying: Copying,
}

impl Gpu {
    fn open(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        let context = Arc::new(Context::retain(driver, ordinal)?);
        Ok(Self { copying: Copying::new(context.clone()), context })
    }
}

// SAFETY: `copy` waits for the runtime, and `allocate_pinned` asks it for all the bytes.
unsafe impl Device for Gpu {
    fn name(&self) -> &str {
        &self.context.name
    }

    fn pci_address(&self) -> Option<String> {
        let mut text = [0u8; 32];
        // SAFETY: the driver writes at most the length that it is given.
        let code = unsafe {
            self.context.driver.cuDeviceGetPCIBusId?(
                text.as_mut_ptr().cast(),
                text.len() as c_int,
                self.context.device,
            )
        };
        Some(CStr::from_bytes_until_nul(&text).ok().filter(|_| code == 0)?.to_str().ok()?.to_owned())
    }

    unsafe fn copy(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        let _call = stalls::Call::begin();
        // SAFETY: the caller's contract.
        unsafe { self.copying.copy_and_wait(direction, copies) }
    }

    unsafe fn copy_within(&self, moves: &[Move], mapped: Range<u64>) -> Result<()> {
        let _call = stalls::Call::begin();
        // SAFETY: the caller's contract.
        unsafe { self.copying.move_and_wait(moves, mapped) }
    }

    fn prepare(&self, settings: &Settings, counters: &Counters) {
        self.copying.try_kernel(settings.gpu_kernel, counters);
    }

    fn has_kernel(&self) -> bool {
        self.copying.kernel_crosses_bus()
    }

    fn can_share(&self) -> bool {
        true
    }

    fn map_shared(&self, bytes: usize, exported: Option<BorrowedFd<'_>>) -> Result<Box<dyn SharedMemory>> {
        sharing::map(&self.copying, bytes, exported)
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        let _call = stalls::Call::begin();
        pinned::allocate(self.context.clone(), bytes)
    }

    fn default_stream(&self) -> Option<Stream> {
        Some(Stream::default_of(self.context.clone()))
    }

    fn needs_flush(&self) -> bool {
        exposing::flush_call(&self.context).is_some()
    }

    fn flush_nic_writes(&self) -> Result<()> {
        exposing::flush_writes(&self.context)
    }

    fn expose(&self, start: u64, length: u64) -> Option<Exposure> {
        exposing::expose_range(&self.context, start, length)
    }
}
