//! The Ascend runtime's library, and its contexts, for calls that the engine has no part in.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::base::error::{Result, error};

/// `acl!(name(value => Type, ..))` calls an ACL function, and gives a `Result<()>`.
/// The caller vouches for the types and the values.
macro_rules! acl {
    ($name:ident($($value:expr => $kind:ty),*)) => {
        $crate::adxl::acl::function::<unsafe extern "C" fn($($kind),*) -> std::ffi::c_int>(stringify!($name))
            .and_then(|function| $crate::adxl::acl::check(stringify!($name), function($($value),*)))
    };
}
pub(super) use acl;

/// # Safety
/// `F` is the function's type.
pub(super) unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    static RUNTIME: OnceLock<Library> = OnceLock::new();
    let runtime = match RUNTIME.get() {
        Some(runtime) => runtime,
        None => {
            // SAFETY: it is the runtime that the caller of these faces links.
            let loaded = unsafe { Library::new("libascendcl.so") }.map_err(|why| {
                error!(Unsupported, "cannot load libascendcl.so ({why}); put CANN on LD_LIBRARY_PATH")
            })?;
            RUNTIME.get_or_init(|| loaded)
        }
    };
    // SAFETY: the caller's contract. The library is never closed.
    let found = unsafe { runtime.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| error!(Unsupported, "libascendcl.so has no {name}; update CANN"))
}

pub(super) fn check(name: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error!(Device, "{name} answered {code}")) }
}

/// A thread's context, or none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(usize);

impl Context {
    pub fn current() -> Self {
        let mut context = 0usize;
        // SAFETY: it writes one pointer.
        let found = unsafe { acl!(aclrtGetCurrentContext(&mut context => *mut usize)) };
        Self(if found.is_ok() { context } else { 0 })
    }

    /// If this fails, so does the call that needed it, which says why.
    pub fn make_current(self) {
        if self.0 != 0 {
            let context = std::ptr::with_exposed_provenance_mut(self.0);
            // SAFETY: the runtime gave this context, and checks that it still lives.
            let _ = unsafe { acl!(aclrtSetCurrentContext(context => *mut c_void)) };
        }
    }

    /// Runs `work` in this context, and gives the thread its own back.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        if self.0 == 0 {
            return work();
        }
        let own = Self::current();
        self.make_current();
        let result = work();
        own.make_current();
        result
    }
}
