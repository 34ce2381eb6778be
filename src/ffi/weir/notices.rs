//! Twins of the notice calls.

use std::ffi::c_int;
use std::ptr::null_mut;

use crate::ffi::arguments::{free_notices, notice, notices_to_c, output};
use crate::ffi::boundary::{boundary, status};
use crate::ffi::codes::{self, negative};
use crate::ffi::handles;
use crate::ffi::mooncake::{notify_msg_t, transfer_engine_t};

/// The twin of genNotifyInEngine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_gen_notify_in_engine(
    engine: transfer_engine_t,
    target_id: u64,
    notify_msg: notify_msg_t,
) -> c_int {
    status("genNotifyInEngine", engine, codes::notice, |engine| {
        // SAFETY: the contract in `ffi`.
        let notice = unsafe { notice(notify_msg) }?;
        engine.notify(i32::try_from(target_id).unwrap_or(-1), notice)
    })
}

/// The twin of getNotifsFromEngine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_get_notifs_from_engine(
    engine: transfer_engine_t,
    size: *mut c_int,
) -> *mut notify_msg_t {
    boundary(
        "getNotifsFromEngine",
        |_| null_mut(),
        || {
            // SAFETY: the contract in `ffi`.
            let size = unsafe { output(size, "size") }?.write(0);
            let notices = handles::get(engine)?.take_notices();
            let messages = if notices.is_empty() { null_mut() } else { notices_to_c(&notices) };
            *size = notices.len() as c_int;
            Ok(messages)
        },
    )
}

/// The twin of freeNotifsMsgBuf.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_free_notifs_msg_buf(msg: *mut notify_msg_t, size: c_int) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("freeNotifsMsgBuf", negative, || unsafe { free_notices(msg, size as usize) }.map(|()| 0))
}
