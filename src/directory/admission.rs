//! Whom an engine admits by where they call from: its own user on this host, the hosts that it has dialled, and
//! what `WEIR_ALLOW` adds.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use ipnet::IpNet;

use crate::base::allow::Allow;
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, InterfaceAddress, Owner, Socket};

/// Past this many, the host that was dialled longest ago is forgotten.
const DIALLED_MAX: usize = 65_536;

pub struct Admission {
    allow: Option<Allow>,
    has_key: bool,
    /// What the word `subnet` stands for, so far.
    subnets: Mutex<Vec<IpNet>>,
    /// Never an address of this host, which all its users share.
    dialled: Mutex<HashMap<IpAddr, Instant>>,
}

/// Why a caller is not refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Admitted,
    OwnUser,
    /// It is on this host, and hung up before its user could be looked up. This is what to say if that refuses it.
    Gone(Error),
}

impl Admission {
    pub fn new(allow: Option<Allow>, has_key: bool) -> Self {
        Self { allow, has_key, subnets: Mutex::default(), dialled: Mutex::default() }
    }

    pub fn wants_subnets(&self) -> bool {
        self.allow.as_ref().is_some_and(|allow| allow.subnet)
    }

    /// Adds to what `subnet` stands for. Gives whether any of this host's addresses was `chosen`.
    pub fn add_subnets(&self, chosen: impl Fn(&InterfaceAddress) -> bool) -> bool {
        let nets =
            Vec::from_iter(sys::interface_addresses().into_iter().filter(chosen).map(|own| own.net.trunc()));
        let mut subnets = lock(&self.subnets);
        for net in &nets {
            if !subnets.contains(net) {
                log::info!("WEIR_ALLOW=subnet admits {net}");
                subnets.push(*net);
            }
        }
        !nets.is_empty()
    }

    /// A peer calls back for RDMA handshakes and notices, and a queue pair serves both its ends anyway.
    pub fn note_dialled(&self, host: IpAddr) {
        let (host, mut dialled) = (host.to_canonical(), lock(&self.dialled));
        if !dialled.contains_key(&host) {
            if host.is_unspecified() || sys::may_be_own_address(host) {
                return;
            } else if dialled.len() == DIALLED_MAX {
                let oldest = dialled.iter().min_by_key(|(_, at)| **at).map(|(host, _)| *host);
                oldest.map(|host| dialled.remove(&host));
            }
        }
        dialled.insert(host, Instant::now());
    }

    fn is_listed(&self, address: IpAddr) -> bool {
        self.allow.as_ref().is_some_and(|allow| allow.lists(address))
            || lock(&self.subnets).iter().any(|net| net.contains(&address))
    }

    /// Decides on a connection that has been accepted. The error is for both sides to print.
    pub fn judge(&self, socket: &Socket) -> Result<Standing> {
        let unknown = |why| {
            error!(Limit, "the called engine cannot tell who the caller is: {why}; check its `ulimit -n`")
        };
        let (address, owner) =
            match socket.peer_address().map_err(unknown)?.zip(socket.own_address().map_err(unknown)?) {
                Some((from, to)) => {
                    let address = from.ip().to_canonical();
                    let is_own = || from.ip() == to.ip() || sys::may_be_own_address(address);
                    if self.is_listed(address)
                        || from.ip() != to.ip() && lock(&self.dialled).contains_key(&address)
                    {
                        return Ok(Standing::Admitted);
                    }
                    (address, if is_own() { sys::tcp_socket_owner(from, to).map_err(unknown)? } else { None })
                }
                None => ([127, 0, 0, 1].into(), Some(Owner::User(socket.peer_user().map_err(unknown)?))),
            };
        let own_user = nix::unistd::geteuid().as_raw();
        // A process can call from any address of its host, so listing one admits them all to shared memory.
        let is_host_listed = || sys::interface_addresses().iter().any(|own| self.is_listed(own.net.addr()));
        let every_user = "To admit every user of that host";
        match owner {
            Some(Owner::User(user)) if user == own_user && !sys::may_be_any_user(user) => {
                Ok(Standing::OwnUser)
            }
            Some(Owner::User(_)) if matches!(socket.own_address(), Ok(None)) && is_host_listed() => {
                Ok(Standing::Admitted)
            }
            Some(Owner::User(user)) if user == own_user => Err(self.refusal(
                address,
                format_args!(
                    "shows as user {user}, as do all outside the engine's user namespace. {every_user}"
                ),
            )),
            Some(Owner::User(user)) => Err(self.refusal(
                address,
                format_args!("runs as user {user}, and the called engine as user {own_user}. {every_user}"),
            )),
            Some(Owner::Closed) => Ok(Standing::Gone(self.refusal(
                address,
                format_args!(
                    "hung up before its user could be told, as Mooncake before 0.3.12 does. {every_user}"
                ),
            ))),
            None => Err(self.refusal(
                address,
                format_args!(
                    "is not one that the called engine has dialled, or has in WEIR_ALLOW. To admit it"
                ),
            )),
        }
    }

    /// Ends in the line to export, which shows a stranger nothing of what is allowed.
    fn refusal(&self, address: IpAddr, why: std::fmt::Arguments<'_>) -> Error {
        let value = match (&self.allow, self.has_key) {
            (Some(_), _) => format!("\"{address},$WEIR_ALLOW\""),
            (None, false) => address.to_string(),
            // Only the metrics port refuses here, and a list would then bind the holders of the key too.
            (None, true) => format!("{address},subnet  # and any range that has peers outside the subnet"),
        };
        error!(
            Denied,
            "the caller at {address} {why}, start the called engine after: export WEIR_ALLOW={value}"
        )
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn the_table_of_dialled_hosts_keeps_the_newest_and_never_has_this_host() {
        let admission = Admission::new(None, false);
        for own in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "0.0.0.0"] {
            admission.note_dialled(own.parse().unwrap());
        }
        sys::interface_addresses().iter().for_each(|own| admission.note_dialled(own.net.addr()));
        assert!(lock(&admission.dialled).is_empty());
        let host = |number: usize| IpAddr::from(Ipv6Addr::from_bits(0x2001_0db8 << 96 | number as u128));
        admission.note_dialled(host(0));
        admission.note_dialled(host(1));
        lock(&admission.dialled).extend((2..DIALLED_MAX).map(|number| (host(number), Instant::now())));
        admission.note_dialled(host(0));
        admission.note_dialled(host(DIALLED_MAX));
        let dialled = lock(&admission.dialled);
        assert_eq!(
            [0, 1, DIALLED_MAX].map(|number| dialled.contains_key(&host(number))),
            [true, false, true]
        );
        assert_eq!(dialled.len(), DIALLED_MAX);
    }
}
