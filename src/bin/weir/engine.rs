//! A safe wrapper around the C ABI.

use std::ffi::{CStr, CString, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::time::Duration;

use ffi_support::FfiStr;
use weir::ffi::mooncake::{
    createTransferEngine, destroyTransferEngine, getLocalIpAndPort, installTransport, transfer_engine_t,
    unregisterLocalMemory,
};
use weir::ffi::weir::{
    RegisterLocalMemory, TransferSync, WEIR_ERR_DEVICE, WEIR_SYNC_SUCCESS, weir_counter, weir_last_error,
    weir_op_desc_t, weir_op_t,
};

use crate::failure::{Failure, Kind, Result, failure};
use crate::link::{Link, Op};

fn last_error(kind: Kind) -> Failure {
    // SAFETY: the text ends in NUL, and lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr(weir_last_error()) }.to_string_lossy().into_owned();
    Failure { kind, message }
}

fn check(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error(Kind::Failed)) }
}

pub struct Engine(transfer_engine_t);

// SAFETY: the ABI lets any thread call any function.
unsafe impl Sync for Engine {}

impl Engine {
    /// Starts an engine on `host`, at a free port, with the transport that `link` belongs to.
    pub fn start(host: &CStr, link: Link) -> Result<Self> {
        let text = FfiStr::from_cstr;
        let engine = Self(createTransferEngine(text(c"P2PHANDSHAKE"), text(host), text(host), 0, 0));
        check(!engine.0.is_null())?;
        let transport = if link == Link::Rdma { c"rdma" } else { c"tcp" };
        // SAFETY: the arguments may be NULL.
        let installed = unsafe { installTransport(engine.0, text(transport), null_mut()) };
        if installed.is_null() { Err(last_error(Kind::Unavailable)) } else { Ok(engine) }
    }

    /// The name that peers open.
    pub fn name(&self) -> Result<CString> {
        let mut name = [0u8; 300];
        // SAFETY: the length is the buffer's.
        check(unsafe { getLocalIpAndPort(self.0, name.as_mut_ptr().cast(), name.len()) } == 0)?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().into())
    }

    /// The bytes that this engine's own transfers have moved so far.
    pub fn moved_bytes(&self, link: Link, op: Op) -> Result<u64> {
        let name = CString::new(format!("{link}.{op}_bytes")).unwrap_or_default();
        let mut value = 0;
        // SAFETY: `value` outlives the call.
        check(unsafe { weir_counter(self.0, FfiStr::from_cstr(&name), &mut value) } == 0)?;
        Ok(value)
    }

    /// Maps zeroed memory and opens it to peers.
    pub fn allocate(&self, bytes: usize) -> Result<Region<'_>> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(null_mut(), bytes, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let why = io::Error::last_os_error();
            return Err(failure!(Failed, "cannot map memory: {why}; ask for less, or raise `ulimit -v`"));
        }
        let mut region = Region { engine: self, start, bytes, is_registered: false };
        // SAFETY: `Region` unmaps the memory only once it is unregistered.
        match unsafe { RegisterLocalMemory(self.0, start, bytes, FfiStr::from_cstr(c"cpu:0"), true, true) } {
            0 => region.is_registered = true,
            WEIR_ERR_DEVICE => return Err(last_error(Kind::Unavailable)),
            _ => return Err(last_error(Kind::Failed)),
        }
        Ok(region)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        destroyTransferEngine(self.0);
    }
}

/// Registered memory. Its owner agrees with its peers on when they may touch it.
pub struct Region<'engine> {
    engine: &'engine Engine,
    start: *mut c_void,
    bytes: usize,
    is_registered: bool,
}

impl Region<'_> {
    pub fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    pub fn words(&mut self) -> &mut [u64] {
        // SAFETY: the mapping is initialised and page-aligned. A `Batch` would hold this borrow, and
        // peers keep out until they are told.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.bytes / size_of::<u64>()) }
    }

    /// Unregisters and unmaps, as dropping does, but reports a failure.
    pub fn release(mut self) -> Result<()> {
        self.unregister()
    }

    fn unregister(&mut self) -> Result<()> {
        if self.is_registered {
            check(unregisterLocalMemory(self.engine.0, self.start) == 0)?;
            self.is_registered = false;
        }
        Ok(())
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        if self.unregister().is_ok() {
            // SAFETY: the mapping is ours, and unregistering is a fence.
            unsafe { libc::munmap(self.start, self.bytes) };
        }
    }
}

/// A range of a local region, and its counterpart in the peer.
pub struct Span {
    pub region: usize,
    pub offset: usize,
    pub remote_address: usize,
    pub bytes: usize,
}

/// Descriptors that lie within regions, to which they have the only local access.
pub struct Batch<'regions> {
    descriptors: Vec<weir_op_desc_t>,
    regions: PhantomData<&'regions mut [u64]>,
}

impl<'regions> Batch<'regions> {
    pub fn new(regions: &'regions mut [Region<'_>], spans: impl Iterator<Item = Span>) -> Self {
        let describe = |span: Span| {
            let region = &regions[span.region];
            assert!(span.offset <= region.bytes && span.bytes <= region.bytes - span.offset);
            let local_addr = region.address() + span.offset;
            weir_op_desc_t { local_addr, remote_addr: span.remote_address, len: span.bytes }
        };
        Self { descriptors: spans.map(describe).collect(), regions: PhantomData }
    }

    /// One `TransferSync`.
    pub fn transfer(&mut self, engine: &Engine, peer: &CStr, op: Op, timeout: Duration) -> Result<()> {
        let op = MaybeUninit::new(match op {
            Op::Read => weir_op_t::WEIR_READ,
            Op::Write => weir_op_t::WEIR_WRITE,
        });
        let timeout_ms = i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX);
        let (peer, list) = (FfiStr::from_cstr(peer), &self.descriptors);
        // SAFETY: every local range is in a borrowed region, and the call is done with it on return.
        let code = unsafe { TransferSync(engine.0, peer, op, list.as_ptr(), list.len(), timeout_ms) };
        check(code == WEIR_SYNC_SUCCESS)
    }
}
