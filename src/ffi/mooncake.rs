//! Mooncake's 27 functions. Each only calls its `weir_*` twin, so that a library can export either set.

use std::ffi::{c_char, c_int, c_void};

use ffi_support::FfiStr;

pub use super::types::mooncake::*;
use super::weir::*;

/// Starts an engine, or gives NULL. `metadata_conn_string` is "P2PHANDSHAKE", or an http://, https://,
/// etcd:// or redis:// store. Without a store `local_server_name` is "host", "host:port" or
/// "[IPv6]:port"; if the port is 0, absent or taken, the engine picks one. With a store it is any text.
/// `auto_discover` installs RDMA if there is a device, else TCP. The other two arguments are ignored.
#[unsafe(no_mangle)]
pub extern "C" fn createTransferEngine(
    metadata_conn_string: FfiStr<'_>,
    local_server_name: FfiStr<'_>,
    ip_or_host_name: FfiStr<'_>,
    rpc_port: u64,
    auto_discover: c_int,
) -> transfer_engine_t {
    weir_create_transfer_engine(
        metadata_conn_string,
        local_server_name,
        ip_or_host_name,
        rpc_port,
        auto_discover,
    )
}

/// Fails all work, fences every region and frees every batch. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn destroyTransferEngine(engine: transfer_engine_t) {
    weir_destroy_transfer_engine(engine)
}

/// Gives 0. Devices are discovered when "rdma" is installed.
#[unsafe(no_mangle)]
pub extern "C" fn discoverTopology(engine: transfer_engine_t) -> c_int {
    weir_discover_topology(engine)
}

/// Writes the advertised "host:port", cut to fit. With P2PHANDSHAKE this is the name that peers open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getLocalIpAndPort(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_get_local_ip_and_port(engine, buf_out, buf_len) }
}

/// Installs "tcp", which includes shared memory, or "rdma"; gives NULL on failure. `args` or `args[0]`
/// may be NULL; else `args[0]` is JSON that chooses the NICs: {"cpu:0": [["preferred"], ["fallback"]]}.
/// "ascend" chooses between the two as auto_discover does.
/// "nvlink" and "nvlink_intra" keep peers on this host off RDMA, so that GPU memory can take a GPU ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn installTransport(
    engine: transfer_engine_t,
    proto: FfiStr<'_>,
    args: *mut *mut c_void,
) -> transport_t {
    // SAFETY: the same contract.
    unsafe { weir_install_transport(engine, proto, args) }
}

/// Does nothing, as in Mooncake.
#[unsafe(no_mangle)]
pub extern "C" fn uninstallTransport(engine: transfer_engine_t, proto: FfiStr<'_>) -> c_int {
    weir_uninstall_transport(engine, proto)
}

/// `*count` is the room in `stats` going in, and the number of NICs in use coming out. The bandwidth is in
/// bytes a second while the NIC had work, and is the port's speed until it has had some.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getNicLoadStats(
    engine: transfer_engine_t,
    stats: *mut nic_load_stat_t,
    count: *mut usize,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_get_nic_load_stats(engine, stats, count) }
}

/// Writes the NICs in use, their load and the topology, as text or JSON, cut to fit. The text also has each
/// peer's link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn showLinks(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
    json: c_int,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_show_links(engine, buf_out, buf_len, json) }
}

/// Makes SIGTERM and SIGINT destroy every engine and then exit with 128 plus the signal.
#[unsafe(no_mangle)]
pub extern "C" fn enableGracefulShutdown(engine: transfer_engine_t) {
    weir_enable_graceful_shutdown(engine)
}

/// Gives a peer's id, or -1. The same name gives the same id, and the engine's own gives 0.
/// The id works again when its peer has restarted.
#[unsafe(no_mangle)]
pub extern "C" fn openSegment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> segment_id_t {
    weir_open_segment(engine, segment_name)
}

/// As openSegment, but first asks who has the name now.
#[unsafe(no_mangle)]
pub extern "C" fn openSegmentNoCache(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> segment_id_t {
    weir_open_segment_no_cache(engine, segment_name)
}

/// Does nothing, as in Mooncake: the id stays usable.
#[unsafe(no_mangle)]
pub extern "C" fn closeSegment(engine: transfer_engine_t, segment_id: segment_id_t) -> c_int {
    weir_close_segment(engine, segment_id)
}

/// Forgets a peer, fails its unfinished transfers and makes its id invalid.
#[unsafe(no_mangle)]
pub extern "C" fn removeLocalSegment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    weir_remove_local_segment(engine, segment_name)
}

