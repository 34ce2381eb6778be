//! Finds the functions of shared libraries that Weir is not linked with.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::Library;

use super::sys;

/// Declares a table of a library's functions, and its `find`.
macro_rules! functions {
    (
        $table:ident
        required { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+ }
        optional { $(fn $optional:ident($($optional_argument:ty),*) -> $optional_result:ty;)* }
    ) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            $(pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> $optional_result>,)*
        }

        impl $table {
            /// The error is the name of a missing function.
            ///
            /// # Safety
            /// `library` is the one that the table describes, and is never unloaded.
            unsafe fn find(library: &libloading::Library) -> std::result::Result<Self, &'static str> {
                // SAFETY: each type is that of the function in the library, which stays mapped.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)+
                        $($optional: library.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}
pub(crate) use functions;

/// A library that matters only if the host program has loaded it, which it may do at any time.
pub struct HostLibrary<T> {
    file: &'static str,
    find: unsafe fn(&Library) -> Result<T, &'static str>,
    table: OnceLock<Option<T>>,
    /// `loads()` when it was last found absent.
    absent_at: AtomicU64,
}

impl<T> HostLibrary<T> {
    /// # Safety
    /// `find` may be called with the library named `file`.
    pub const unsafe fn new(
        file: &'static str,
        find: unsafe fn(&Library) -> Result<T, &'static str>,
    ) -> Self {
        Self { file, find, table: OnceLock::new(), absent_at: AtomicU64::new(0) }
    }

    /// Loads the library, as for a device's runtime only the `weir` command may. The error says what is wrong with it.
    pub fn load(&self) -> Result<T, String> {
        // SAFETY: the contract of `new`, and the library is never unloaded.
        unsafe {
            let library =
                ManuallyDrop::new(Library::new(self.file).map_err(|failure| {
                    std::error::Error::source(&failure).unwrap_or(&failure).to_string()
                })?);
            (self.find)(&library).map_err(|function| format!("{} has no {function}", self.file))
        }
    }

    pub fn get(&self) -> Option<&T> {
        // A child inherits the loader's lock as it is, and could then ask the loader nothing.
        self.table.get().map_or_else(|| sys::between_forks(|| self.look()), Option::as_ref)
    }

    fn look(&self) -> Option<&T> {
        // Asking for a library that is absent searches the disk.
        let loads = loads();
        if self.absent_at.load(Ordering::Relaxed) == loads {
            return None;
        }
        let flags = libc::RTLD_NOLOAD | libc::RTLD_LAZY;
        // SAFETY: nothing is loaded, so no initialiser runs.
        let Ok(library) = (unsafe { libloading::os::unix::Library::open(Some(self.file), flags) }) else {
            self.absent_at.store(loads, Ordering::Relaxed);
            return None;
        };
        let library = ManuallyDrop::new(Library::from(library));
        // SAFETY: the contract of `new`, and this handle keeps the library loaded for good.
        let table = unsafe { (self.find)(&library) };
        let missing = |function: &&str| log::warn!("{} has no {function}, so Weir cannot use it", self.file);
        self.table.get_or_init(|| table.inspect_err(missing).ok()).as_ref()
    }
}

/// How many objects the process has loaded so far. Never 0.
fn loads() -> u64 {
    unsafe extern "C" fn read(info: *mut libc::dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader passes its own record, and the pointer that `loads` gave it.
        unsafe { *count.cast::<u64>() = (*info).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: `count` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(read), (&raw mut count).cast()) };
    count
}
