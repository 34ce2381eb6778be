//! Each kind of error as a number, in each of the ABI's three families.

use std::ffi::c_int;

use super::types::weir::*;
use crate::base::error::ErrorKind::{self, *};

pub fn negative(kind: ErrorKind) -> c_int {
    match kind {
        Invalid => WEIR_ERR_INVALID,
        Limit => WEIR_ERR_LIMIT,
        NotRegistered => WEIR_ERR_NOT_REGISTERED,
        Busy => WEIR_ERR_BUSY,
        Overlap => WEIR_ERR_OVERLAP,
        Unreachable | Denied | Protocol => WEIR_ERR_UNREACHABLE,
        UnknownSegment => WEIR_ERR_UNKNOWN_SEGMENT,
        Store => WEIR_ERR_METADATA,
        Device => WEIR_ERR_DEVICE,
        Unsupported => WEIR_ERR_UNSUPPORTED,
        Refused => WEIR_ERR_REFUSED,
        Timeout => WEIR_ERR_TIMEOUT,
        StillRunning => WEIR_ERR_STILL_RUNNING,
        Cancelled => WEIR_ERR_CANCELLED,
        PeerLost => WEIR_ERR_PEER_LOST,
        Mismatch => WEIR_ERR_MISMATCH,
        Internal | Stale => WEIR_ERR_INTERNAL,
    }
}

/// Mooncake's batch calls.
pub fn positive(kind: ErrorKind) -> c_int {
    match kind {
        Limit | NotRegistered | Busy => -negative(kind),
        _ => -WEIR_ERR_INVALID,
    }
}

/// Mooncake has one code for every notice that was not delivered.
pub fn notice(kind: ErrorKind) -> c_int {
    match kind {
        Invalid | UnknownSegment | Internal => negative(kind),
        _ => WEIR_ERR_UNREACHABLE,
    }
}

pub fn hixl(kind: ErrorKind) -> u32 {
    match kind {
        Invalid | Overlap | UnknownSegment | Refused => WEIR_SYNC_PARAM_INVALID,
        Timeout | StillRunning => WEIR_SYNC_TIMEOUT,
        Unreachable | Denied | Store => WEIR_SYNC_NOT_CONNECTED,
        Unsupported => WEIR_SYNC_UNSUPPORTED,
        Limit | Busy => WEIR_SYNC_RESOURCE_EXHAUSTED,
        NotRegistered | PeerLost | Protocol | Cancelled | Device | Mismatch | Internal | Stale => {
            WEIR_SYNC_FAILED
        }
    }
}
