//! Asks the runtimes where an address lies.
//!
//! A process can hold a device address only once it has loaded that device's runtime, so Weir never
//! loads or starts one itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Device;
use super::ascend::{ACL, Npus};
use super::cuda::{Gpus, is_pinned};
use super::cuda_api::driver::DRIVER;
use super::cuda_api::{Stream, StreamName};
use crate::base::error::Result;
use crate::base::sys;

pub struct Locator {
    gpus: Gpus,
    npus: Npus,
    has_met_gpu: AtomicBool,
}

impl Locator {
    /// Takes note of the calling thread's Ascend context. `timeout` bounds a wait for a device.
    pub fn new(timeout: Duration) -> Self {
        let npus = Npus::new(timeout);
        ACL.get().and_then(|acl| npus.learn_context(acl));
        Self { gpus: Gpus::default(), npus, has_met_gpu: false.into() }
    }

    /// Gives, for the calling thread, a way from an address to its device, or to `None` for the host.
    pub fn survey(&self) -> impl Fn(u64) -> Result<Option<Arc<dyn Device>>> {
        let (driver, acl) = (DRIVER.get(), ACL.get().map(|acl| (acl, self.npus.learn_context(acl))));
        move |address| {
            let on_npu = || acl.map_or(Ok(None), |(acl, context)| self.npus.locate(acl, context, address));
            let found = match driver.map_or(Ok(None), |driver| self.gpus.locate(driver, address)) {
                Ok(None) => on_npu(),
                Err(why) => on_npu()?.map(Some).ok_or(why),
                found => {
                    self.has_met_gpu.store(true, Relaxed);
                    found
                }
            };
            // A runtime that cannot answer must not stop host memory.
            found.or_else(|why| if sys::is_readable(address) { Ok(None) } else { Err(why) })
        }
    }

    /// If not, the engine has no work in GPU memory.
    #[inline]
    pub fn has_met_gpu(&self) -> bool {
        self.has_met_gpu.load(Relaxed)
    }

    /// Gives a way to tell whether a GPU reaches a range of host memory, given by its start and its length.
    pub fn pins(&self) -> impl Fn(u64, u64) -> bool {
        let driver = DRIVER.get();
        move |start, length| driver.is_some_and(|driver| is_pinned(driver, start, length))
    }

    /// # Safety
    /// The stream is live for as long as the result is used, which is on this thread alone.
    pub unsafe fn stream(&self, name: StreamName) -> Result<Stream> {
        // SAFETY: the same contract.
        unsafe { self.gpus.stream(name) }
    }

    /// The GPU of a stream that it has given, until it is cleared.
    pub fn device_of(&self, stream: &Stream) -> Option<Arc<dyn Device>> {
        self.gpus.device_of(stream)
    }

    /// On every GPU that it has met.
    pub fn flush_nic_writes(&self) -> Result<()> {
        self.gpus.flush_nic_writes()
    }

    /// Lets go of the devices.
    pub fn clear(&self) {
        self.gpus.clear();
        self.npus.clear();
    }
}
