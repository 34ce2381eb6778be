//! The numbers by which callers name regions and requests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::error::{Error, error};

/// No handle is 0 or ever reused, so a stale one names nothing.
pub(super) fn next_handle() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

pub(super) fn unknown_region(handle: u64) -> Error {
    error!(Invalid, "{handle:#x} is not a registered region; pass the handle from RegisterMem, once")
}
