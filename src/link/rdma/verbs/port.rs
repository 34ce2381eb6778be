//! Checks a port against the operator's options, and describes it.

use std::ffi::c_uint;
use std::net::Ipv6Addr;

use super::abi::{self, DeviceAttr, PortAttr};
use super::context::{Context, DeviceList};
use super::gid;
use super::library::check;
use crate::base::error::{Result, error};
use crate::base::sys;
use crate::link::rdma::nic::{Gid, NicInfo, NicOptions};
use crate::link::rdma::sysfs::Sysfs;

const MTUS: [(c_uint, u32); 5] = [
    (abi::IBV_MTU_256, 256),
    (abi::IBV_MTU_512, 512),
    (abi::IBV_MTU_1024, 1024),
    (abi::IBV_MTU_2048, 2048),
    (abi::IBV_MTU_4096, 4096),
];

/// The verbs code for an MTU, if it is one that RDMA has.
pub fn mtu_code(bytes: u32) -> Option<c_uint> {
    MTUS.iter().find(|mtu| mtu.1 == bytes).map(|mtu| mtu.0)
}

/// `present` is the GID that is in use, if one is.
pub fn describe(
    context: &Context,
    limits: &DeviceAttr,
    options: &NicOptions,
    present: Option<Gid>,
) -> Result<NicInfo> {
    let (number, count) = (options.port, limits.phys_port_cnt);
    if !(1..=count).contains(&number) {
        return Err(error!(Device, "it has no port {number}: set MC_IB_PORT between 1 and {count}"));
    }
    let port = query(context, number)?;
    require_active(number, port.state)?;
    if options.pkey_index >= port.pkey_tbl_len.max(1) {
        let (index, length) = (options.pkey_index, port.pkey_tbl_len.max(1));
        return Err(error!(Device, "it has no partition at index {index}: set MC_PKEY_INDEX below {length}"));
    }
    let table = gid_table(context, number, &port);
    let entry = gid::select(&table, options.gid_index, present)?;
    let rate = sysfs(context, &format!("ports/{number}/rate"));
    Ok(NicInfo {
        name: context.name.clone(),
        port: number,
        lid: port.lid,
        gid: entry.gid,
        gid_index: entry.index,
        mtu_bytes: mtu_bytes(port.active_mtu, options.mtu_bytes)?,
        numa_node: Sysfs::default().nic(&context.name).node,
        speed_gbps: speed_gbps(port.active_width, port.active_speed, rate.as_deref()),
        is_software: sysfs(context, "parent").is_some(),
        region_max_bytes: limits.max_mr_size,
        message_max_bytes: port.max_msg_sz,
    })
}

fn query(context: &Context, number: u8) -> Result<PortAttr> {
    let mut port = PortAttr::default();
    // SAFETY: the context is open, and `port` is as large as what this symbol fills.
    check(unsafe { (context.verbs.ibv_query_port)(context.raw(), number, &mut port) })
        .map_err(|cause| error!(Device, "cannot read the state of port {number}: {cause}"))?;
    Ok(port)
}

/// A driver that cannot take a device from its users only takes it off the list, and waits for them.
pub fn has_gone(context: &Context, number: u8) -> bool {
    let mut port = PortAttr::default();
    // SAFETY: the context is open, and `port` is as large as what this symbol fills.
    let answer = check(unsafe { (context.verbs.ibv_query_port)(context.raw(), number, &mut port) });
    answer.is_err_and(|cause| matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENODEV)))
        || DeviceList::new().is_ok_and(|list| !list.names().contains(&context.name))
}

pub fn is_active(context: &Context, number: u8) -> bool {
    query(context, number).is_ok_and(|port| port.state == abi::IBV_PORT_ACTIVE)
}

fn require_active(number: u8, state: c_uint) -> Result<()> {
    let advice = match state {
        abi::IBV_PORT_ACTIVE => return Ok(()),
        abi::IBV_PORT_DOWN => "is down: check its cable, and that its network interface is up",
        abi::IBV_PORT_INIT | abi::IBV_PORT_ARMED => "is not active yet: check that a subnet manager runs",
        _ => "is not active: see what `rdma link` reports",
    };
    Err(error!(Device, "port {number} {advice}"))
}

fn mtu_bytes(active_code: c_uint, bound_bytes: u32) -> Result<u32> {
    let usable = MTUS.iter().rfind(|&&(code, bytes)| code <= active_code && bytes <= bound_bytes);
    usable.map(|mtu| mtu.1).ok_or_else(|| {
        error!(
            Invalid,
            "the port has no MTU within {bound_bytes} bytes: set MC_MTU to 512, 1024, 2048 or 4096"
        )
    })
}

/// An unknown code counts as the slowest, so that the result is never zero. The code has no room for XDR, which
/// reads as NDR, so a higher `rate` from sysfs counts.
fn speed_gbps(width_code: u8, speed_code: u8, rate: Option<&str>) -> f64 {
    let width = match width_code {
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => 1.0,
    };
    let unit_gbps = match speed_code {
        2 => 5.0,
        4 | 8 => 10.0,
        16 => 14.0,
        32 => 25.0,
        64 => 50.0,
        128 => 100.0,
        _ => 2.5,
    };
    let stated = rate.and_then(|rate| rate.split(' ').next()?.parse().ok());
    f64::max(width * unit_gbps, stated.unwrap_or_default())
}

/// Types and interfaces come from sysfs, which has them under every version of libibverbs.
fn gid_table(context: &Context, number: u8, port: &PortAttr) -> Vec<gid::Entry> {
    let own = sys::interface_addresses();
    let entry = |index: u8| {
        let mut gid = abi::Gid::default();
        // SAFETY: the context is open, and `gid` outlives the call.
        let code = unsafe { (context.verbs.ibv_query_gid)(context.raw(), number, index.into(), &mut gid) };
        let attribute = |name| sysfs(context, &format!("ports/{number}/gid_attrs/{name}/{index}"));
        if code != 0 || gid.raw == [0; 16] {
            return None;
        }
        let (address, interface) = (Ipv6Addr::from(gid.raw).to_canonical(), attribute("ndevs"));
        Some(gid::Entry {
            index,
            gid: gid.raw,
            preferred_type: port.link_layer != abi::IBV_LINK_LAYER_ETHERNET
                || attribute("types").is_some_and(|name| name == "RoCE v2"),
            is_own: own.iter().any(|own| {
                own.net.addr() == address && own.interface.split(':').next() == interface.as_deref()
            }),
            interface,
        })
    };
    // A queue pair names its GID in one byte, so later rows are of no use.
    (0..=u8::MAX).take(port.gid_tbl_len.max(0) as usize).filter_map(entry).collect()
}

fn sysfs(context: &Context, file: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", context.name)).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mtu_is_the_lower_of_port_and_bound() {
        assert_eq!(mtu_bytes(abi::IBV_MTU_1024, 4096), Ok(1024));
        assert_eq!(mtu_bytes(abi::IBV_MTU_4096, 512), Ok(512));
        assert_eq!(mtu_bytes(abi::IBV_MTU_4096, 1500), Ok(1024));
        assert!(mtu_bytes(abi::IBV_MTU_4096, 255).unwrap_err().message().contains("MC_MTU"));
    }

    #[test]
    fn speed_is_width_times_rate() {
        assert_eq!(
            [(2, 32), (16, 128), (0, 0)].map(|(width, code)| speed_gbps(width, code, None)),
            [100.0, 200.0, 2.5]
        );
        assert_eq!(speed_gbps(2, 128, Some("800 Gb/sec (4X XDR)")), 800.0);
    }
}