/// Asks every connected peer for its descriptor again. Gives 0 even if one is dead.
#[unsafe(no_mangle)]
pub extern "C" fn syncSegmentCache(engine: transfer_engine_t) -> c_int {
    weir_sync_segment_cache(engine)
}

/// Does nothing, as in Mooncake without EFA.
#[unsafe(no_mangle)]
pub extern "C" fn warmupEfaSegment(engine: transfer_engine_t, segment_name: FfiStr<'_>) -> c_int {
    weir_warmup_efa_segment(engine, segment_name)
}

/// Lends a range to the engine until it is unregistered. `location` is such as "cpu:0" or "*".
/// Gives 0; -1 for a bad range; -7 for an overlap; -202 if a NIC cannot pin it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn registerLocalMemory(
    engine: transfer_engine_t,
    addr: *mut c_void,
    length: usize,
    location: FfiStr<'_>,
    remote_accessible: c_int,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_register_local_memory(engine, addr, length, location, remote_accessible) }
}

/// A fence: on return no peer, NIC or thread of Weir touches the region again, so it can be unmapped.
/// Transfers that use it fail. Gives -3, and changes nothing, unless `addr` starts a region.
#[unsafe(no_mangle)]
pub extern "C" fn unregisterLocalMemory(engine: transfer_engine_t, addr: *mut c_void) -> c_int {
    weir_unregister_local_memory(engine, addr)
}

/// Registers all the ranges, open to peers, or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn registerLocalMemoryBatch(
    engine: transfer_engine_t,
    buffer_list: *mut buffer_entry_t,
    buffer_len: usize,
    location: FfiStr<'_>,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_register_local_memory_batch(engine, buffer_list, buffer_len, location) }
}

/// Fences every region that is known, and gives -3 if any address was not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unregisterLocalMemoryBatch(
    engine: transfer_engine_t,
    addr_list: *mut *mut c_void,
    addr_len: usize,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_unregister_local_memory_batch(engine, addr_list, addr_len) }
}

/// Gives a batch for up to `batch_size` requests in all, or INVALID_BATCH. The size reserves no memory.
#[unsafe(no_mangle)]
pub extern "C" fn allocateBatchID(engine: transfer_engine_t, batch_size: usize) -> batch_id_t {
    weir_allocate_batch_id(engine, batch_size)
}

/// Adds all the requests as tasks, or none: 1 for a bad argument, 2 over capacity. Never waits for a peer.
/// A bad remote range is accepted, and its task fails. A local buffer that is not registered must stay
/// mapped until its task is final.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn submitTransfer(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    entries: *mut transfer_request_t,
    count: usize,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_submit_transfer(engine, batch_id, entries, count) }
}

/// As submitTransfer. Once the whole batch has completed, the first request's peer gets the notice.
/// The last task to finish waits for that delivery, and fails if it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn submitTransferWithNotify(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    entries: *mut transfer_request_t,
    count: usize,
    notify_msg: notify_msg_t,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_submit_transfer_with_notify(engine, batch_id, entries, count, notify_msg) }
}

/// Tasks count from 0 in order of submission. Gives 0 for a failed task too, and then weir_last_error
/// says why it failed; 1 if there is no such task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getTransferStatus(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    task_id: usize,
    status: *mut transfer_status_t,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_get_transfer_status(engine, batch_id, task_id, status) }
}

/// Gives 4, and frees nothing, while a task is unfinished.
#[unsafe(no_mangle)]
pub extern "C" fn freeBatchID(engine: transfer_engine_t, batch_id: batch_id_t) -> c_int {
    weir_free_batch_id(engine, batch_id)
}

/// Returns once the notice is in the peer's inbox. Gives -200 for an unknown segment, and -102 if it
/// was not delivered. Name and text together may have 1 MiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn genNotifyInEngine(
    engine: transfer_engine_t,
    target_id: u64,
    notify_msg: notify_msg_t,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_gen_notify_in_engine(engine, target_id, notify_msg) }
}

/// Takes all notices, in order of arrival. Gives NULL and sets `*size` to 0 if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn getNotifsFromEngine(
    engine: transfer_engine_t,
    size: *mut c_int,
) -> *mut notify_msg_t {
    // SAFETY: the same contract.
    unsafe { weir_get_notifs_from_engine(engine, size) }
}

/// Frees what getNotifsFromEngine gave. (NULL, 0) is accepted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn freeNotifsMsgBuf(msg: *mut notify_msg_t, size: c_int) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_free_notifs_msg_buf(msg, size) }
}
