//! Transfers that are ordered on a CUDA stream.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ffi_support::FfiStr;

use super::layouts::{call_to, limit, optional, paged_pieces};
use super::notices::weir_notice_t;
use crate::ffi::arguments::{self, output, spans};
use crate::ffi::boundary::{boundary, status};
use crate::ffi::codes::negative;
use crate::ffi::handles;
use crate::ffi::types::mooncake::{INVALID_BATCH, batch_id_t, transfer_engine_t};
use crate::ffi::types::weir::{weir_layout_t, weir_op_desc_t, weir_op_t, weir_pages_t};
use crate::memory::StreamName;

fn named(stream: *mut c_void) -> StreamName {
    StreamName { handle: stream.addr(), gpu: None }
}

/// As weir_transfer_async, but no byte moves until `stream` has finished the work that it has now. The stream goes
/// on meanwhile. `notice` follows the bytes unless it is NULL. The transfer is cancelled `timeout_ms` after this call;
/// with a negative timeout, it fails once MC_TRANSFER_TIMEOUT passes in which neither it nor an earlier one starts.
/// It does not wait for the target's GPU.
///
/// `stream` is a live cudaStream_t or CUstream of a primary context. NULL is the legacy default stream of the calling
/// thread's GPU. A stream that is capturing a graph gives WEIR_ERR_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_on_stream(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    notice: *const weir_notice_t,
    stream: *mut c_void,
    timeout_ms: i32,
    batch_id: *mut batch_id_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_transfer_on_stream", negative, || unsafe {
        let batch = output(batch_id, "batch_id")?.write(INVALID_BATCH);
        let (engine, call) = (handles::get(engine)?, call_to(&remote_engine, op, notice)?);
        *batch = engine.ordering.begin(call, spans(descs, count)?, named(stream), limit(timeout_ms)?)?.id;
        Ok(0)
    })
}

/// As weir_transfer_pages_async, with `stream` and `timeout_ms` as in weir_transfer_on_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_pages_on_stream(
    engine: transfer_engine_t,
    layout: weir_layout_t,
    op: MaybeUninit<weir_op_t>,
    pages: *const weir_pages_t,
    notice: *const weir_notice_t,
    stream: *mut c_void,
    timeout_ms: i32,
    batch_id: *mut batch_id_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_transfer_pages_on_stream", negative, || unsafe {
        let batch = output(batch_id, "batch_id")?.write(INVALID_BATCH);
        let engine = handles::get(engine)?;
        let layout = engine.layouts.get(layout)?;
        let (call, pieces) =
            (layout.call(arguments::op(op)?, optional(notice)?), paged_pieces(&layout, pages)?);
        *batch = engine.ordering.begin(call, pieces.spans(), named(stream), limit(timeout_ms)?)?.id;
        Ok(0)
    })
}

/// Has `stream` wait for a batch that was started on any stream, and returns at once. The stream goes on when the batch
/// has ended, even by a failure, a cancel or the engine's end. So ask weir_wait for the result before you trust what
/// the stream computes from the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_stream_wait(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("weir_stream_wait", engine, negative, |engine| unsafe {
        engine.ordering.make_wait(&engine.batches.batch(batch_id)?, named(stream), |_| ())
    })
}
