//! Guard mode's way into the vendor's library, whose C++ types only the shim can make.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::time::Duration;

use super::adxl_codes::*;
use super::{Address, WEIR_SYNC_SUCCESS, WEIR_SYNC_UNSUPPORTED, weir_op_desc_t, weir_op_t};
use crate::adxl::guard::{Answer, State, Vendor, open_library};
use crate::adxl::{Descriptor, Memory};
use crate::base::error::{Result, error};
use crate::base::settings;
use crate::ffi::arguments::output;
use crate::wire::Op;

/// One engine of a vendor's library. Each function is the weir_adxl_* one of its name, with `context` for
/// the engine, and may run on any thread. The table is copied; `context` is used until `finalize`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_adxl_vendor_t {
    /// sizeof(weir_adxl_vendor_t), so that it can grow.
    pub size: usize,
    pub context: *mut c_void,
    pub initialize: Option<unsafe extern "C" fn(*mut c_void) -> u32>,
    pub finalize: Option<unsafe extern "C" fn(*mut c_void)>,
    pub register_mem:
        Option<unsafe extern "C" fn(*mut c_void, Address, usize, c_int, *mut *mut c_void) -> u32>,
    pub deregister_mem: Option<unsafe extern "C" fn(*mut c_void, *mut c_void) -> u32>,
    pub connect: Option<unsafe extern "C" fn(*mut c_void, *const c_char, i32) -> u32>,
    pub disconnect: Option<unsafe extern "C" fn(*mut c_void, *const c_char, i32) -> u32>,
    pub transfer_sync: Option<
        unsafe extern "C" fn(*mut c_void, *const c_char, weir_op_t, *const weir_op_desc_t, usize, i32) -> u32,
    >,
    pub transfer_async: Option<
        unsafe extern "C" fn(
            *mut c_void,
            *const c_char,
            weir_op_t,
            *const weir_op_desc_t,
            usize,
            *mut *mut c_void,
        ) -> u32,
    >,
    pub get_transfer_status: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int) -> u32>,
}

/// Opens the library that WEIR_ADXL_VENDOR names, and writes its dlopen handle, or NULL if none is named.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_open_vendor(library: *mut *mut c_void) -> u32 {
    logged("guard mode", || {
        // SAFETY: the contract in `ffi`.
        let place = unsafe { output(library, "library") }?.write(null_mut());
        // SAFETY: the operator named the library.
        *place = settings::adxl_vendor().map_or(Ok(null_mut()), |path| unsafe { open_library(&path) })?;
        Ok(())
    })
}

struct Table(weir_adxl_vendor_t);

// SAFETY: the table's contract lets any thread call it.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

/// `table` is NULL, or keeps the contract of its type.
pub(super) unsafe fn adopt(table: *const weir_adxl_vendor_t) -> Result<Option<Box<dyn Vendor>>> {
    // SAFETY: the caller's contract. Only the size is read until it shows that the rest is there.
    unsafe {
        if table.is_null() {
            Ok(None)
        } else if !table.is_aligned() || table.cast::<usize>().read() < size_of::<weir_adxl_vendor_t>() {
            Err(error!(Invalid, "the vendor table is misaligned or too small; set its size to its sizeof"))
        } else {
            Ok(Some(Box::new(Table(table.read()))))
        }
    }
}

/// Calls one of the table's functions. One that is NULL is unsupported.
macro_rules! call {
    ($table:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the table's contract. Each pointer is to a value that outlives the call.
        match $table.0.$function.map(|function| unsafe { function($table.0.context, $($argument),*) }) {
            Some(WEIR_SYNC_SUCCESS) => Ok(()),
            status => Err(status.unwrap_or(WEIR_SYNC_UNSUPPORTED)),
        }
    };
}

/// A name came from a C string, so it has no NUL.
fn c_name(peer: &str) -> CString {
    CString::new(peer).unwrap_or_default()
}

fn c_op(op: Op) -> weir_op_t {
    if op == Op::Read { weir_op_t::WEIR_READ } else { weir_op_t::WEIR_WRITE }
}

/// Never 0, which the vendor might take for no limit.
fn milliseconds(timeout: Duration) -> i32 {
    timeout.as_millis().clamp(1, i32::MAX as u128) as i32
}

impl Vendor for Table {
    fn initialize(&self) -> Answer {
        call!(self.initialize())
    }

    fn finalize(self: Box<Self>) {
        // SAFETY: the table's contract.
        self.0.finalize.inspect(|finalize| unsafe { finalize(self.0.context) });
    }

    unsafe fn register(&self, memory: Memory) -> Answer<usize> {
        let mem_type = if memory.is_host { WEIR_ADXL_MEM_HOST } else { WEIR_ADXL_MEM_DEVICE };
        let mut handle = null_mut();
        call!(self.register_mem(memory.start, memory.length, mem_type, &mut handle))
            .map(|()| handle.expose_provenance())
    }

    unsafe fn deregister(&self, region: usize) -> Answer {
        call!(self.deregister_mem(with_exposed_provenance_mut(region)))
    }

    fn connect(&self, peer: &str, timeout: Duration) -> Answer {
        call!(self.connect(c_name(peer).as_ptr(), milliseconds(timeout)))
    }

    fn disconnect(&self, peer: &str, timeout: Duration) -> Answer {
        call!(self.disconnect(c_name(peer).as_ptr(), milliseconds(timeout)))
    }

    unsafe fn transfer(&self, peer: &str, op: Op, piece: &[Descriptor], timeout: Duration) -> Answer {
        let (peer, descs) = (c_name(peer), piece.as_ptr().cast());
        call!(self.transfer_sync(peer.as_ptr(), c_op(op), descs, piece.len(), milliseconds(timeout)))
    }

    unsafe fn start(&self, peer: &str, op: Op, piece: &[Descriptor]) -> Answer<usize> {
        let (peer, descs, mut request) = (c_name(peer), piece.as_ptr().cast(), null_mut());
        call!(self.transfer_async(peer.as_ptr(), c_op(op), descs, piece.len(), &mut request))
            .map(|()| request.expose_provenance())
    }

    unsafe fn poll(&self, request: usize) -> Answer<State> {
        let mut state = WEIR_ADXL_WAITING;
        call!(self.get_transfer_status(with_exposed_provenance_mut(request), &mut state)).map(
            |()| match state {
                WEIR_ADXL_WAITING => State::Waiting,
                WEIR_ADXL_COMPLETED => State::Completed,
                WEIR_ADXL_TIMEOUT => State::TimedOut,
                _ => State::Failed,
            },
        )
    }
}
