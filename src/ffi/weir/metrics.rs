//! The figures of each link, NIC and peer: as structs, as JSON and as Prometheus text.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

use crate::base::error::error;
use crate::base::metrics::{Figures, LinkKind};
use crate::ffi::arena::Arena;
use crate::ffi::arguments::output;
use crate::ffi::boundary::boundary;
use crate::ffi::codes::negative;
use crate::ffi::handles;
use crate::ffi::types::mooncake::transfer_engine_t;

/// The formats of weir_metrics_text.
pub const WEIR_METRICS_JSON: c_int = 0;
pub const WEIR_METRICS_PROMETHEUS: c_int = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_failures_t {
    /// Such as "timeout" or "refused".
    pub cause: *const c_char,
    pub descriptors: u64,
}

/// The figures of a link, of one of its NICs or of one peer on it. Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_figures_t {
    /// "none" for work that failed before it had a link.
    pub link: *const c_char,
    /// At most one of these two is not NULL.
    pub nic: *const c_char,
    pub peer: *const c_char,
    pub read_bytes: u64,
    pub write_bytes: u64,
    pub served_bytes: u64,
    /// Those that completed.
    pub descriptors: u64,
    pub bytes_in_flight: u64,
    pub credits_in_use: u64,
    pub credits_high_water: u64,
    pub credit_wait_seconds: f64,
    /// Completed transfers in each bucket, not cumulative: one more than `latency_bound_count`.
    pub latency_counts: *const u64,
    pub latency_sum_seconds: f64,
    /// Only the causes that have occurred.
    pub failures: *const weir_failures_t,
    pub failure_count: usize,
}

/// Later releases may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_metrics_t {
    /// Links, then NICs, then peers.
    pub rows: *const *const weir_figures_t,
    pub row_count: usize,
    /// The upper bound of each bucket but the last.
    pub latency_bounds_seconds: *const f64,
    pub latency_bound_count: usize,
    /// The port that WEIR_METRICS_PORT gave this engine, or 0.
    pub metrics_port: u16,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct weir_text_t {
    /// UTF-8, with a NUL after its length.
    pub text: *const c_char,
    pub length: usize,
}

fn row(
    arena: &mut Arena,
    link: &str,
    nic: Option<&str>,
    peer: Option<&str>,
    figures: &Figures,
) -> *const weir_figures_t {
    let convert = |(cause, &descriptors)| weir_failures_t { cause: arena.text(cause), descriptors };
    let failures = figures.failures.iter().map(convert).collect();
    let row = weir_figures_t {
        link: arena.text(link),
        nic: nic.map_or(null(), |nic| arena.text(nic)),
        peer: peer.map_or(null(), |peer| arena.text(peer)),
        read_bytes: figures.read_bytes,
        write_bytes: figures.write_bytes,
        served_bytes: figures.served_bytes,
        descriptors: figures.descriptors,
        bytes_in_flight: figures.bytes_in_flight,
        credits_in_use: figures.credits_in_use,
        credits_high_water: figures.credits_high_water,
        credit_wait_seconds: figures.credit_wait_seconds,
        latency_counts: arena.array(figures.latency.counts.clone()),
        latency_sum_seconds: figures.latency.sum_seconds,
        failures: arena.array(failures),
        failure_count: figures.failures.len(),
    };
    arena.array(vec![row])
}

/// Gives the figures since the engine was created, for weir_free. It waits for no peer and no transfer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_metrics(engine: transfer_engine_t, metrics: *mut *mut weir_metrics_t) -> c_int {
    boundary("weir_metrics", negative, || {
        // SAFETY: the contract in `ffi`.
        let answer = unsafe { output(metrics, "metrics") }?.write(null_mut());
        let (report, mut arena, mut rows) = (handles::get(engine)?.metrics(), Arena::default(), Vec::new());
        for (link, figures) in &report.links {
            rows.push(row(&mut arena, link, None, None, figures));
        }
        for (name, nic) in &report.nics {
            rows.push(row(&mut arena, LinkKind::Rdma.name(), Some(name), None, &nic.figures));
        }
        for (name, peer) in &report.peers {
            rows.extend(
                peer.links.iter().map(|(link, figures)| row(&mut arena, link, None, Some(name), figures)),
            );
        }
        let head = weir_metrics_t {
            row_count: rows.len(),
            rows: arena.array(rows),
            latency_bound_count: report.latency_bounds_seconds.len(),
            latency_bounds_seconds: arena.array(report.latency_bounds_seconds),
            metrics_port: report.metrics_port.unwrap_or(0),
        };
        *answer = arena.send(head);
        Ok(0)
    })
}

/// As weir_metrics, with every counter too, in one of the WEIR_METRICS_* formats. The JSON also says why each
/// peer has its link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_metrics_text(
    engine: transfer_engine_t,
    format: c_int,
    text: *mut *mut weir_text_t,
) -> c_int {
    boundary("weir_metrics_text", negative, || {
        // SAFETY: the contract in `ffi`.
        let answer = unsafe { output(text, "text") }?.write(null_mut());
        let (report, mut arena) = (handles::get(engine)?.metrics(), Arena::default());
        let text = match format {
            WEIR_METRICS_JSON => report.to_json(),
            WEIR_METRICS_PROMETHEUS => report.to_prometheus(),
            _ => {
                return Err(error!(
                    Invalid,
                    "{format} is not a format; pass WEIR_METRICS_JSON or WEIR_METRICS_PROMETHEUS"
                ));
            }
        };
        let head = weir_text_t { length: text.len(), text: arena.text(text) };
        *answer = arena.send(head);
        Ok(0)
    })
}
