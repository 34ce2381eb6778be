//! What the word `subnet` in `WEIR_ALLOW` stands for in one engine.

use std::net::Ipv6Addr;
use std::sync::Arc;

use crate::base::name::Name;
use crate::base::runtime::Runtime;
use crate::base::sys::{self, InterfaceAddress};
use crate::directory::Directory;
use crate::link::rdma::nic::NicInfo;
use crate::link::rdma::sysfs::Sysfs;

pub fn admit_advertised(directory: &Arc<Directory>, runtime: &Runtime, advertised: &Name) {
    if !directory.admission.wants_subnets() {
        return;
    }
    let (resolver, name) = (directory.clone(), advertised.clone());
    let resolved = runtime.block_on(async move { resolver.in_time(resolver.resolve(&name)).await });
    let hosts = Vec::from_iter(resolved.into_iter().flatten().map(|address| address.ip().to_canonical()));
    if !directory.admission.add_subnets(|own| hosts.contains(&own.net.addr())) {
        log::warn!(
            "WEIR_ALLOW has the word subnet, but this engine advertises {}, which no interface of this host has; \
             list the peers' range in WEIR_ALLOW",
            advertised.host
        );
    }
}

pub fn admit_nic(directory: &Directory, nic: &NicInfo) {
    if !directory.admission.wants_subnets() {
        return;
    }
    // On RoCE the GID is an address, perhaps of a bond or a VLAN. On InfiniBand only IPoIB has one.
    let (gid, mut interfaces) =
        (Ipv6Addr::from(nic.gid).to_canonical(), Sysfs::default().interfaces_of(&nic.name));
    let of_gid = sys::interface_addresses().into_iter().filter(|own| own.net.addr() == gid);
    interfaces.extend(of_gid.map(|own| own.interface));
    // Every link has the same link-local subnet, so that would admit the neighbours on all of them.
    directory
        .admission
        .add_subnets(|own: &InterfaceAddress| interfaces.contains(&own.interface) && !own.is_link_local());
}
