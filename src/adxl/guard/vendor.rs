//! The vendor's library: opening it, and the calls that the guard makes on one of its engines.

use std::ffi::{CStr, CString, c_void};
use std::time::Duration;

use crate::adxl::{Descriptor, Failure, Memory, Outcome};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::wire::Op;

pub const TIMEOUT: u32 = 103_901;
pub const NOT_CONNECTED: u32 = 103_902;
pub const ALREADY_CONNECTED: u32 = 103_903;

/// The vendor's status, if it was not SUCCESS.
pub type Answer<T = ()> = std::result::Result<T, u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Waiting,
    Completed,
    TimedOut,
    Failed,
}

/// One engine of the vendor's. Handles are its own.
///
/// The `unsafe` methods take only handles that it gave and that are still open, and only memory that the
/// guard's caller has lent for that call.
#[allow(clippy::missing_safety_doc)]
pub trait Vendor: Send + Sync {
    fn initialize(&self) -> Answer;
    fn finalize(self: Box<Self>);
    unsafe fn register(&self, memory: Memory) -> Answer<usize>;
    unsafe fn deregister(&self, region: usize) -> Answer;
    fn connect(&self, peer: &str, timeout: Duration) -> Answer;
    fn disconnect(&self, peer: &str, timeout: Duration) -> Answer;
    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Answer;
    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Answer<usize>;
    unsafe fn poll(&self, request: usize) -> Answer<State>;
}

pub(super) fn failure(call: &str, status: u32) -> Failure {
    let (kind, meaning) = match status {
        TIMEOUT => (ErrorKind::Timeout, " (timeout)"),
        NOT_CONNECTED => (ErrorKind::Unreachable, " (not connected)"),
        _ => (ErrorKind::Device, ""),
    };
    let why =
        Error::new(kind, format_args!("the vendor's {call} answered {status}{meaning}; see CANN's log"));
    Failure { why, vendor_status: Some(status) }
}

pub(super) fn checked<T>(call: &str, answer: Answer<T>) -> Outcome<T> {
    answer.map_err(|status| failure(call, status))
}

/// The library at `path`, as `dlopen` gives it. It is never closed.
///
/// # Safety
/// Loading it runs its initialisers, which must be sound.
pub unsafe fn open_library(path: &str) -> Result<*mut c_void> {
    let bad = |why: &str| {
        error!(
            Invalid,
            "WEIR_ADXL_VENDOR is {path:?}, {why}; set it to the absolute path of CANN's libllm_datadist.so"
        )
    };
    // A bare name would be searched for, and find the shim.
    let file =
        CString::new(path).ok().filter(|_| path.starts_with('/')).ok_or_else(|| bad("which is relative"))?;
    // SAFETY: the caller's contract. Each string ends in NUL, and `dlerror` follows a failure.
    unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if library.is_null() {
            let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            return Err(bad(&format!("which cannot be loaded ({cause})")));
        }
        // A look-up also searches what the library links. So this finds the shim, any copy of it, and a
        // library that leans on it.
        if !libc::dlsym(library, c"weir_adxl_initialize".as_ptr()).is_null() {
            return Err(bad("which resolves to Weir's own library"));
        }
        if libc::dlsym(library, c"_ZN4adxl10AdxlEngineC1Ev".as_ptr()).is_null() {
            return Err(bad("which has no adxl::AdxlEngine"));
        }
        Ok(library)
    }
}

pub(super) fn finalized() -> Error {
    error!(Cancelled, "the engine was finalized")
}
