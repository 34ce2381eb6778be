//! Twins of the calls that open and forget peers.

use std::ffi::c_int;

use ffi_support::FfiStr;

use crate::ffi::arguments::text;
use crate::ffi::boundary::{status, with_engine};
use crate::ffi::codes::negative;
use crate::ffi::mooncake::{segment_id_t, transfer_engine_t};

const NAME: &str = "the segment name";

/// The twin of openSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_open_segment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> segment_id_t {
    with_engine("openSegment", engine, |_| -1, |engine| engine.open_segment(text(&segment_name, NAME)?))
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
        |engine| engine.reopen_segment(text(&segment_name, NAME)?),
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
    status("removeLocalSegment", engine, negative, |engine| engine.remove_segment(text(&segment_name, NAME)?))
}

/// The twin of syncSegmentCache.
#[unsafe(no_mangle)]
pub extern "C" fn weir_sync_segment_cache(engine: transfer_engine_t) -> c_int {
    status("syncSegmentCache", engine, negative, |engine| engine.sync_segments())
}

/// The twin of warmupEfaSegment.
#[unsafe(no_mangle)]
pub extern "C" fn weir_warmup_efa_segment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    status("warmupEfaSegment", engine, negative, |_| text(&segment_name, NAME).map(drop))
}
