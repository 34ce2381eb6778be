//! Paged transfers through a layout, and strided ones without.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::Duration;

use ffi_support::FfiStr;

use super::notices::{counted_notice, weir_notice_t};
use crate::base::error::{Result, error};
use crate::engine::{Call, Engine, Layer, Layout, Pieces, Pool, Span, Strided};
use crate::ffi::arguments::{self, array, output, text};
use crate::ffi::boundary::{boundary, status};
use crate::ffi::codes::negative;
use crate::ffi::handles;
use crate::ffi::types::mooncake::{INVALID_BATCH, batch_id_t, transfer_engine_t};
use crate::ffi::types::weir::{
    weir_layer_t, weir_layout_t, weir_op_t, weir_pages_t, weir_pool_t, weir_strided_t,
};
use crate::wire::Notice;

const PEER: &str = "remote_engine";

fn layer(layer: &weir_layer_t) -> Layer {
    let pool = |pool: weir_pool_t| Pool {
        address: pool.addr as u64,
        page_count: pool.page_count as u64,
        page_stride: pool.page_stride as u64,
        piece_stride: pool.piece_stride as u64,
    };
    Layer {
        local: pool(layer.local),
        remote: pool(layer.remote),
        piece_bytes: layer.piece_len as u64,
        piece_count: layer.piece_count as u64,
    }
}

fn strided(desc: &weir_strided_t) -> Strided {
    Strided {
        first: Span {
            local: desc.local_addr as u64,
            remote: desc.remote_addr as u64,
            length: desc.len as u64,
        },
        count: desc.count as u64,
        local_stride: desc.local_stride as u64,
        remote_stride: desc.remote_stride as u64,
    }
}

unsafe fn pieces_of<N: Copy + Into<i128>>(layout: &Layout, pages: weir_pages_t) -> Result<Pieces<'_>> {
    // SAFETY: the contract in `ffi`.
    let list = |numbers: *const N, what| unsafe { array(numbers, pages.page_count, what) };
    let local = list(pages.local_pages.cast(), "local_pages")?;
    layout.pieces(
        pages.first_layer,
        pages.layer_count,
        local,
        list(pages.remote_pages.cast(), "remote_pages")?,
    )
}

pub(super) unsafe fn paged_pieces(layout: &Layout, pages: *const weir_pages_t) -> Result<Pieces<'_>> {
    // SAFETY: the contract in `ffi`.
    unsafe {
        let pages = array(pages, 1, "pages")?[0];
        match pages.number_size {
            4 => pieces_of::<i32>(layout, pages),
            8 => pieces_of::<i64>(layout, pages),
            size => Err(error!(Invalid, "number_size is {size}; pass 4 for int32_t, or 8 for int64_t")),
        }
    }
}

unsafe fn strided_pieces(descs: *const weir_strided_t, count: usize) -> Result<Pieces<'static>> {
    // SAFETY: the contract in `ffi`.
    Pieces::strided(unsafe { array(descs, count, "descs") }?.iter().map(strided))
}

pub(super) unsafe fn optional(notice: *const weir_notice_t) -> Result<Option<Notice>> {
    // SAFETY: the contract in `ffi`.
    (!notice.is_null()).then(|| unsafe { counted_notice(array(notice, 1, "notice")?[0]) }).transpose()
}

pub(super) unsafe fn call_to<'a>(
    peer: &FfiStr<'a>,
    op: MaybeUninit<weir_op_t>,
    notice: *const weir_notice_t,
) -> Result<Call<'a>> {
    // SAFETY: the contract in `ffi`.
    unsafe { Ok(Call { notice: optional(notice)?, ..Call::plain(text(peer, PEER)?, arguments::op(op)?) }) }
}

pub(super) fn limit(timeout_ms: i32) -> Result<Option<Duration>> {
    if timeout_ms == 0 {
        return Err(error!(Invalid, "timeout_ms is 0; pass at least 1, or -1 for no limit"));
    }
    Ok(u64::try_from(timeout_ms).ok().map(Duration::from_millis))
}

unsafe fn transfer(engine: &Engine, call: Call<'_>, pieces: &Pieces<'_>, timeout_ms: i32) -> Result<()> {
    // SAFETY: the contract in `ffi`.
    unsafe { engine.batches.transfer(call, pieces.spans(), limit(timeout_ms)?) }
}

