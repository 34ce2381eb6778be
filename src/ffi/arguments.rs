//! C pointers to Rust values and back. Each function's safety contract is the one in `ffi`.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::MaybeUninit;

use ffi_support::FfiStr;

use super::types::mooncake::{OPCODE_READ, OPCODE_WRITE, notify_msg_t, transfer_request_t};
use super::types::weir::{weir_op_desc_t, weir_op_t};
use crate::base::allocation;
use crate::base::error::{Result, error};
use crate::engine::{Request, Span, Spans, check_notice_size};
use crate::wire::{Notice, Op};

/// Far above any name or topology. It bounds what is copied or quoted before a text's own limit is checked.
const TEXT_MAX_BYTES: usize = 1 << 20;

pub fn text<'a>(string: &FfiStr<'a>, what: &str) -> Result<&'a str> {
    let text =
        string.as_opt_str().ok_or_else(|| error!(Invalid, "{what} is NULL or not UTF-8; pass a C string"))?;
    match text.len() {
        ..=TEXT_MAX_BYTES => Ok(text),
        bytes => Err(error!(Invalid, "{what} has {bytes} bytes, and no text may have over {TEXT_MAX_BYTES}")),
    }
}

pub unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        Ok(&[])
    } else if start.is_null() || !start.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        Err(error!(
            Invalid,
            "{what} is NULL, misaligned or cannot hold {count} items; check the pointer and the count"
        ))
    } else {
        // SAFETY: the caller's contract.
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }
}

pub unsafe fn output<'a, T>(place: *mut T, what: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's contract.
    let place = place.is_aligned().then(|| unsafe { place.cast::<MaybeUninit<T>>().as_mut() }).flatten();
    place.ok_or_else(|| error!(Invalid, "{what} is NULL or misaligned; pass the address of a variable"))
}

/// Cuts `text` to fit, as Mooncake does.
pub unsafe fn copy_text(text: &str, buffer: *mut c_char, size: usize) -> Result<()> {
    if buffer.is_null() || size == 0 {
        return Err(error!(Invalid, "the output buffer is NULL or empty"));
    }
    let length = text.len().min(size - 1);
    // SAFETY: the caller's contract; `length + 1` is at most `size`.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), length);
        buffer.add(length).write(0);
    }
    Ok(())
}

fn op_of(code: c_int) -> Result<Op> {
    match code {
        OPCODE_READ => Ok(Op::Read),
        OPCODE_WRITE => Ok(Op::Write),
        _ => Err(error!(Invalid, "{code} is not an opcode; use 0 to read or 1 to write")),
    }
}

/// C may put any number into an enum, so it is read as one.
pub unsafe fn op(op: MaybeUninit<weir_op_t>) -> Result<Op> {
    // SAFETY: C passed an initialised value, and `transmute` checks the size.
    op_of(unsafe { std::mem::transmute::<MaybeUninit<weir_op_t>, c_uint>(op) } as c_int)
}

pub unsafe fn spans<'a>(descs: *const weir_op_desc_t, count: usize) -> Result<impl Spans + 'a> {
    let convert = |desc: &weir_op_desc_t| Span {
        local: desc.local_addr as u64,
        remote: desc.remote_addr as u64,
        length: desc.len as u64,
    };
    // SAFETY: the caller's contract.
    Ok(unsafe { array(descs, count, "descs") }?.iter().map(convert))
}

pub fn request(request: &transfer_request_t) -> Result<Request> {
    let span = Span { local: request.source as u64, remote: request.target_offset, length: request.length };
    Ok(Request { op: op_of(request.opcode)?, segment: request.target_id, span })
}

pub unsafe fn notice(message: notify_msg_t) -> Result<Notice> {
    if message.name.is_null() || message.msg.is_null() {
        return Err(error!(Invalid, "the notice's name or msg is NULL; pass \"\" for none"));
    }
    // SAFETY: the caller's contract.
    let [name, text] = [message.name, message.msg].map(|string| unsafe { CStr::from_ptr(string) }.to_bytes());
    copy_notice(name, text)
}

pub fn copy_notice(name: &[u8], text: &[u8]) -> Result<Notice> {
    check_notice_size(name.len() + text.len())?;
    Ok(Notice { name: allocation::copy(name)?, text: allocation::copy(text)? })
}

/// Old callers release notices with `free`, so they come from the C allocator.
fn allocate<T>(count: usize) -> *mut T {
    // SAFETY: it takes no memory.
    let start = unsafe { libc::calloc(count, size_of::<T>()) };
    assert!(!start.is_null(), "out of memory");
    start.cast()
}

pub fn notices_to_c(notices: &[Notice]) -> *mut notify_msg_t {
    let string = |bytes: &[u8]| {
        let copy = allocate::<c_char>(bytes.len() + 1);
        // SAFETY: the allocation is zeroed and one longer than `bytes`.
        unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) };
        copy
    };
    let messages = allocate::<notify_msg_t>(notices.len());
    for (index, notice) in notices.iter().enumerate() {
        // SAFETY: the allocation has a place for each notice.
        unsafe {
            messages.add(index).write(notify_msg_t { name: string(&notice.name), msg: string(&notice.text) })
        };
    }
    messages
}

/// `messages` and `count` came from `notices_to_c`.
pub unsafe fn free_notices(messages: *mut notify_msg_t, count: usize) -> Result<()> {
    // SAFETY: each pointer came from `calloc`, and the caller gives it up.
    unsafe {
        for message in array(messages, count, "the notice array")? {
            libc::free(message.name.cast());
            libc::free(message.msg.cast());
        }
        libc::free(messages.cast());
    }
    Ok(())
}
