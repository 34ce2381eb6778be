//! The engine's variables: those that a command must drop or set, and those that it must own up to.

use std::env;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use crate::base::name::Name;
use crate::base::settings::log_level;
use crate::base::sys;
use serde::Serialize;

use crate::tool::engine::LOOPBACK;
use crate::tool::failure::{Result, failure};

/// The names of the variables that the user had set. Values are left out, as some are passwords.
#[derive(Serialize)]
pub struct Variables {
    pub ignored: Vec<String>,
    /// Kept, because a NIC may need them. They can change the figures.
    pub kept: Vec<String>,
}

/// Those that are set and may be meant for an engine, in order.
pub fn names() -> Vec<String> {
    let mut names: Vec<String> = env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| {
            name.starts_with("MC_")
                || name.starts_with("WEIR_")
                || ["NCCL_IB_GID_INDEX", "WITH_NVIDIA_PEERMEM"].contains(&name.as_str())
        })
        .collect();
    names.sort();
    names
}

/// Changes this process's environment, which its children inherit.
///
/// # Safety
/// The process has one thread.
pub unsafe fn prepare(dropped: &[&str], set: &[(&str, &str)]) -> Variables {
    let is_ignored =
        |name: &String| dropped.contains(&name.as_str()) || set.iter().any(|pair| pair.0 == name);
    let (ignored, kept) = names().into_iter().partition(is_ignored);
    // SAFETY: with one thread, nothing reads the environment meanwhile.
    unsafe {
        dropped.iter().for_each(|name| env::remove_var(name));
        set.iter().for_each(|(name, value)| env::set_var(name, value));
        // The engine warns of each call that fails, and the command would then say it again.
        log_by_default("error");
    }
    Variables { ignored, kept }
}

/// Sets the level of the log, unless the user has. Any level below `info` leaves the start-up line out.
///
/// # Safety
/// The process has one thread.
pub unsafe fn log_by_default(level: &str) {
    if log_level() == Ok(None) {
        // SAFETY: with one thread, nothing reads the environment meanwhile.
        unsafe { env::set_var("WEIR_LOG", level) };
    }
}

/// For the engines of a command that has a `peer` on another host, or none.
pub fn own_address(named: Option<&str>, peer: Option<&str>) -> Result<String> {
    match (named, peer) {
        (Some(host), _) => Ok(host.into()),
        (None, Some(peer)) => address_towards(peer),
        (None, None) => Ok(LOOPBACK.into()),
    }
}

/// This host's address on the route to `peer`, which is one that the peer can call back. Sends nothing.
pub fn address_towards(peer: &str) -> Result<String> {
    let name = Name::parse(peer).map_err(|why| failure!(Usage, "{why}"))?;
    let route = |address: std::net::SocketAddr| {
        let socket = match address.is_ipv4() {
            true => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
            false => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
        };
        socket.connect(address).and_then(|()| socket.local_addr())
    };
    let addresses = sys::resolve(&name.host, 1).map_err(|why| failure!(Unreachable, "{why}"))?;
    let own = addresses.into_iter().find_map(|address| route(address).ok());
    own.map(|own| own.ip().to_string())
        .ok_or_else(|| failure!(Unreachable, "this host has no route to {}; check `ip route`", name.host))
}
