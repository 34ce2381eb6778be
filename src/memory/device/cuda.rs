//! NVIDIA GPUs, through the driver API.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Device, DeviceCopy, Direction, DmaBuf, Exposure, PinnedMemory, columns, write_twice};
use crate::base::error::{Result, error};
use crate::base::interrupt;
use crate::base::library::{HostLibrary, functions};
use crate::base::sync::lock;
use crate::base::sys;

/// A context or a stream.
type Handle = usize;

const ERROR_NOT_INITIALIZED: c_int = 3;
const ERROR_INVALID_CONTEXT: c_int = 201;
const ERROR_NOT_READY: c_int = 600;
const ERROR_NOT_SUPPORTED: c_int = 801;
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_SYNC_MEMOPS: c_int = 6;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const HOST_REGISTER_PORTABLE: c_uint = 1;
const CAPTURE_MODE_RELAXED: c_int = 2;
const HANDLE_DMA_BUF_FD: c_int = 1;
/// `CUmemcpyAttributes`: sources are read in stream order, with no hints and no flags.
const COPY_ATTRIBUTES: [c_uint; 6] = [1, 0, 0, 0, 0, 0];

functions! {
    Driver
    required {
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, u64) -> c_int;
        fn cuPointerSetAttribute(*const c_void, c_int, u64) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn cuDevicePrimaryCtxRelease_v2(c_int) -> c_int;
        fn cuCtxPushCurrent_v2(Handle) -> c_int;
        fn cuCtxPopCurrent_v2(*mut Handle) -> c_int;
        fn cuThreadExchangeStreamCaptureMode(*mut c_int) -> c_int;
        fn cuStreamCreate(*mut Handle, c_uint) -> c_int;
        fn cuStreamSynchronize(Handle) -> c_int;
        fn cuStreamQuery(Handle) -> c_int;
        fn cuStreamDestroy_v2(Handle) -> c_int;
        fn cuMemcpyAsync(u64, u64, usize, Handle) -> c_int;
        fn cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> c_int;
        fn cuMemHostUnregister(*mut c_void) -> c_int;
    }
    optional {
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
        fn cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64) -> c_int;
        // From CUDA 12.8. The second form, from 13.0, has no index of the failed copy.
        fn cuMemcpyBatchAsync(
            *const u64, *const u64, *const usize, usize, *const c_uint, *const usize, usize, *mut usize, Handle
        ) -> c_int;
        fn cuMemcpyBatchAsync_v2(
            *const u64, *const u64, *const usize, usize, *const c_uint, *const usize, usize, Handle
        ) -> c_int;
    }
}

// SAFETY: the table describes this library.
pub static DRIVER: HostLibrary<Driver> = unsafe { HostLibrary::new("libcuda.so.1", Driver::find) };

impl Driver {
    pub fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: on success the driver gives a static C string.
        let name = unsafe {
            if (self.cuGetErrorName)(code, &mut name) == 0 {
                CStr::from_ptr(name)
            } else {
                c"an unknown code"
            }
        };
        Err(error!(Device, "{call} failed with {} ({code})", name.to_string_lossy()))
    }

    /// `None` for all but live device memory.
    fn ordinal_of(&self, address: u64) -> Result<Option<c_int>> {
        let (mut kind, mut ordinal): (c_uint, c_int) = (0, 0);
        let names = [POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL];
        let places = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each place has its attribute's type, and the address is only looked up.
        match unsafe { (self.cuPointerGetAttributes)(2, names.as_ptr(), places.as_ptr(), address) } {
            ERROR_NOT_INITIALIZED => Ok(None),
            code => self
                .check("cuPointerGetAttributes", code)
                .map(|()| (kind == MEMORY_TYPE_DEVICE).then_some(ordinal)),
        }
    }
}

/// Waits for the work that the host program has put on a stream. It polls, so that the host can interrupt it.
///
/// # Safety
/// `stream` is a live stream, or a number that stands for a default one.
pub unsafe fn wait_for_stream(stream: usize) -> Result<()> {
    /// Short beside a kernel's launch and a transfer's round trip together.
    const PAUSE: Duration = Duration::from_micros(20);
    let absent = || error!(Device, "this process has no CUDA driver loaded, so it has no stream to wait for");
    let driver = DRIVER.get().ok_or_else(absent)?;
    let wait = |driver: &Driver| {
        interrupt::wait(None, |until| {
            loop {
                // SAFETY: the caller vouches for the stream.
                match unsafe { (driver.cuStreamQuery)(stream) } {
                    ERROR_NOT_READY if until.is_some_and(|until| Instant::now() >= until) => return None,
                    ERROR_NOT_READY => std::thread::sleep(PAUSE),
                    code => return Some(code),
                }
            }
        })
    };
    let code = match wait(driver)? {
        // To CUDA's runtime, a thread that has chosen no GPU means the first.
        Some(ERROR_INVALID_CONTEXT) => Gpu::open(driver, 0)?.in_context(wait)?,
        code => code,
    };
    driver.check("cuStreamQuery", code.expect("the wait has no deadline"))
}

/// The GPUs that an engine has met, by ordinal.
#[derive(Default)]
pub struct Gpus(Mutex<BTreeMap<c_int, Arc<Gpu>>>);

