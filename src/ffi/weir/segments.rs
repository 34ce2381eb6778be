//! Twins of the calls that open and forget peers, and the fence.

use std::ffi::c_int;

use ffi_support::FfiStr;

use crate::ffi::arguments::text;
use crate::ffi::boundary::{status, with_engine};
use crate::ffi::codes::negative;
use crate::ffi::types::mooncake::{segment_id_t, transfer_engine_t};

const NAME: &str = "the segment name";

/// The twin of openSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_open_segment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> segment_id_t {
    with_engine("openSegment", engine, |_| -1, |engine| engine.peers.open_segment(text(&segment_name, NAME)?))
}

/// The twin of openSegmentNoCache.
#[unsafe(no_mangle)]
pub extern "C" fn weir_open_segment_no_cache(
    engine: transfer_engine_t,
    segment_name: FfiStr<'_>,
) -> segment_id_t {
    with_engine(
        "openSegmentNoCache",
        engine,
        |_| -1,
        |engine| engine.peers.reopen_segment(text(&segment_name, NAME)?),
    )
}

/// The twin of closeSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_close_segment(engine: transfer_engine_t, segment_id: segment_id_t) -> c_int {
    let _ = segment_id;
    status("closeSegment", engine, negative, |_| Ok(()))
}

/// The twin of removeLocalSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_remove_local_segment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    status("removeLocalSegment", engine, negative, |engine| {
        engine.peers.remove_segment(text(&segment_name, NAME)?)
    })
}

/// The twin of syncSegmentCache.
#[unsafe(no_mangle)]
pub extern "C" fn weir_sync_segment_cache(engine: transfer_engine_t) -> c_int {
    status("syncSegmentCache", engine, negative, |engine| engine.peers.sync_segments())
}

/// The twin of warmupEfaSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_warmup_efa_segment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    status("warmupEfaSegment", engine, negative, |_| text(&segment_name, NAME).map(drop))
}

/// Stops a peer's writes into this engine, with no help from the peer and no unregistering. Once it gives 0, no
/// write that the peer submitted before the call lands, so the pages may be reused. The peer's reads go on,
/// and so do later writes. Any other result promises nothing: WEIR_ERR_UNSUPPORTED for a stock Mooncake peer,
/// WEIR_ERR_UNREACHABLE for a name that is not known and does not answer, WEIR_ERR_INVALID for this engine.
#[unsafe(no_mangle)]
pub extern "C" fn weir_fence(engine: transfer_engine_t, peer: FfiStr<'_>) -> c_int {
    status("weir_fence", engine, negative, |engine| engine.fence(text(&peer, "the peer's name")?))
}
