//! Memory regions.

use std::ffi::c_void;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::device::Device;
use super::library::created;
use super::{abi, memlock};
use crate::base::error::{Error, Result, error};
use crate::link::rdma::nic::{MemoryRegion, NicInfo};
use crate::memory::DmaBuf;

/// The waits between attempts to deregister. They total 85 ms, because one unregister has a second
/// for all its MRs on all NICs.
const RETRY_WAITS_MS: [u64; 4] = [1, 4, 16, 64];

pub struct VerbsMemoryRegion {
    context: Arc<Context>,
    raw: *mut abi::Mr,
    local_key: u32,
    remote_key: u32,
}

// SAFETY: any thread may deregister a region.
unsafe impl Send for VerbsMemoryRegion {}
// SAFETY: the pointer is used only through `&mut self`.
unsafe impl Sync for VerbsMemoryRegion {}

impl VerbsMemoryRegion {
    /// # Safety
    /// Until the region is dropped, the NIC may read and write the range at any time.
    pub unsafe fn register(
        device: &Device,
        dmabuf: Option<&DmaBuf>,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Self> {
        let context = &device.context;
        let mut access = abi::IBV_ACCESS_LOCAL_WRITE;
        if remote {
            access |= abi::IBV_ACCESS_REMOTE_READ | abi::IBV_ACCESS_REMOTE_WRITE;
        }
        let (start, bytes) = (address as *mut c_void, length as usize);
        let relaxed = if device.options.relaxed_ordering { abi::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        // SAFETY: the domain is alive, the kernel checks the range, and the caller lends it to the NIC.
        let raw = created(unsafe {
            match (dmabuf, context.verbs.ibv_reg_dmabuf_mr, context.verbs.ibv_reg_mr_iova2) {
                (Some(DmaBuf { fd, offset }), Some(register), _) => {
                    register(context.domain(), *offset, bytes, address, fd.as_raw_fd(), access | relaxed)
                }
                (Some(_), None, _) => return Err(error!(Device, "dmabuf needs rdma-core 34 or later")),
                // Only this entry point drops the flag where the kernel does not know it.
                (None, _, Some(register)) if relaxed != 0 => {
                    register(context.domain(), start, bytes, address, access | relaxed)
                }
                _ => (context.verbs.ibv_reg_mr)(context.domain(), start, bytes, access),
            }
        })
        .map_err(|cause| failure(device, address, length, &cause))?;
        // SAFETY: the region was just made.
        let (local_key, remote_key) = unsafe { ((*raw).lkey, (*raw).rkey) };
        Ok(Self { context: context.clone(), raw, local_key, remote_key })
    }
}

fn failure(device: &Device, address: u64, length: u64, cause: &io::Error) -> Error {
    let NicInfo { name, region_max_bytes, .. } = &device.info;
    let advice = if length > *region_max_bytes {
        format!("a region holds at most {region_max_bytes} bytes; ")
    } else if cause.raw_os_error() == Some(libc::EFAULT) {
        "the range must be mapped and readable, and device memory needs a peer-memory driver; ".into()
    } else {
        String::new()
    };
    let limit = memlock::explain(cause);
    error!(Device, "{name} cannot pin {length} bytes at {address:#x}: {cause}; {advice}{limit}")
}

// SAFETY: the keys are the region's, and both ways to its end deregister it.
unsafe impl MemoryRegion for VerbsMemoryRegion {
    fn local_key(&self) -> u32 {
        self.local_key
    }

    fn remote_key(&self) -> u32 {
        self.remote_key
    }

    fn release(mut self: Box<Self>) -> Result<()> {
        self.deregister()
    }
}

impl VerbsMemoryRegion {
    /// Only the first call does anything.
    fn deregister(&mut self) -> Result<()> {
        let (name, key, raw) = (&self.context.name, self.remote_key, std::mem::take(&mut self.raw));
        if raw.is_null() {
            return Ok(());
        }
        // SAFETY: the region is ours, a failed call leaves it valid, and none follows a success.
        let code = || unsafe { (self.context.verbs.ibv_dereg_mr)(raw) };
        let deregister = || self.context.sentinel().check_freed(code(), Duration::ZERO);
        let outcome = retry(deregister, |cause, wait| {
            log::error!(
                "{name}: cannot deregister the region with key {key:#x}, and will try again: {cause}"
            );
            std::thread::sleep(wait);
        });
        outcome
            .or_else(|cause| self.context.check_freed(cause.raw_os_error().unwrap_or(libc::EINVAL)))
            .map_err(|cause| {
                error!(
                    Device,
                    "{name} did not let go of the region with key {key:#x}: {cause}; do not reuse its pages"
                )
            })
    }
}

impl Drop for VerbsMemoryRegion {
    fn drop(&mut self) {
        self.deregister().unwrap_or_else(|why| log::error!("{why}"));
    }
}

fn retry(
    mut attempt: impl FnMut() -> io::Result<()>,
    mut pause: impl FnMut(io::Error, Duration),
) -> io::Result<()> {
    for wait_ms in RETRY_WAITS_MS {
        match attempt() {
            Ok(()) => return Ok(()),
            Err(cause) => pause(cause, Duration::from_millis(wait_ms)),
        }
    }
    attempt()
}

#[cfg(test)]
mod tests {
    use super::super::library::check;
    use super::*;

    /// Whether it succeeded, and after how many attempts.
    fn run(failures: usize) -> (bool, usize) {
        let mut attempts = 0;
        let attempt = || {
            attempts += 1;
            check(if attempts > failures { 0 } else { libc::EBUSY })
        };
        (retry(attempt, |_, _| {}).is_ok(), attempts)
    }

    #[test]
    fn deregistering_is_retried_until_it_works_but_not_for_ever() {
        assert_eq!([run(0), run(2), run(4), run(usize::MAX)], [(true, 1), (true, 3), (true, 5), (false, 5)]);
    }
}
