//! Finds a device, and owns its verbs context and protection domain.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::abi;
use super::library::{Verbs, check, created, verbs};
use super::removal::Sentinel;
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{opening, random};

pub struct DeviceList {
    verbs: &'static Verbs,
    list: *mut *mut abi::Device,
    count: usize,
}

impl DeviceList {
    pub fn new() -> Result<Self> {
        let verbs = verbs()?;
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        let list = opening(|| created(unsafe { (verbs.ibv_get_device_list)(&mut count) }))
            .map_err(listing_failure)?;
        Ok(Self { verbs, list, count: count.max(0) as usize })
    }

    pub fn names(&self) -> Vec<String> {
        self.devices().map(|(name, _)| name).collect()
    }

    fn devices(&self) -> impl Iterator<Item = (String, *mut abi::Device)> {
        // SAFETY: the list holds `count` devices, each with a terminated name, until it is freed.
        (0..self.count).map(|index| unsafe {
            let device = *self.list.add(index);
            (CStr::from_ptr((self.verbs.ibv_get_device_name)(device)).to_string_lossy().into_owned(), device)
        })
    }

    fn find(&self, name: &str) -> Result<*mut abi::Device> {
        match self.devices().find(|(candidate, _)| candidate == name) {
            Some((_, device)) => Ok(device),
            None if self.count == 0 => Err(error!(
                Device,
                "there is no RDMA device here: load the NIC's driver and install its libibverbs provider; \
                 a container also needs /dev/infiniband"
            )),
            None => Err(error!(Device, "there is no such device: name one of {}", self.names().join(", "))),
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and an open device does not depend on it.
        unsafe { (self.verbs.ibv_free_device_list)(self.list) }
    }
}

fn listing_failure(cause: io::Error) -> Error {
    if cause.raw_os_error() == Some(libc::ENOSYS) {
        error!(Device, "the kernel offers no RDMA: load ib_uverbs and the NIC's driver, or use TCP")
    } else {
        error!(Device, "cannot list RDMA devices ({cause}): check access to /sys/class/infiniband_verbs")
    }
}

/// An open device, which its protection domains share.
struct Opened {
    verbs: &'static Verbs,
    raw: *mut abi::Context,
    /// NULL only while `Context::open` is at work.
    sentinel: *mut abi::CompChannel,
    /// Set by the first call that fails to free something, until one succeeds.
    removal_due: Mutex<Option<Instant>>,
}

// SAFETY: libibverbs allows calls on a context from any thread.
unsafe impl Send for Opened {}
// SAFETY: it also allows them from several threads at once.
unsafe impl Sync for Opened {}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: both are ours, and nothing uses them again. Neither call can fail, as the channel has no queue.
        unsafe {
            if !self.sentinel.is_null() {
                (self.verbs.ibv_destroy_comp_channel)(self.sentinel);
            }
            (self.verbs.ibv_close_device)(self.raw);
        }
    }
}

/// Everything made on a device holds an `Arc` of this, so it is always the last to go.
pub struct Context {
    pub verbs: &'static Verbs,
    pub name: String,
    opened: Arc<Opened>,
    domain: *mut abi::Pd,
}

