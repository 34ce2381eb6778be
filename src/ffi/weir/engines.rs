//! Twins of the calls that make, set up and describe an engine.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use ffi_support::FfiStr;

use crate::base::error::error;
use crate::base::settings::Settings;
use crate::engine::Engine;
use crate::ffi::arguments::{copy_text, output, text};
use crate::ffi::boundary::{boundary, status, with_engine};
use crate::ffi::codes::negative;
use crate::ffi::types::mooncake::{nic_load_stat_t, transfer_engine_t, transport_t};
use crate::ffi::{handles, signals};
use crate::wire::topology::Topology;

/// The twin of createTransferEngine.
#[unsafe(no_mangle)]
pub extern "C" fn weir_create_transfer_engine(
    metadata_conn_string: FfiStr<'_>,
    local_server_name: FfiStr<'_>,
    ip_or_host_name: FfiStr<'_>,
    rpc_port: u64,
    auto_discover: c_int,
) -> transfer_engine_t {
    let _ = (ip_or_host_name, rpc_port);
    boundary(
        "createTransferEngine",
        |_| null_mut(),
        || {
            let (metadata, name) =
                (text(&metadata_conn_string, "the metadata string")?, text(&local_server_name, "the name")?);
            let engine = Engine::create(metadata, name, Settings::from_environment()?)?;
            if auto_discover != 0 {
                engine.transports.install_best().inspect_err(|_| engine.destroy())?;
            }
            Ok(handles::insert(engine))
        },
    )
}

/// The twin of destroyTransferEngine.
#[unsafe(no_mangle)]
pub extern "C" fn weir_destroy_transfer_engine(engine: transfer_engine_t) {
    if !engine.is_null() {
        boundary("destroyTransferEngine", drop, || handles::destroy(engine));
    }
}

/// The twin of discoverTopology.
#[unsafe(no_mangle)]
pub extern "C" fn weir_discover_topology(engine: transfer_engine_t) -> c_int {
    status("discoverTopology", engine, negative, |_| Ok(()))
}

/// The twin of getLocalIpAndPort.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_get_local_ip_and_port(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("getLocalIpAndPort", engine, negative, |engine| unsafe {
        copy_text(&engine.address(), buf_out, buf_len)
    })
}

/// The twin of installTransport.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_install_transport(
    engine: transfer_engine_t,
    proto: FfiStr<'_>,
    args: *mut *mut c_void,
) -> transport_t {
    static TOKENS: [u8; 4] = [0; 4];
    with_engine(
        "installTransport",
        engine,
        |_| null_mut(),
        |engine| {
            // SAFETY: the contract in `ffi`.
            let json = unsafe {
                args.as_ref().filter(|json| !json.is_null()).map(|&json| FfiStr::from_raw(json.cast()))
            };
            let topology =
                json.map_or(Ok(Topology::default()), |json| Topology::parse(text(&json, "the topology")?))?;
            let token = match text(&proto, "the protocol")?.trim().to_ascii_lowercase().as_str() {
                "tcp" => {
                    engine.transports.install_tcp();
                    &TOKENS[0]
                }
                "rdma" => engine.transports.install_rdma(topology).map(|()| &TOKENS[1])?,
                "ascend" => engine.transports.install_best().map(|()| &TOKENS[2])?,
                "nvlink" | "nvlink_intra" => {
                    engine.transports.install_nvlink();
                    &TOKENS[3]
                }
                other => {
                    return Err(error!(
                        Unsupported,
                        "there is no transport {other:?}; install \"tcp\", \"rdma\", \"nvlink_intra\" or \"ascend\""
                    ));
                }
            };
            Ok(std::ptr::from_ref(token).cast_mut().cast())
        },
    )
}

/// The twin of uninstallTransport.
#[unsafe(no_mangle)]
pub extern "C" fn weir_uninstall_transport(engine: transfer_engine_t, proto: FfiStr<'_>) -> c_int {
    status("uninstallTransport", engine, negative, |_| text(&proto, "the protocol").map(drop))
}

/// The twin of getNicLoadStats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_get_nic_load_stats(
    engine: transfer_engine_t,
    stats: *mut nic_load_stat_t,
    count: *mut usize,
) -> c_int {
    status("getNicLoadStats", engine, negative, |engine| {
        let loads = engine.nic_loads();
        // SAFETY: the contract in `ffi`. Going in, `*count` is the room in `stats`.
        unsafe {
            output(stats, "stats")?;
            let room = std::mem::replace(output(count, "count")?.assume_init_mut(), loads.len());
            for (place, load) in loads.iter().take(room).enumerate() {
                let mut device_name = [0; 64];
                copy_text(&load.name, device_name.as_mut_ptr(), device_name.len())?;
                let (inflight_bytes, ewma_bandwidth_bps) = (load.bytes_in_flight, load.bytes_per_second);
                stats.add(place).write(nic_load_stat_t { device_name, inflight_bytes, ewma_bandwidth_bps });
            }
        }
        Ok(())
    })
}

/// The twin of showLinks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_show_links(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
    json: c_int,
) -> c_int {
    status("showLinks", engine, negative, |engine| {
        let links = if json != 0 { engine.links_as_json() } else { engine.links_as_text() };
        // SAFETY: the contract in `ffi`.
        unsafe { copy_text(&links, buf_out, buf_len) }
    })
}

/// The twin of enableGracefulShutdown.
#[unsafe(no_mangle)]
pub extern "C" fn weir_enable_graceful_shutdown(engine: transfer_engine_t) {
    with_engine("enableGracefulShutdown", engine, drop, |_| signals::enable());
}
