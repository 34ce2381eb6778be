//! Choosing a queue pair's bond port and UDP source port, which only libmlx5 can do. It is loaded if a setting asks.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::abi::{self, Context, Mlx5Context, Qp};
use super::library::check;
use crate::base::library::{HostLibrary, functions};
use crate::base::{logging, sys};
use crate::link::rdma::nic::NicOptions;

functions! {
    Mlx5
    required {
        fn mlx5dv_query_device(*mut Context, *mut Mlx5Context) -> c_int;
    }
    optional {
        fn mlx5dv_modify_qp_lag_port(*mut Qp, u8) -> c_int;
        fn mlx5dv_modify_qp_udp_sport(*mut Qp, u16) -> c_int;
    }
}

const BALANCE: &str = "MC_MLX5_QP_LAG_PORT_BALANCE";
const SOURCE_PORTS: &str = "MC_MLX5_QP_UDP_SPORTS";

fn library() -> Result<&'static Mlx5, String> {
    static MLX5: OnceLock<Result<Mlx5, String>> = OnceLock::new();
    // SAFETY: the table describes that library.
    let load = || unsafe { HostLibrary::new("libmlx5.so.1", Mlx5::find) }.load();
    sys::get_or_init(&MLX5, load).as_ref().map_err(|why| format!("cannot load libmlx5 ({why})"))
}

/// Steers a queue pair by its place in its path. One that cannot be steered works as it is.
///
/// # Safety
/// `qp` is alive and ready to send, and belongs to `context`, which is the device `name`.
pub unsafe fn steer(name: &str, context: *mut Context, qp: *mut Qp, place: usize, options: &NicOptions) {
    // SAFETY: the caller's contract.
    for (variable, why) in unsafe { steer_with(library, context, qp, place, options) } {
        logging::warn_once(&format!(
            "{variable} has no effect on {name}: {why}; unset it, or use a ConnectX NIC"
        ));
    }
}

/// Gives each variable that could not be followed, and why. The contract is that of `steer`.
unsafe fn steer_with<'a>(
    library: impl Fn() -> Result<&'a Mlx5, String>,
    context: *mut Context,
    qp: *mut Qp,
    place: usize,
    options: &NicOptions,
) -> impl Iterator<Item = (&'static str, String)> {
    let too_old = || "this libmlx5 is too old".to_owned();
    let done = |code| check(code).map_err(|cause| cause.to_string());
    let balance = || {
        let library = library()?;
        let mut device =
            Mlx5Context { comp_mask: abi::MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS, ..Mlx5Context::default() };
        // SAFETY: the context is open, and the call fills only the fields that the mask asks for.
        done(unsafe { (library.mlx5dv_query_device)(context, &mut device) })?;
        // Hosts that share their settings need not all have bonds.
        let ports @ 2.. = usize::from(device.num_lag_ports) else { return Ok(()) };
        // SAFETY: the QP is alive.
        done(unsafe { library.mlx5dv_modify_qp_lag_port.ok_or_else(too_old)?(qp, (place % ports) as u8 + 1) })
    };
    let set_source = |ports: &[u16]| {
        // SAFETY: the QP is alive.
        done(unsafe {
            library()?.mlx5dv_modify_qp_udp_sport.ok_or_else(too_old)?(qp, ports[place % ports.len()])
        })
    };
    let ports = &options.udp_source_ports;
    let outcomes = [
        (BALANCE, options.balances_bond.then(balance)),
        (SOURCE_PORTS, (!ports.is_empty()).then(|| set_source(ports))),
    ];
    outcomes.into_iter().filter_map(|(variable, outcome)| Some((variable, outcome?.err()?)))
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;
    use crate::base::settings::Settings;

    /// What the double takes for a queue pair: its bond port and its source port.
    type Ports = (u8, u16);

    /// The double takes a context's address for the number of ports in its bond, and NULL for another maker's NIC.
    unsafe extern "C" fn query(context: *mut Context, device: *mut Mlx5Context) -> c_int {
        // SAFETY: the caller passes its own structure.
        let device = unsafe { &mut *device };
        if device.comp_mask == abi::MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS {
            device.num_lag_ports = context.addr() as u8;
        }
        if context.is_null() { libc::EOPNOTSUPP } else { 0 }
    }

    unsafe extern "C" fn set_bond_port(qp: *mut Qp, port: u8) -> c_int {
        // SAFETY: `steered` passes `Ports`.
        unsafe { (*qp.cast::<Ports>()).0 = port };
        0
    }

    unsafe extern "C" fn set_source_port(qp: *mut Qp, port: u16) -> c_int {
        // SAFETY: `steered` passes `Ports`.
        unsafe { (*qp.cast::<Ports>()).1 = port };
        0
    }

    const DOUBLE: Mlx5 = Mlx5 {
        mlx5dv_query_device: query,
        mlx5dv_modify_qp_lag_port: Some(set_bond_port),
        mlx5dv_modify_qp_udp_sport: Some(set_source_port),
    };

    /// The ports, and the variables that drew a warning.
    fn steered(
        library: Option<&Mlx5>,
        values: [&str; 2],
        bond: usize,
        place: usize,
    ) -> (Ports, Vec<&'static str>) {
        let lookup =
            |name: &str| Some(values[[BALANCE, SOURCE_PORTS].iter().position(|&ours| ours == name)?].into());
        let (options, mut ports) = (Settings::from_source(&lookup).unwrap().rdma.nic, Ports::default());
        let (context, qp) = (ptr::without_provenance_mut(bond), (&raw mut ports).cast());
        // SAFETY: the double takes these.
        let refused = unsafe { steer_with(|| library.ok_or_else(String::new), context, qp, place, &options) };
        (ports, refused.map(|(variable, _)| variable).collect())
    }

    #[test]
    fn queue_pairs_take_the_ports_in_turn() {
        let ports =
            [0, 1, 2, 3].map(|place| steered(Some(&DOUBLE), ["true", "50000, 50001,50002,"], 2, place));
        assert_eq!(ports, [(1, 50000), (2, 50001), (1, 50002), (2, 50000)].map(|ports| (ports, vec![])));
        assert_eq!(steered(Some(&DOUBLE), ["1", ""], 1, 1), ((0, 0), vec![]), "there is no bond");
    }

    #[test]
    fn each_variable_that_cannot_be_followed_is_named() {
        let old = Mlx5 { mlx5dv_modify_qp_udp_sport: None, ..DOUBLE };
        assert_eq!(steered(Some(&old), ["1", "7"], 2, 0), ((1, 0), vec![SOURCE_PORTS]));
        assert_eq!(steered(Some(&DOUBLE), ["1", "7"], 0, 0), ((0, 7), vec![BALANCE]));
        assert_eq!(steered(None, ["1", "7"], 2, 0).1, [BALANCE, SOURCE_PORTS]);
        assert_eq!(steered(None, ["false", ""], 2, 0), ((0, 0), vec![]));
    }

    #[test]
    fn the_real_library_has_these_functions() {
        let library = library().unwrap();
        assert!(library.mlx5dv_modify_qp_lag_port.is_some() && library.mlx5dv_modify_qp_udp_sport.is_some());
    }
}
