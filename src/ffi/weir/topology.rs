//! NICs: finding them, reading Mooncake's matrix of them, and what an engine has installed.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

use ffi_support::FfiStr;

use crate::base::error::Result;
use crate::engine::find_nics;
use crate::ffi::arena::Arena;
use crate::ffi::arguments::{output, text};
use crate::ffi::boundary::{boundary, status};
use crate::ffi::codes::negative;
use crate::ffi::handles;
use crate::ffi::types::mooncake::transfer_engine_t;
use crate::wire::encode_json;
use crate::wire::topology::{Choice, Topology};

/// One NIC that memory at `location` may use. A location with none has one entry, whose `nic` is NULL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_nic_choice_t {
    pub location: *const c_char,
    pub nic: *const c_char,
    pub preferred: bool,
}

/// Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_topology_t {
    /// The same, as installTransport takes it.
    pub json: *const c_char,
    pub choices: *const weir_nic_choice_t,
    pub choice_count: usize,
}

/// Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_engine_info_t {
    pub rpc_port: u16,
    pub has_tcp: bool,
    /// The NICs in use. It is 0 unless "rdma" is installed.
    pub nic_count: usize,
    /// Their matrix, as JSON.
    pub topology: *const c_char,
}

fn names<'a>(list: &FfiStr<'a>) -> Result<Vec<&'a str>> {
    Ok(text(list, "nic_names")?.split(',').map(str::trim).filter(|name| !name.is_empty()).collect())
}

unsafe fn answer_with(
    function: &str,
    answer: *mut *mut weir_topology_t,
    make: impl FnOnce() -> Result<Topology>,
) -> c_int {
    boundary(function, negative, || {
        // SAFETY: the contract in `ffi`.
        let answer = unsafe { output(answer, "topology") }?.write(null_mut());
        let (topology, mut arena, mut choices) = (make()?, Arena::default(), Vec::new());
        for (location, Choice(near, far)) in &topology.0 {
            let location = arena.text(location);
            for (place, nic) in near.iter().chain(far).enumerate() {
                choices.push(weir_nic_choice_t {
                    location,
                    nic: arena.text(nic),
                    preferred: place < near.len(),
                });
            }
            if near.is_empty() && far.is_empty() {
                choices.push(weir_nic_choice_t { location, nic: null(), preferred: false });
            }
        }
        let head = weir_topology_t {
            json: arena.text(encode_json(&topology)),
            choice_count: choices.len(),
            choices: arena.array(choices),
        };
        *answer = arena.send(head);
        Ok(0)
    })
}

/// Gives each NUMA node with the NICs that can be opened, for weir_free. `nic_names` is "" for all that
/// MC_TE_FILTERS allows, or some of them with commas between. Finding none is no failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_find_nics(nic_names: FfiStr<'_>, topology: *mut *mut weir_topology_t) -> c_int {
    // SAFETY: the contract in `ffi`.
    unsafe { answer_with("weir_find_nics", topology, || find_nics(&names(&nic_names)?)) }
}

/// Reads the JSON that installTransport takes, for weir_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_parse_topology(json: FfiStr<'_>, topology: *mut *mut weir_topology_t) -> c_int {
    // SAFETY: the contract in `ffi`.
    unsafe { answer_with("weir_parse_topology", topology, || Topology::parse(text(&json, "the topology")?)) }
}

/// Installs "rdma" on what weir_find_nics finds, or "tcp" if that is nothing. MC_FORCE_TCP, MC_FORCE_HCA
/// and MC_CUSTOM_TOPO_JSON apply as they do to createTransferEngine's auto_discover.
#[unsafe(no_mangle)]
pub extern "C" fn weir_auto_install(engine: transfer_engine_t, nic_names: FfiStr<'_>) -> c_int {
    status("weir_auto_install", engine, negative, |engine| {
        engine.transports.install_best_among(&names(&nic_names)?)
    })
}

/// Says what the engine has installed, for weir_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_describe_engine(
    engine: transfer_engine_t,
    info: *mut *mut weir_engine_info_t,
) -> c_int {
    boundary("weir_describe_engine", negative, || {
        // SAFETY: the contract in `ffi`.
        let answer = unsafe { output(info, "info") }?.write(null_mut());
        let (overview, mut arena) = (handles::get(engine)?.transports.overview(), Arena::default());
        let head = weir_engine_info_t {
            rpc_port: overview.rpc_port,
            has_tcp: overview.has_tcp,
            nic_count: overview.topology.devices().len(),
            topology: arena.text(encode_json(&overview.topology)),
        };
        *answer = arena.send(head);
        Ok(0)
    })
}
