//! Transfers by peer name: blocking or not, with waiting and cancelling.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::Duration;

use ffi_support::FfiStr;

use super::{weir_op_desc_t, weir_op_t};
use crate::base::error::error;
use crate::ffi::arguments::{self, output, spans, text};
use crate::ffi::boundary::{boundary, status};
use crate::ffi::codes::{hixl, negative};
use crate::ffi::handles;
use crate::ffi::types::mooncake::{INVALID_BATCH, batch_id_t, transfer_engine_t};

const PEER: &str = "remote_engine";

/// HIXL's call, with the engine for `this`. Moves any number of descriptors between this engine and
/// the one named `remote_engine`, connecting on demand, and gives a WEIR_SYNC_* code. A descriptor that
/// fails does not stop the others. It returns by `timeout_ms`, and is then done with local memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn TransferSync(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    timeout_ms: i32,
) -> u32 {
    // SAFETY: the same contract.
    unsafe { weir_transfer_sync(engine, remote_engine, op, descs, count, timeout_ms) }
}

/// The twin of TransferSync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_sync(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    timeout_ms: i32,
) -> u32 {
    status("TransferSync", engine, hixl, |engine| {
        if timeout_ms <= 0 {
            return Err(error!(Invalid, "timeout_ms is {timeout_ms}; pass at least 1"));
        }
        let (peer, timeout) = (text(&remote_engine, PEER)?, Duration::from_millis(timeout_ms as u64));
        // SAFETY: the contract in `ffi`.
        unsafe { engine.batches.transfer_sync(peer, arguments::op(op)?, spans(descs, count)?, timeout) }
    })
}

/// As TransferSync, but returns at once with a new batch in `*batch_id`: one task for each descriptor.
/// Follow it with weir_wait or getTransferStatus, and free it with freeBatchID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_async(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    batch_id: *mut batch_id_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_transfer_async", negative, || unsafe {
        let batch = output(batch_id, "batch_id")?.write(INVALID_BATCH);
        *batch = handles::get(engine)?.batches.transfer_async(
            text(&remote_engine, PEER)?,
            arguments::op(op)?,
            spans(descs, count)?,
        )?;
        Ok(0)
    })
}

/// Sleeps until every task of a batch is final. Gives 0 if all completed, else the WEIR_ERR_* code of
/// the first that failed, or WEIR_ERR_STILL_RUNNING after `timeout_ms`. A negative timeout is none.
#[unsafe(no_mangle)]
pub extern "C" fn weir_wait(engine: transfer_engine_t, batch_id: batch_id_t, timeout_ms: i32) -> c_int {
    let limit = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    status("weir_wait", engine, negative, |engine| engine.batches.wait(batch_id, limit))
}

/// Fails a batch's unfinished tasks, and returns within 1 s even if the peer is frozen. On return Weir is done
/// with their local memory. A cancelled write may have landed in part, but at a Weir peer no more of it lands.
#[unsafe(no_mangle)]
pub extern "C" fn weir_cancel(engine: transfer_engine_t, batch_id: batch_id_t) -> c_int {
    status("weir_cancel", engine, negative, |engine| engine.batches.cancel(batch_id))
}

/// As weir_cancel, for the tasks of every batch that go to one peer. Later transfers work as usual.
#[unsafe(no_mangle)]
pub extern "C" fn weir_cancel_peer(engine: transfer_engine_t, remote_engine: FfiStr<'_>) -> c_int {
    status("weir_cancel_peer", engine, negative, |engine| {
        engine.batches.cancel_peer(text(&remote_engine, PEER)?)
    })
}