impl Gpus {
    pub fn locate(&self, driver: &'static Driver, address: u64) -> Result<Option<Arc<dyn Device>>> {
        let Some(ordinal) = driver.ordinal_of(address)? else { return Ok(None) };
        let mut gpus = lock(&self.0);
        if let std::collections::btree_map::Entry::Vacant(place) = gpus.entry(ordinal) {
            place.insert(Arc::new(Gpu::open(driver, ordinal)?));
        }
        Ok(Some(gpus[&ordinal].clone()))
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
    /// Those not in use: at most one for each thread that copies.
    streams: Mutex<Vec<Handle>>,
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
        Ok(Self { driver, name: format!("cuda:{ordinal}"), device, context, streams: Mutex::default() })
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

    /// # Safety
    /// As for `Device::copy`, until `stream` has been waited for.
    unsafe fn enqueue(&self, direction: Direction, copies: &[DeviceCopy], stream: Handle) -> Result<()> {
        let driver = self.driver;
        for &DeviceCopy { device, .. } in copies {
            // The driver takes an address that it does not know for the host's, and has the CPU touch it.
            driver.ordinal_of(device)?.ok_or_else(|| {
                error!(Device, "{device:#x} is not device memory; was it freed while it was registered?")
            })?;
        }
        let (to, from, sizes) = columns(direction, copies);
        let (count, attributes, first) = (copies.len(), COPY_ATTRIBUTES.as_ptr(), &0);
        // SAFETY: the columns have `count` entries, and the caller lends what they name.
        let batched = unsafe {
            let (to, from, sizes) = (to.as_ptr(), from.as_ptr(), sizes.as_ptr());
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                _ if count == 1 || write_twice(direction, copies) => ERROR_NOT_SUPPORTED,
                (Some(batch), _) => batch(to, from, sizes, count, attributes, first, 1, stream),
                (_, Some(batch)) => batch(to, from, sizes, count, attributes, first, 1, &mut 0, stream),
                _ => ERROR_NOT_SUPPORTED,
            }
        };
        if batched != ERROR_NOT_SUPPORTED {
            return driver.check("cuMemcpyBatchAsync", batched);
        }
        (0..count).try_for_each(|at| {
            // SAFETY: the caller lends both ranges.
            driver.check("cuMemcpyAsync", unsafe {
                (driver.cuMemcpyAsync)(to[at], from[at], sizes[at], stream)
            })
        })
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
        // SAFETY: the stream is ours alone, and is waited for even if only some copies were taken.
        self.in_context(|driver| unsafe {
            let mut stream = lock(&self.streams).pop().unwrap_or(0);
            if stream == 0 {
                // Non-blocking, so that it does not wait for the kernels on the default stream.
                driver.check("cuStreamCreate", (driver.cuStreamCreate)(&mut stream, STREAM_NON_BLOCKING))?;
            }
            let enqueued = self.enqueue(direction, copies, stream);
            let finished = driver.check("cuStreamSynchronize", (driver.cuStreamSynchronize)(stream));
            lock(&self.streams).push(stream);
            enqueued.and(finished)
        })
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        let layout = Layout::from_size_align(bytes, sys::page_bytes()).expect("a block is small");
        // SAFETY: a block is never empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            return Err(error!(Limit, "out of memory"));
        }
        let mut memory = Registered { gpu: self, address: start as u64, layout, is_registered: false };
        memory.gpu.in_context(|driver| {
            // SAFETY: the range is ours, and `drop` unregisters it first.
            let code = unsafe { (driver.cuMemHostRegister_v2)(start.cast(), bytes, HOST_REGISTER_PORTABLE) };
            driver.check("cuMemHostRegister", code)
        })?;
        memory.is_registered = true;
        Ok(Box::new(memory))
    }

    fn expose(&self, start: u64, length: u64) -> Option<Exposure> {
        let page = sys::page_bytes() as u64;
        let (first, end) = (start / page * page, (start + length).next_multiple_of(page));
        // SAFETY: the values outlive the calls, and an fd that the driver gives is ours to close.
        let dmabuf = self.in_context(|driver| unsafe {
            // GPUDirect asks for this. Memory from cuMemCreate refuses it, and works without.
            (driver.cuPointerSetAttribute)(ptr::from_ref::<c_uint>(&1).cast(), POINTER_SYNC_MEMOPS, start);
            let mut fd: c_int = -1;
            let code = driver.cuMemGetHandleForAddressRange.map_or(ERROR_NOT_SUPPORTED, |export| {
                sys::opening(|| {
                    export((&raw mut fd).cast(), first, (end - first) as usize, HANDLE_DMA_BUF_FD, 0)
                })
            });
            driver.check("cuMemGetHandleForAddressRange", code)?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: start - first })
        });
        Some(Exposure {
            dmabuf: dmabuf.inspect_err(|why| log::debug!("no dmabuf for {start:#x}: {why}")).ok(),
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: the streams are ours and idle, and the context was retained once.
        unsafe {
            let _ = self.in_context(|driver| {
                lock(&self.streams).drain(..).for_each(|stream| _ = (driver.cuStreamDestroy_v2)(stream));
                Ok(())
            });
            (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}

/// Our own pages, so that they stay mapped whatever becomes of the context.
struct Registered {
    gpu: Arc<Gpu>,
    address: u64,
    layout: Layout,
    is_registered: bool,
}

// SAFETY: it owns the allocation, and frees it only in `drop`.
unsafe impl PinnedMemory for Registered {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the memory came from `alloc_zeroed` with this layout, and no copy uses it any more.
        unsafe {
            if self.is_registered {
                let _ = self.gpu.in_context(|driver| Ok((driver.cuMemHostUnregister)(self.address as _)));
            }
            dealloc(self.address as *mut u8, self.layout);
        }
    }
}
