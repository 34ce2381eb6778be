//! What every C entry point has around it: no panic gets out, and a failure leaves its sentence.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ffi_support::{ErrorCode, ExternError, call_with_result};

use super::handles;
use super::types::mooncake::transfer_engine_t;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::logging;
use crate::engine::Engine;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub fn remember(why: &Error) {
    // An error has no NUL in it. The variable is gone only while its thread ends.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(why.message()).unwrap_or_default()));
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn catching_panics<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut result, mut panic) = (None, ExternError::success());
    let call = AssertUnwindSafe(|| result = Some(body()));
    call_with_result(&mut panic, || {
        let call = call;
        call.0();
        Ok::<(), ExternError>(())
    });
    // `call_with_result` itself answers a panic with zero, which this ABI would read as success.
    result.filter(|_| panic.get_code() != ErrorCode::PANIC).unwrap_or_else(|| {
        // SAFETY: the message was made by `call_with_result`, and is taken only here.
        let message = unsafe { panic.get_and_consume_message() }.unwrap_or_default();
        Err(error!(Internal, "a fault in Weir, please report it: {message}"))
    })
}

/// Runs `body`, and turns its failure into a value with `code`.
pub fn boundary<T>(function: &str, code: impl FnOnce(ErrorKind) -> T, body: impl FnOnce() -> Result<T>) -> T {
    catching_panics(body).unwrap_or_else(|why| {
        let why = why.context(function);
        // These are answers that callers expect, not faults.
        let is_routine = matches!(
            why.kind(),
            ErrorKind::Busy | ErrorKind::StillRunning | ErrorKind::Cancelled | ErrorKind::NotRegistered
        );
        let _ = catching_panics(|| {
            logging::start();
            log::log!(if is_routine { log::Level::Debug } else { log::Level::Warn }, "{why}");
            Ok(())
        });
        remember(&why);
        code(why.kind())
    })
}

/// `boundary` for a function that takes an engine and gives a value.
pub fn with_engine<T>(
    function: &str,
    handle: transfer_engine_t,
    code: impl FnOnce(ErrorKind) -> T,
    body: impl FnOnce(&Arc<Engine>) -> Result<T>,
) -> T {
    boundary(function, code, || body(&handles::get(handle)?))
}

/// `boundary` for a function that takes an engine and gives 0 on success.
pub fn status<T: Default>(
    function: &str,
    handle: transfer_engine_t,
    code: impl FnOnce(ErrorKind) -> T,
    body: impl FnOnce(&Arc<Engine>) -> Result<()>,
) -> T {
    with_engine(function, handle, code, |engine| body(engine).map(|()| T::default()))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_error_code_and_a_sentence() {
        let code = boundary("f", crate::ffi::codes::negative, || panic!("on purpose"));
        // SAFETY: the string lives until this thread's next failure.
        let sentence = unsafe { CStr::from_ptr(last_error()) };
        assert_eq!(
            (code, sentence),
            (crate::ffi::weir::WEIR_ERR_INTERNAL, c"f: a fault in Weir, please report it: on purpose")
        );
    }
}