// SAFETY: libibverbs allows calls on a protection domain from any thread.
unsafe impl Send for Context {}
// SAFETY: it also allows them from several threads at once.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(name: &str) -> Result<Self> {
        let list = DeviceList::new()?;
        let (verbs, device) = (list.verbs, list.find(name)?);
        // SAFETY: `device` is in `list`, which is alive.
        let raw = opening(|| created(unsafe { (verbs.ibv_open_device)(device) })).map_err(|cause| {
            error!(Device, "{cause}: check that this user may read and write /dev/infiniband/uverbs*")
        })?;
        let mut opened = Opened { verbs, raw, sentinel: ptr::null_mut(), removal_due: Mutex::default() };
        // SAFETY: the context is open.
        opened.sentinel = opening(|| created(unsafe { (verbs.ibv_create_comp_channel)(raw) }))
            .map_err(|cause| error!(Device, "cannot create a completion channel: {cause}"))?;
        let context = Self::with_new_domain(name, Arc::new(opened))?;
        [context.event_fd(), context.sentinel().0].into_iter().try_for_each(prepare_for_event_loop)?;
        Ok(context)
    }

    fn with_new_domain(name: &str, opened: Arc<Opened>) -> Result<Self> {
        // SAFETY: the context is open.
        let domain = created(unsafe { (opened.verbs.ibv_alloc_pd)(opened.raw) })
            .map_err(|cause| error!(Device, "cannot allocate a protection domain on {name}: {cause}"))?;
        Ok(Self { verbs: opened.verbs, name: name.into(), opened, domain })
    }

    /// The same device, with a new protection domain.
    pub fn apart(&self) -> Result<Self> {
        Self::with_new_domain(&self.name, self.opened.clone())
    }

    pub fn raw(&self) -> *mut abi::Context {
        self.opened.raw
    }

    pub fn sentinel(&self) -> Sentinel {
        // SAFETY: the channel is alive, and this field never changes.
        Sentinel(unsafe { (*self.opened.sentinel).fd })
    }

    /// Reads the return code of a call that frees something. All such calls share the time that a removal may take.
    pub fn check_freed(&self, code: c_int) -> io::Result<()> {
        /// The kernel unpins every region first.
        const REMOVAL_TIME: Duration = Duration::from_secs(5);
        let (now, mut due) = (Instant::now(), lock(&self.opened.removal_due));
        *due = (code != 0).then(|| due.unwrap_or(now + REMOVAL_TIME));
        let patience = due.unwrap_or(now).saturating_duration_since(now);
        drop(due);
        self.sentinel().check_freed(code, patience)
    }

    pub fn domain(&self) -> *mut abi::Pd {
        self.domain
    }

    /// Turns readable when an asynchronous event waits.
    pub fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open, and this field never changes.
        unsafe { (*self.raw()).async_fd }
    }

    /// For a new completion queue. It is drawn at random, because a host's engines do not know of each other.
    pub fn interrupt_vector(&self) -> c_int {
        /// mlx5 gives the first ones to cores of the NIC's own NUMA node.
        const VECTORS_MAX: c_int = 16;
        // SAFETY: the context is open, and this field never changes.
        let vectors = unsafe { (*self.raw()).num_comp_vectors }.clamp(1, VECTORS_MAX);
        (random() % vectors as u64) as c_int
    }

    pub fn operations(&self) -> abi::ContextOps {
        // SAFETY: the context is open, and this field never changes.
        unsafe { (*self.raw()).ops }
    }

    pub fn limits(&self) -> Result<abi::DeviceAttr> {
        let mut limits = abi::DeviceAttr::default();
        // SAFETY: the context is open, and `limits` outlives the call.
        check(unsafe { (self.verbs.ibv_query_device)(self.raw(), &mut limits) })
            .map_err(|cause| error!(Device, "cannot read the device's limits: {cause}"))?;
        Ok(limits)
    }

    /// Reports the return code of a call that frees something, where there is no caller to tell.
    pub fn log_if_leaked(&self, what: &str, code: i32) {
        if let Err(cause) = self.sentinel().check_freed(code, Duration::ZERO) {
            log::error!("{}: cannot free {what}: {cause}", self.name);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the domain is ours, and whatever was made in it has been dropped.
        self.log_if_leaked("the protection domain", unsafe { (self.verbs.ibv_dealloc_pd)(self.domain) });
    }
}

/// Makes `fd` non-blocking and close-on-exec.
pub fn prepare_for_event_loop(fd: RawFd) -> Result<()> {
    // SAFETY: these commands take integers and touch no memory.
    let done = unsafe {
        let flags = libc::fcntl(fd, libc::F_GETFL);
        flags >= 0
            && libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK) == 0
            && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    if !done {
        let cause = io::Error::last_os_error();
        return Err(error!(Internal, "cannot make an event descriptor non-blocking: {cause}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::ErrorKind;

    #[test]
    fn a_kernel_without_rdma_names_cause_and_cure() {
        let error = listing_failure(io::Error::from_raw_os_error(libc::ENOSYS));
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.message().contains("no RDMA: load ib_uverbs"), "{error}");
    }
}
