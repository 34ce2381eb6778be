//! `MallocMem`'s host memory: pages from the Ascend runtime, which other processes can import.
//!
//! The layouts and values are those that Mooncake's binaries pass for the same purpose.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::acl::{Context, acl};
use crate::base::error::{Result, error};
use crate::base::sync::lock;

pub const SHAREABLE_BYTES: usize = 128;
pub type Shareable = [u8; SHAREABLE_BYTES];

const HOST: u32 = 0;
const DEVICE: u32 = 1;
const HOST_NUMA_NODE: u32 = 4;
/// A kind of page, and its size.
const GIANT_PAGES: (u32, usize) = (17, 1 << 30);
const HUGE_PAGES: (u32, usize) = (16, 2 << 20);
const READ_WRITE: u32 = 3;
const RESERVE_HUGE: u64 = 1;
const ANY_PROCESS: u64 = 1;
const FABRIC_HANDLE: i32 = 2;

#[repr(C)]
#[derive(Default)]
struct PageProperties {
    handle_kind: u32,
    allocation_kind: u32,
    page_kind: u32,
    place_id: u32,
    place: u32,
    reserved: u64,
}

#[repr(C)]
struct Access {
    flags: u32,
    place_id: u32,
    place: u32,
    reserved: [u8; 12],
}

/// Whatever has been acquired so far, which `drop` gives back. Addresses and handles are 0 until then.
#[derive(Default)]
struct Pages {
    physical: usize,
    address: usize,
    is_mapped: bool,
    exported: Option<Shareable>,
}

enum Backing {
    Fabric(Pages),
    /// For a machine with no fabric. Weir's own transfers need nothing more.
    Pinned,
}

static ALLOCATIONS: Mutex<BTreeMap<usize, (Context, Backing)>> = Mutex::new(BTreeMap::new());

impl Pages {
    fn map(bytes: usize) -> Result<Self> {
        let (mut pages, mut device, mut chip, mut driver_id) = (Self::default(), 0, 0, 0);
        // SAFETY: each call writes only through the pointers that it is given, to places of those types.
        unsafe {
            acl!(aclrtGetDevice(&mut device => *mut u32))?;
            acl!(aclrtGetPhyDevIdByLogicDevId(device => u32, &mut chip => *mut u32))?;
            acl!(aclrtGetLogicDevIdByUserDevId(device => u32, &mut driver_id => *mut u32))?;
            // Only even nodes have fabric memory, and each serves four devices.
            let near = (HOST_NUMA_NODE, chip / 4 * 2);
            let mut allocated = Ok(());
            for ((page_kind, page_bytes), (place, place_id)) in
                [(GIANT_PAGES, near), (GIANT_PAGES, (HOST, 0)), (HUGE_PAGES, near), (HUGE_PAGES, (HOST, 0))]
            {
                if pages.physical == 0 && bytes.is_multiple_of(page_bytes) {
                    let wanted = PageProperties { page_kind, place, place_id, ..Default::default() };
                    let mut physical = 0;
                    allocated = acl!(aclrtMallocPhysical(
                        &mut physical => *mut usize, bytes => usize, &wanted => *const PageProperties, 0 => u64
                    ))
                    .map(|()| pages.physical = physical);
                }
            }
            allocated?;
            let mut address = 0;
            acl!(aclrtReserveMemAddress(
                &mut address => *mut usize, bytes => usize, 0 => usize, 0 => usize, RESERVE_HUGE => u64
            ))?;
            pages.address = address;
            acl!(aclrtMapMem(address => usize, bytes => usize, 0 => usize, pages.physical => usize, 0 => u64))?;
            pages.is_mapped = true;
            let access = Access { flags: READ_WRITE, place_id: driver_id, place: DEVICE, reserved: [0; 12] };
            acl!(aclrtMemSetAccess(address => usize, bytes => usize, &access => *const Access, 1 => usize))?;
        }
        Ok(pages)
    }

    fn export(&mut self) -> Result<Shareable> {
        let mut handle = [0; SHAREABLE_BYTES];
        if self.exported.is_none() {
            // SAFETY: the pages are live, and the handle has the size that the runtime fills.
            unsafe {
                acl!(aclrtMemExportToShareableHandleV2(
                    self.physical => usize, ANY_PROCESS => u64, FABRIC_HANDLE => i32, &mut handle => *mut Shareable
                ))
            }?;
        }
        Ok(*self.exported.get_or_insert(handle))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: each is given back once, and only if it was acquired.
        let results = unsafe {
            [
                self.is_mapped.then(|| acl!(aclrtUnmapMem(self.address => usize))),
                (self.address != 0).then(|| acl!(aclrtReleaseMemAddress(self.address => usize))),
                (self.physical != 0).then(|| acl!(aclrtFreePhysical(self.physical => usize))),
            ]
        };
        if let Some(why) = results.into_iter().flatten().find_map(Result::err) {
            log::warn!("cannot free the fabric memory at {:#x}: {why}", self.address);
        }
    }
}

/// On the calling thread's device.
pub fn allocate(bytes: usize) -> Result<usize> {
    let whole = bytes.checked_next_multiple_of(HUGE_PAGES.1).filter(|_| bytes > 0);
    let whole = whole.ok_or_else(|| error!(Invalid, "cannot allocate {bytes} bytes; check the size"))?;
    let (address, backing) = match Pages::map(whole) {
        Ok(pages) => (pages.address, Backing::Fabric(pages)),
        Err(no_fabric) => {
            let mut address = 0;
            // SAFETY: it writes one pointer.
            unsafe { acl!(aclrtMallocHost(&mut address => *mut usize, bytes => usize)) }.map_err(|why| {
                why.context(format_args!(
                    "cannot allocate {bytes} bytes; check the free memory, and that this thread has a device: \
                     {no_fabric}, and then"
                ))
            })?;
            log::info!("using pinned memory, which other processes cannot import: {no_fabric}");
            (address, Backing::Pinned)
        }
    };
    lock(&ALLOCATIONS).insert(address, (Context::current(), backing));
    Ok(address)
}

fn unknown(address: usize) -> crate::base::error::Error {
    error!(Invalid, "{address:#x} is not a live allocation; pass what MallocMem gave")
}

/// # Safety
/// Nothing uses the memory any more.
pub unsafe fn free(address: usize) -> Result<()> {
    let (context, backing) = lock(&ALLOCATIONS).remove(&address).ok_or_else(|| unknown(address))?;
    context.run(|| match backing {
        Backing::Fabric(pages) => {
            drop(pages);
            Ok(())
        }
        // SAFETY: the caller's contract.
        Backing::Pinned => unsafe { acl!(aclrtFreeHost(address => usize)) },
    })
}

/// The same handle each time.
pub fn export(address: usize) -> Result<Shareable> {
    match lock(&ALLOCATIONS).get_mut(&address).ok_or_else(|| unknown(address))? {
        (context, Backing::Fabric(pages)) => context.run(|| pages.export()),
        (_, Backing::Pinned) => Err(error!(
            Unsupported,
            "the runtime had no fabric memory for {address:#x}, so it cannot be shared; WEIR_LOG=info says why"
        )),
    }
}
