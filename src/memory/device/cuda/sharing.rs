//! GPU memory that two processes map, through the driver's virtual memory calls.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use super::copying::Copying;
use crate::base::error::{Result, error};
use crate::base::library::{HostLibrary, functions};
use crate::base::sys;
use crate::memory::device::SharedMemory;
use crate::memory::device::cuda_api::Context;
use crate::memory::device::cuda_api::driver::{Driver, Handle};
use crate::memory::device::cuda_api::stalls::Turn;

const ATTRIBUTE_POSIX_FD_SUPPORTED: c_int = 103;
const HANDLE_POSIX_FD: c_int = 1;
const ALLOCATION_PINNED: c_int = 1;
const LOCATION_DEVICE: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;
const GRANULARITY_MINIMUM: c_int = 0;

/// `CUmemLocation`: a type and an ordinal.
type Location = [c_int; 2];

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    win32_metadata: usize,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: c_int,
}

functions! {
    Calls
    required {
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuMemGetAllocationGranularity(*mut usize, *const Properties, c_int) -> c_int;
        fn cuMemCreate(*mut u64, usize, *const Properties, u64) -> c_int;
        fn cuMemRelease(u64) -> c_int;
        fn cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64) -> c_int;
        fn cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_int) -> c_int;
        fn cuMemAddressReserve(*mut u64, usize, usize, u64, u64) -> c_int;
        fn cuMemAddressFree(u64, usize) -> c_int;
        fn cuMemMap(u64, usize, usize, u64, u64) -> c_int;
        fn cuMemUnmap(u64, usize) -> c_int;
        fn cuMemSetAccess(u64, usize, *const Access, usize) -> c_int;
        fn cuMemsetD8Async(u64, u8, usize, Handle) -> c_int;
    }
    optional {}
}

// SAFETY: the table describes this library.
static CALLS: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

/// `drop` undoes as many steps as were taken.
struct Mapping {
    context: Arc<Context>,
    calls: &'static Calls,
    bytes: usize,
    handle: Option<u64>,
    address: Option<u64>,
    is_mapped: bool,
}

pub fn map(copying: &Copying, bytes: usize, fd: Option<BorrowedFd<'_>>) -> Result<Box<dyn SharedMemory>> {
    let too_old = || error!(Unsupported, "the CUDA driver cannot share memory; install a later one");
    let calls = CALLS.get().ok_or_else(too_old)?;
    let context = &copying.context;
    let mut mapping =
        Mapping { context: context.clone(), calls, bytes, handle: None, address: None, is_mapped: false };
    let turn = Turn::to_synchronise();
    context.enter(|driver| mapping.map(driver, fd))?;
    drop(turn);
    if fd.is_none() {
        // New memory holds what this process last kept there.
        // SAFETY: the range is mapped, and outlives the wait.
        copying.on_stream(|stream| unsafe {
            let code = (calls.cuMemsetD8Async)(mapping.range().start, 0, bytes, stream.handle());
            context.driver.check("cuMemsetD8Async", code).and(stream.wait())
        })?;
    }
    Ok(Box::new(mapping))
}

impl Mapping {
    fn map(&mut self, driver: &Driver, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        // This process's own number for the GPU. The peer may have another, or not see that GPU at all.
        let (calls, bytes, device) = (self.calls, self.bytes, self.context.device);
        let location = [LOCATION_DEVICE, device];
        let properties = Properties {
            kind: ALLOCATION_PINNED,
            handle_types: HANDLE_POSIX_FD,
            location,
            win32_metadata: 0,
            flags: [0; 8],
        };
        let (mut is_supported, mut granularity, mut handle, mut address) = (0, 0, 0, 0);
        // SAFETY: the arguments outlive the calls. The driver checks that the fd is its own, and has so many bytes.
        unsafe {
            let code = (calls.cuDeviceGetAttribute)(&mut is_supported, ATTRIBUTE_POSIX_FD_SUPPORTED, device);
            driver.check("cuDeviceGetAttribute", code)?;
            if is_supported == 0 {
                return Err(error!(Unsupported, "this GPU cannot share memory through a file descriptor"));
            }
            let code =
                (calls.cuMemGetAllocationGranularity)(&mut granularity, &properties, GRANULARITY_MINIMUM);
            driver.check("cuMemGetAllocationGranularity", code)?;
            if !bytes.is_multiple_of(granularity) {
                return Err(error!(
                    Unsupported,
                    "this GPU shares memory only in units of {granularity} bytes"
                ));
            }
            match fd.map(|fd| ptr::without_provenance_mut(fd.as_raw_fd() as c_uint as usize)) {
                Some(fd) => {
                    let code = (calls.cuMemImportFromShareableHandle)(&mut handle, fd, HANDLE_POSIX_FD);
                    driver.check("cuMemImportFromShareableHandle", code)?;
                }
                None => {
                    driver.check("cuMemCreate", (calls.cuMemCreate)(&mut handle, bytes, &properties, 0))?
                }
            }
            self.handle = Some(handle);
            let code = (calls.cuMemAddressReserve)(&mut address, bytes, granularity, 0, 0);
            driver.check("cuMemAddressReserve", code)?;
            self.address = Some(address);
            driver.check("cuMemMap", (calls.cuMemMap)(address, bytes, 0, handle, 0))?;
            self.is_mapped = true;
            let access = Access { location, flags: ACCESS_READ_WRITE };
            driver.check("cuMemSetAccess", (calls.cuMemSetAccess)(address, bytes, &access, 1))
        }
    }
}

// SAFETY: only a mapping whose steps have all been taken leaves this file, and only `drop` undoes them.
unsafe impl SharedMemory for Mapping {
    fn range(&self) -> Range<u64> {
        self.address.map(|start| start..start + self.bytes as u64).expect("it is mapped")
    }

    fn export(&self) -> Result<OwnedFd> {
        let (handle, mut fd) = (self.handle.expect("it is mapped"), -1 as c_int);
        // SAFETY: the driver writes one int, and an fd that it gives is ours to close.
        self.context.enter(|driver| unsafe {
            let export = self.calls.cuMemExportToShareableHandle;
            let code = sys::opening(|| export((&raw mut fd).cast(), handle, HANDLE_POSIX_FD, 0));
            driver.check("cuMemExportToShareableHandle", code).map(|()| OwnedFd::from_raw_fd(fd))
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { calls, bytes, .. } = *self;
        let _turn = Turn::to_synchronise();
        // SAFETY: all three are ours, and no copy uses them any more. A peer's mapping keeps the memory alive.
        let _ = self.context.enter(|_| unsafe {
            self.address.filter(|_| self.is_mapped).map(|address| (calls.cuMemUnmap)(address, bytes));
            self.address.map(|address| (calls.cuMemAddressFree)(address, bytes));
            Ok(self.handle.map(|handle| (calls.cuMemRelease)(handle)))
        });
    }
}
