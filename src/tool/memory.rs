//! Registered memory, and transfers that stay inside it.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::time::Duration;

use crate::ffi::mooncake::unregisterLocalMemory;
use crate::ffi::weir::{
    RegisterLocalMemory, TransferSync, WEIR_ERR_DEVICE, WEIR_SYNC_SUCCESS, weir_op_desc_t, weir_op_t,
};
use ffi_support::FfiStr;

use crate::tool::allocation::Allocation;
use crate::tool::engine::{Engine, check, last_error};
use crate::tool::failure::{Kind, Result};
use crate::tool::link::Op;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Private,
    OpenToPeers,
}

impl Op {
    pub fn in_c(self) -> MaybeUninit<weir_op_t> {
        MaybeUninit::new(match self {
            Self::Read => weir_op_t::WEIR_READ,
            Self::Write => weir_op_t::WEIR_WRITE,
        })
    }
}

pub fn milliseconds(time: Duration) -> i32 {
    i32::try_from(time.as_millis()).unwrap_or(i32::MAX)
}

impl Engine {
    /// Maps zeroed memory and registers it.
    pub fn allocate(&self, bytes: usize, access: Access) -> Result<Region<'_>> {
        self.adopt(Allocation::new(bytes, None)?, access)
    }

    pub fn adopt(&self, memory: Allocation, access: Access) -> Result<Region<'_>> {
        // SAFETY: `Region` frees the memory only once it is unregistered.
        unsafe { self.register(memory.pointer(), memory.bytes(), memory.location(), access) }?;
        Ok(Region { engine: self, memory: ManuallyDrop::new(memory), is_registered: true })
    }

    /// # Safety
    /// The range stays allocated while it is registered, and Weir may change it at any time.
    pub unsafe fn register(
        &self,
        start: *mut c_void,
        bytes: usize,
        location: &CStr,
        access: Access,
    ) -> Result<()> {
        let (location, is_open) = (FfiStr::from_cstr(location), access == Access::OpenToPeers);
        // SAFETY: the caller's contract.
        match unsafe { RegisterLocalMemory(self.handle(), start, bytes, location, is_open, true) } {
            0 => Ok(()),
            WEIR_ERR_DEVICE => Err(last_error(Kind::Unavailable)),
            _ => Err(last_error(Kind::Failed)),
        }
    }

    pub fn unregister(&self, start: *mut c_void) -> Result<()> {
        check(unregisterLocalMemory(self.handle(), start) == 0)
    }

    /// One `TransferSync`, and its code.
    ///
    /// # Safety
    /// Weir may use each local range until the call returns.
    pub unsafe fn transfer(&self, peer: &CStr, op: Op, list: &[weir_op_desc_t], timeout: Duration) -> u32 {
        let (peer, timeout_ms) = (FfiStr::from_cstr(peer), milliseconds(timeout));
        // SAFETY: the caller's contract.
        unsafe { TransferSync(self.handle(), peer, op.in_c(), list.as_ptr(), list.len(), timeout_ms) }
    }
}

/// Registered memory. Its owner agrees with its peers on when they may touch it.
pub struct Region<'engine> {
    engine: &'engine Engine,
    memory: ManuallyDrop<Allocation>,
    is_registered: bool,
}

impl Deref for Region<'_> {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.memory
    }
}

impl Region<'_> {
    /// Unregisters and frees, as dropping does, but reports a failure.
    pub fn release(mut self) -> Result<()> {
        self.unregister()
    }

    fn unregister(&mut self) -> Result<()> {
        if self.is_registered {
            self.engine.unregister(self.pointer())?;
            self.is_registered = false;
        }
        Ok(())
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        if self.unregister().is_ok() {
            // SAFETY: this is its only drop, and unregistering is a fence.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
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
            assert!(span.offset <= region.bytes() && span.bytes <= region.bytes() - span.offset);
            let local_addr = region.address() + span.offset;
            weir_op_desc_t { local_addr, remote_addr: span.remote_address, len: span.bytes }
        };
        Self { descriptors: spans.map(describe).collect(), regions: PhantomData }
    }

    /// One `TransferSync`.
    pub fn transfer(&mut self, engine: &Engine, peer: &CStr, op: Op, timeout: Duration) -> Result<()> {
        // SAFETY: every local range is in a borrowed region.
        check(unsafe { engine.transfer(peer, op, &self.descriptors, timeout) } == WEIR_SYNC_SUCCESS)
    }
}
