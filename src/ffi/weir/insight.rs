//! What went wrong and what is going on: the last error, counters, the log and the version.

use std::ffi::{CString, c_char, c_int, c_void};

use ffi_support::FfiStr;
use log::LevelFilter;

use super::weir_log_callback_t;
use crate::base::error::error;
use crate::base::{counters, logging};
use crate::ffi::arguments::{output, text};
use crate::ffi::boundary::{boundary, last_error, status};
use crate::ffi::codes::negative;
use crate::ffi::types::mooncake::transfer_engine_t;

/// This thread's last failure, in words; "" if it has had none. Valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn weir_last_error() -> *const c_char {
    last_error()
}

/// For code on top of this API that finds a fault itself: logs `sentence` as a warning, and makes it
/// this thread's last error.
#[unsafe(no_mangle)]
pub extern "C" fn weir_set_last_error(function: FfiStr<'_>, sentence: FfiStr<'_>) {
    boundary(function.as_opt_str().unwrap_or("weir_set_last_error"), drop, || {
        Err(error!(Invalid, "{}", text(&sentence, "the sentence")?))
    });
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn weir_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads one of the engine's counters, such as "rdma.read_bytes".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_counter(engine: transfer_engine_t, name: FfiStr<'_>, value: *mut u64) -> c_int {
    status("weir_counter", engine, negative, |engine| {
        let name = text(&name, "the counter's name")?;
        let unknown = || error!(Invalid, "there is no counter {name:?}; weir_counter_name lists them");
        // SAFETY: the contract in `ffi`.
        unsafe { output(value, "value") }?.write(engine.counters().by_name(name).ok_or_else(unknown)?);
        Ok(())
    })
}

/// The name of counter number `index`, or NULL past the last. Later releases may number them differently.
#[unsafe(no_mangle)]
pub extern "C" fn weir_counter_name(index: usize) -> *const c_char {
    counters::NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Sends the log of all engines, down to the WEIR_LOG_* level `max_level`, to `callback`. NULL goes back
/// to standard error. The callback runs on any thread, several at once, and must not block or call
/// Weir. Once this returns, the previous one is not running and is never called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_set_log_callback(
    callback: weir_log_callback_t,
    context: *mut c_void,
    max_level: c_int,
) -> c_int {
    boundary("weir_set_log_callback", negative, || {
        let Some(callback) = callback else {
            logging::set_sink(None);
            return Ok(0);
        };
        let filter = LevelFilter::iter().find(|&filter| filter as c_int == max_level);
        let filter = filter
            .ok_or_else(|| error!(Invalid, "{max_level} is not a level; pass one such as WEIR_LOG_WARN"))?;
        let context = context.expose_provenance();
        let sink = move |level: log::Level, line: &str| {
            let line = CString::new(line).unwrap_or_default();
            // SAFETY: the C caller vouches for its callback and context, from any thread.
            unsafe { callback(std::ptr::with_exposed_provenance_mut(context), level as c_int, line.as_ptr()) }
        };
        logging::set_sink(Some((Box::new(sink), filter)));
        Ok(0)
    })
}