/// Checks the layers of a paged cache, here and at the engine named `remote_engine`, and sets `*layout`; to 0
/// on failure. It makes no connection. The local pages must be registered. Once any of their regions has been
/// unregistered, the layout's transfers give WEIR_ERR_NOT_REGISTERED, even if the memory is registered again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_create_layout(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    layers: *const weir_layer_t,
    count: usize,
    layout: *mut weir_layout_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_create_layout", negative, || unsafe {
        let layout = output(layout, "layout")?.write(0);
        let (engine, layers) = (handles::get(engine)?, array(layers, count, "layers")?);
        *layout = engine.layouts.create(text(&remote_engine, PEER)?, layers.iter().map(layer))?;
        Ok(0)
    })
}

/// Transfers that have started go on. Destroying the engine frees its layouts too.
#[unsafe(no_mangle)]
pub extern "C" fn weir_free_layout(engine: transfer_engine_t, layout: weir_layout_t) -> c_int {
    status("weir_free_layout", engine, negative, |engine| engine.layouts.free(layout))
}

/// Moves pages of a layout, connecting on demand, and then sends `notice` unless that is NULL. If a page or a
/// layer is out of range, nothing moves. It returns by `timeout_ms`, and is then done with local memory.
/// With a negative timeout it lasts as long as the peer makes progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_pages(
    engine: transfer_engine_t,
    layout: weir_layout_t,
    op: MaybeUninit<weir_op_t>,
    pages: *const weir_pages_t,
    notice: *const weir_notice_t,
    timeout_ms: i32,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("weir_transfer_pages", engine, negative, |engine| unsafe {
        let layout = engine.layouts.get(layout)?;
        let call = layout.call(arguments::op(op)?, optional(notice)?);
        transfer(engine, call, &paged_pieces(&layout, pages)?, timeout_ms)
    })
}

/// As weir_transfer_pages, but returns at once with a new batch in `*batch_id`. Adjacent pieces may share a task,
/// so follow the batch as a whole, with weir_wait or weir_batch_status. Free it with freeBatchID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_pages_async(
    engine: transfer_engine_t,
    layout: weir_layout_t,
    op: MaybeUninit<weir_op_t>,
    pages: *const weir_pages_t,
    notice: *const weir_notice_t,
    batch_id: *mut batch_id_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_transfer_pages_async", negative, || unsafe {
        let batch = output(batch_id, "batch_id")?.write(INVALID_BATCH);
        let engine = handles::get(engine)?;
        let layout = engine.layouts.get(layout)?;
        let call = layout.call(arguments::op(op)?, optional(notice)?);
        *batch = engine.batches.begin(call, paged_pieces(&layout, pages)?.spans())?.id;
        Ok(0)
    })
}

/// Moves evenly spaced pieces with no layout, so the local ones need not be registered. `notice` and
/// `timeout_ms` are as in weir_transfer_pages. If a local piece is at NULL or only partly registered, nothing
/// moves. A piece that fails on its way does not stop the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_strided(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_strided_t,
    count: usize,
    notice: *const weir_notice_t,
    timeout_ms: i32,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("weir_transfer_strided", engine, negative, |engine| unsafe {
        transfer(engine, call_to(&remote_engine, op, notice)?, &strided_pieces(descs, count)?, timeout_ms)
    })
}

/// As weir_transfer_strided, but returns at once with a new batch in `*batch_id`: one task for each piece, in
/// order. Follow it with weir_wait or getTransferStatus, and free it with freeBatchID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_transfer_strided_async(
    engine: transfer_engine_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_strided_t,
    count: usize,
    notice: *const weir_notice_t,
    batch_id: *mut batch_id_t,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    boundary("weir_transfer_strided_async", negative, || unsafe {
        let batch = output(batch_id, "batch_id")?.write(INVALID_BATCH);
        let (engine, call) = (handles::get(engine)?, call_to(&remote_engine, op, notice)?);
        *batch = engine.batches.begin(call, strided_pieces(descs, count)?.spans())?.id;
        Ok(0)
    })
}
