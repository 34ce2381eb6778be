//! Mooncake's types and constants, with its layouts.

// Some are only for the header.
#![allow(dead_code)]

use std::ffi::{c_char, c_int, c_void};

pub type transfer_engine_t = *mut c_void;
pub type transport_t = *mut c_void;
pub type segment_id_t = i32;
pub type segment_handle_t = i32;
pub type batch_id_t = u64;

/// The engine's own segment.
pub const LOCAL_SEGMENT: segment_id_t = 0;
pub const INVALID_BATCH: batch_id_t = u64::MAX;

pub const OPCODE_READ: c_int = 0;
pub const OPCODE_WRITE: c_int = 1;

/// Weir reports only STATUS_WAITING, STATUS_COMPLETED and STATUS_FAILED.
pub const STATUS_WAITING: c_int = 0;
pub const STATUS_PENDING: c_int = 1;
pub const STATUS_INVALID: c_int = 2;
pub const STATUS_CANCELED: c_int = 3;
pub const STATUS_COMPLETED: c_int = 4;
pub const STATUS_TIMEOUT: c_int = 5;
pub const STATUS_FAILED: c_int = 6;

#[repr(C)]
pub struct transfer_request {
    pub opcode: c_int,
    /// The local buffer, for a read too.
    pub source: *mut c_void,
    pub target_id: segment_id_t,
    /// A virtual address in the peer.
    pub target_offset: u64,
    pub length: u64,
}
pub type transfer_request_t = transfer_request;

#[repr(C)]
pub struct transfer_status {
    pub status: c_int,
    /// The request's length once it has completed, else 0.
    pub transferred_bytes: u64,
}
pub type transfer_status_t = transfer_status;

#[repr(C)]
pub struct notify_msg {
    pub name: *mut c_char,
    pub msg: *mut c_char,
}
pub type notify_msg_t = notify_msg;

#[repr(C)]
pub struct buffer_entry {
    pub addr: *mut c_void,
    pub length: usize,
}
pub type buffer_entry_t = buffer_entry;

#[repr(C)]
pub struct nic_load_stat {
    pub device_name: [c_char; 64],
    pub inflight_bytes: u64,
    pub ewma_bandwidth_bps: f64,
}
pub type nic_load_stat_t = nic_load_stat;

/// No function takes this. It is here for source that names it.
#[repr(C)]
pub struct segment_desc {
    pub r#type: c_int,
    pub desc_: segment_desc_body,
}
pub type segment_desc_t = segment_desc;

#[repr(C)]
pub union segment_desc_body {
    pub rdma: segment_desc_rdma,
    pub nvmeof: segment_desc_nvmeof,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct segment_desc_rdma {
    pub addr: *mut c_void,
    pub size: u64,
    pub location: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct segment_desc_nvmeof {
    pub file_path: *const c_char,
    pub subsystem_name: *const c_char,
    pub proto: *const c_char,
    pub ip: *const c_char,
    pub port: u64,
}
