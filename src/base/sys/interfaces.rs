//! This host's network interfaces.

use std::net::IpAddr;

use ipnet::IpNet;

use super::opening::opening;
use super::socket::internet_address;

/// One address of an interface.
#[derive(Clone, Debug)]
pub struct InterfaceAddress {
    /// An alias is spelt `eth0:1`.
    pub interface: String,
    /// The address, with the length of its subnet's prefix.
    pub net: IpNet,
    flags: libc::c_int,
}

impl InterfaceAddress {
    pub fn is_link_local(&self) -> bool {
        match self.net.addr() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

pub fn interface_addresses() -> Vec<InterfaceAddress> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the list is the C library's until it is freed, and each address is null or as long as its family needs.
    unsafe {
        if opening(|| libc::getifaddrs(&mut list)) != 0 {
            return Vec::new();
        }
        let read = |entry: &libc::ifaddrs| {
            let (address, mask) =
                (internet_address(entry.ifa_addr)?.ip(), internet_address(entry.ifa_netmask));
            let net = mask.and_then(|mask| IpNet::with_netmask(address, mask.ip()).ok());
            Some(InterfaceAddress {
                interface: std::ffi::CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(),
                net: net.unwrap_or(address.into()),
                flags: entry.ifa_flags as libc::c_int,
            })
        };
        let found =
            std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).filter_map(read).collect();
        libc::freeifaddrs(list);
        found
    }
}

/// True also if the kernel will not list the addresses.
pub fn may_be_own_address(address: IpAddr) -> bool {
    let is_among =
        |own: Vec<InterfaceAddress>| own.is_empty() || own.iter().any(|own| own.net.addr() == address);
    address.is_loopback() || is_among(interface_addresses())
}

/// The first address, of one family, on a running interface that is not loopback. Not a link-local one.
pub fn first_lan_address(ipv6: bool) -> Option<IpAddr> {
    let is_wanted = |address: &IpAddr| match address {
        IpAddr::V4(_) => !ipv6,
        IpAddr::V6(address) => ipv6 && !address.is_unicast_link_local(),
    };
    let is_lan =
        |own: &InterfaceAddress| own.flags & (libc::IFF_RUNNING | libc::IFF_LOOPBACK) == libc::IFF_RUNNING;
    interface_addresses().into_iter().filter(is_lan).map(|own| own.net.addr()).find(is_wanted)
}
