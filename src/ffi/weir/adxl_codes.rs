//! The numbers that the ADXL calls take and give.

use std::cell::Cell;
use std::ffi::c_int;

use crate::adxl::Outcome;
use crate::base::error::{ErrorKind, Result, error};
use crate::ffi::boundary::boundary;
use crate::ffi::codes::hixl;

pub const WEIR_ADXL_MEM_DEVICE: c_int = 0;
pub const WEIR_ADXL_MEM_HOST: c_int = 1;

/// A request's states. Only a vendor gives WEIR_ADXL_TIMEOUT.
pub const WEIR_ADXL_WAITING: c_int = 0;
pub const WEIR_ADXL_COMPLETED: c_int = 1;
pub const WEIR_ADXL_TIMEOUT: c_int = 2;
pub const WEIR_ADXL_FAILED: c_int = 3;

/// `boundary`, where no failure is routine: callers of these faces cannot ask for the cause.
pub(super) fn logged(method: &str, body: impl FnOnce() -> Outcome) -> u32 {
    let status = Cell::new(None);
    boundary(
        method,
        |kind| status.get().unwrap_or(hixl(kind)),
        || {
            body().map(|()| 0).map_err(|failure| {
                status.set(failure.vendor_status.or(Some(hixl(failure.why.kind()))));
                failure.why.with_kind(ErrorKind::Internal)
            })
        },
    )
}

pub(super) fn is_host(mem_type: c_int) -> Result<bool> {
    match mem_type {
        WEIR_ADXL_MEM_DEVICE | WEIR_ADXL_MEM_HOST => Ok(mem_type == WEIR_ADXL_MEM_HOST),
        _ => Err(error!(Invalid, "{mem_type} is not a memory type; use 0 for device or 1 for host")),
    }
}
