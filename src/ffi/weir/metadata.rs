//! What segments lend, whether peers live, and this engine's records in a metadata store.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use ffi_support::FfiStr;

use super::WEIR_ERR_OVERLAP;
use crate::ffi::arena::Arena;
use crate::ffi::arguments::{copy_text, output, text};
use crate::ffi::boundary::{boundary, status, with_engine};
use crate::ffi::codes::negative;
use crate::ffi::handles;
use crate::ffi::types::mooncake::transfer_engine_t;
use crate::wire::encode_json;
use crate::wire::metadata::Buffer;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_buffer_t {
    pub location: *const c_char,
    pub addr: u64,
    pub length: u64,
}

/// Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_segment_t {
    /// Never 0. It changes when any other field does.
    pub version: u64,
    pub name: *const c_char,
    /// "tcp" or "rdma", or what else a stock peer says.
    pub protocol: *const c_char,
    /// The NIC matrix, as JSON.
    pub topology: *const c_char,
    /// The regions that are open to peers, in order of registration.
    pub buffers: *const weir_buffer_t,
    pub buffer_count: usize,
}

/// An id that does not fit names no segment, and must not be cut down to one that does.
fn narrow(segment_id: u64) -> i32 {
    i32::try_from(segment_id).unwrap_or(-1)
}

/// Releases an answer whose function says so, with all that it points to. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_free(answer: *mut c_void) {
    if !answer.is_null() {
        // SAFETY: the contract in `ffi`.
        unsafe { Arena::free(answer) }
    }
}

/// Describes an open segment in `*segment`, for weir_free; or sets it to NULL if the description is still
/// `known_version`. It waits for the peer only the first time, after a lost connection or
/// syncSegmentCache, or with `afresh`. Without `afresh`, a silent peer's last description stands.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_describe_segment(
    engine: transfer_engine_t,
    segment_id: u64,
    afresh: bool,
    known_version: u64,
    segment: *mut *mut weir_segment_t,
) -> c_int {
    boundary("weir_describe_segment", negative, || {
        // SAFETY: the contract in `ffi`.
        let answer = unsafe { output(segment, "segment") }?.write(null_mut());
        let description = handles::get(engine)?.peers.describe_segment(narrow(segment_id), afresh)?;
        if description.version != known_version {
            let (metadata, mut arena) = (&description.metadata, Arena::default());
            let convert = |buffer: &Buffer| weir_buffer_t {
                location: arena.text(&buffer.name),
                addr: buffer.addr,
                length: buffer.length,
            };
            let buffers = metadata.buffers.iter().map(convert).collect();
            let head = weir_segment_t {
                version: description.version,
                name: arena.text(&metadata.name),
                protocol: arena.text(&metadata.protocol),
                topology: arena.text(encode_json(&metadata.priority_matrix)),
                buffers: arena.array(buffers),
                buffer_count: metadata.buffers.len(),
            };
            *answer = arena.send(head);
        }
        Ok(0)
    })
}

/// Copies the name that a segment was opened by, cut to fit. 513 bytes hold any. Segment 0 is this engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_segment_name(
    engine: transfer_engine_t,
    segment_id: u64,
    buf_out: *mut c_char,
    buf_len: usize,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("weir_segment_name", engine, negative, |engine| unsafe {
        copy_text(&engine.peers.segment_name(narrow(segment_id))?, buf_out, buf_len)
    })
}

/// Gives WEIR_ERR_OVERLAP if any byte of the range is registered, and leaves no sentence for that.
#[unsafe(no_mangle)]
pub extern "C" fn weir_check_overlap(engine: transfer_engine_t, addr: *const c_void, length: usize) -> c_int {
    with_engine("weir_check_overlap", engine, negative, |engine| {
        Ok(if engine.registrar.overlaps(addr as u64, length as u64) { WEIR_ERR_OVERLAP } else { 0 })
    })
}

/// Gives 0 if the engine of that name answers now. A frozen one takes MC_TRANSFER_TIMEOUT to fail.
#[unsafe(no_mangle)]
pub extern "C" fn weir_probe(engine: transfer_engine_t, remote_engine: FfiStr<'_>) -> c_int {
    status("weir_probe", engine, negative, |engine| {
        engine.peers.probe(text(&remote_engine, "remote_engine")?)
    })
}

/// Writes this engine's address and descriptor to the metadata store, and fails if that does not take
/// them. With P2PHANDSHAKE there is nothing to do.
#[unsafe(no_mangle)]
pub extern "C" fn weir_republish(engine: transfer_engine_t) -> c_int {
    status("weir_republish", engine, negative, |engine| engine.publication.publish_now())
}

/// For a peer's name, as removeLocalSegment: its records in the store are its own, and stay. For this
/// engine's name, takes its descriptor out of the store until it changes or weir_republish is called.
#[unsafe(no_mangle)]
pub extern "C" fn weir_remove_descriptor(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    status("weir_remove_descriptor", engine, negative, |engine| {
        engine.remove_metadata(text(&segment_name, "the segment name")?)
    })
}
