//! The part of the libibverbs ABI that Weir uses. `header_check` compares it with the real header.
//!
//! A field whose name starts with `_` only holds the place of C fields that Weir leaves alone.

use std::ffi::{c_int, c_uint, c_void};

/// Declares C structures and lists them for `header_check`. Each is `Whole`, or a `Prefix` that
/// stops after the last field Weir needs. `as` gives a field's C name where that differs.
macro_rules! structures {
    ($($(#[$attribute:meta])* $extent:ident $name:ident = $c_name:literal {
        $($field:ident $(as $c_field:literal)?: $type:ty,)+
    })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            $(#[$attribute])*
            pub struct $name {
                $(pub $field: $type,)+
            }
        )+

        #[cfg(test)]
        pub const STRUCTURES: &[super::header_check::Structure] = &[$(super::header_check::Structure {
            name: $c_name,
            extent: super::header_check::Extent::$extent,
            size: size_of::<$name>(),
            alignment: align_of::<$name>(),
            fields: &[$(super::header_check::Field {
                name: [$($c_field,)? stringify!($field)][0],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            },)+],
        },)+];
    };
}

/// Declares C constants and lists them for `header_check`.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
    };
}

/// Types that only libibverbs looks into.
pub type Device = c_void;
pub type Pd = c_void;

pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int;

structures! {
    /// The data path has no symbols: the header calls the provider through this table.
    Whole ContextOps = "struct ibv_context_ops" {
        _before_poll: [usize; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<ReqNotifyCq>,
        _before_post: [usize; 12],
        post_send: Option<PostSend>,
        _rest: [usize; 6],
    }
    Prefix Context = "struct ibv_context" {
        _device: usize,
        ops: ContextOps,
        _cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
    }
    Whole DeviceAttr = "struct ibv_device_attr" {
        _firmware_and_guids: [u64; 10],
        max_mr_size: u64,
        _pages_to_max_qp: [u32; 6],
        max_qp_wr: c_int,
        _flags_to_max_cq: [c_int; 4],
        max_cqe: c_int,
        _max_mr_and_pd: [c_int; 2],
        max_qp_rd_atom: c_int,
        _other_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _other_limits: [c_int; 16],
        max_pkeys: u16,
        _ack_delay: u8,
        phys_port_cnt: u8,
    }
    /// The exported `ibv_query_port` fills these 48 bytes alone, however much the header has grown.
    Prefix PortAttr = "struct ibv_port_attr" {
        state: c_uint,
        _max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        _capabilities: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet: [u8; 7],
        active_width: u8,
        active_speed: u8,
        _phys_state: u8,
        link_layer: u8,
        _flags: u8,
    }
    #[repr(align(8))]
    Whole Gid = "union ibv_gid" {
        raw: [u8; 16],
    }
    Prefix Mr = "struct ibv_mr" {
        _context_to_length: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    Prefix CompChannel = "struct ibv_comp_channel" {
        _context: usize,
        fd: c_int,
    }
    Prefix Cq = "struct ibv_cq" {
        _owners: [usize; 3],
        _handle: u32,
        cqe: c_int,
    }
    Prefix Qp = "struct ibv_qp" {
        _owners: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }
    Whole QpCap = "struct ibv_qp_cap" {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        _max_inline_data: u32,
    }
    Whole QpInitAttr = "struct ibv_qp_init_attr" {
        _qp_context: usize,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        _srq: usize,
        cap: QpCap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    Whole GlobalRoute = "struct ibv_global_route" {
        dgid: Gid,
        _flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    Whole AhAttr = "struct ibv_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        _path_bits_and_rate: [u8; 2],
        is_global: u8,
        port_num: u8,
    }
    Whole QpAttr = "struct ibv_qp_attr" {
        qp_state: c_uint,
        _cur_qp_state: c_uint,
        path_mtu: c_uint,
        _migration_and_qkey: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        _cap: QpCap,
        ah_attr: AhAttr,
        _alt_ah_attr: AhAttr,
        pkey_index: u16,
        _alt_pkey_and_draining: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alt_path: [u8; 2],
        _rate_limit: u32,
    }
    Whole Sge = "struct ibv_sge" {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    Whole SendWr = "struct ibv_send_wr" {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        _imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        _other_operations: [u32; 19],
    }
    Whole Wc = "struct ibv_wc" {
        wr_id: u64,
        status: c_uint,
        _rest: [u32; 9],
    }
    /// `element` is a C union; `events` says which member each event uses.
    Whole AsyncEvent = "struct ibv_async_event" {
        element: *mut c_void,
        event_type: c_uint,
    }
    Prefix Mlx5Context = "struct mlx5dv_context" {
        _version_and_flags: [u64; 2],
        comp_mask: u64,
        _capabilities: [u64; 9],
        num_lag_ports: u8,
    }
}

constants! {
    u64 {
        MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS = 1 << 9,
    }
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
    }
    c_int {
        IBV_QP_STATE = 1 << 0,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
    }
    c_uint {
        IBV_FORK_DISABLED = 0,

        IBV_PORT_DOWN = 1,
        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,

        IBV_MTU_256 = 1,
        IBV_MTU_512 = 2,
        IBV_MTU_1024 = 3,
        IBV_MTU_2048 = 4,
        IBV_MTU_4096 = 5,

        IBV_ACCESS_LOCAL_WRITE = 1 << 0,
        IBV_ACCESS_REMOTE_WRITE = 1 << 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

        IBV_QPT_RC = 2,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,

        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_READ = 4,
        IBV_SEND_SIGNALED = 1 << 1,

        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_QP_OP_ERR = 2,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_BAD_RESP_ERR = 7,
        IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,
        IBV_WC_REM_ABORT_ERR = 16,
        IBV_WC_FATAL_ERR = 19,
        IBV_WC_RESP_TIMEOUT_ERR = 20,
        IBV_WC_GENERAL_ERR = 21,

        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11,
        IBV_EVENT_PKEY_CHANGE = 12,
        IBV_EVENT_SM_CHANGE = 13,
        IBV_EVENT_CLIENT_REREGISTER = 17,
        IBV_EVENT_GID_CHANGE = 18,
    }
}
