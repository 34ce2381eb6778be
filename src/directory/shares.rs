//! How much of an engine one peer, one address and all callers together may hold.
//!
//! A peer says itself who it is, so only the limit on its address binds one that lies. That limit has
//! room for many engines, and the limit on all has room for several full addresses.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use crate::base::error::{Result, error};
use crate::base::runtime::{back_off, sleep};
use crate::base::sync::lock;
use crate::base::sys;
use crate::wire::Identity;

/// Where a connection comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// Through the socket for shared memory.
    ThisHost,
    Address(IpAddr),
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ThisHost => out.write_str("this host"),
            Self::Address(address) => address.fmt(out),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    pub origin: Origin,
    /// `None` for a stock peer, and for any that has yet to say who it is.
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    Peer(Sender),
    Address(Origin),
    All,
}

impl Sender {
    /// A stock peer, told from its neighbours by the name that it gives.
    pub fn named(origin: Origin, name: &str) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        Self { origin, identity: Some(Identity(hash.into())) }
    }

    /// What counts against it counts against each of these.
    pub fn holders(self) -> [Holder; 3] {
        [Holder::Peer(self), Holder::Address(self.origin), Holder::All]
    }
}

impl From<Origin> for Sender {
    fn from(origin: Origin) -> Self {
        Self { origin, identity: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Connections,
    Requests,
    RequestBytes,
    LookUps,
    Streams,
    Rings,
    Refusals,
}

impl Resource {
    /// Its name, and its limits in the order of `Sender::holders`.
    fn limits(self) -> (&'static str, [usize; 3]) {
        const NONE: usize = usize::MAX;
        match self {
            Self::Connections => (
                "connections (at most three quarters of `ulimit -n`)",
                [NONE, (sys::open_files_max() / 4 * 3).min(16_384), NONE],
            ),
            Self::Requests => ("unfinished requests", [NONE, 2048, 8192]),
            Self::RequestBytes => ("bytes of unfinished requests", [NONE, 256 << 20, 1 << 30]),
            // Each may hold 128 MiB of metadata.
            Self::LookUps => ("look-ups on its behalf", [1, 4, 16]),
            Self::Streams => ("streams", [64, 4096, NONE]),
            Self::Rings => ("RDMA rings", [8, 128, NONE]),
            Self::Refusals => ("connections that are being told of a refusal", [NONE, 16, 64]),
        }
    }
}

#[derive(Clone, Default)]
pub struct Shares(Arc<Mutex<HashMap<(Resource, Holder), usize>>>);

/// Given back when it is dropped.
#[must_use]
pub struct Share {
    shares: Shares,
    resource: Resource,
    sender: Sender,
    amount: usize,
}

impl Shares {
    pub fn take(&self, resource: Resource, sender: Sender, amount: usize) -> Result<Share> {
        let ((what, limits), mut held) = (resource.limits(), lock(&self.0));
        for (holder, limit) in sender.holders().into_iter().zip(limits) {
            if held.get(&(resource, holder)).unwrap_or(&0) + amount > limit {
                let whom = match holder {
                    Holder::Peer(_) => "one peer",
                    Holder::Address(_) => "one address",
                    Holder::All => "all callers",
                };
                return Err(error!(
                    Limit,
                    "the called engine allows {whom} {limit} {what}; close some, or wait for them to end"
                ));
            }
        }
        sender
            .holders()
            .into_iter()
            .for_each(|holder| *held.entry((resource, holder)).or_default() += amount);
        Ok(Share { shares: self.clone(), resource, sender, amount })
    }

    /// As `take`, for callers that cannot be asked to try again. The caller bounds the wait.
    pub async fn wait_for(&self, resource: Resource, sender: Sender) -> Share {
        let mut failures = 0;
        loop {
            match self.take(resource, sender, 1) {
                Ok(share) => return share,
                Err(_) => sleep(back_off(failures)).await,
            }
            failures += 1;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = lock(&self.shares.0);
        for key in self.sender.holders().map(|holder| (self.resource, holder)) {
            let left = held.remove(&key).unwrap_or(0) - self.amount;
            held.extend((left > 0).then_some((key, left)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::base::runtime::{Runtime, within};

    #[test]
    fn a_second_look_up_of_one_name_waits_and_its_neighbours_do_not() {
        let runtime = Runtime::start().unwrap();
        let waits = runtime.block_on(async {
            let shares = Shares::default();
            let origin = Origin::Address([10, 0, 0, 1].into());
            let wait = |name| shares.wait_for(Resource::LookUps, Sender::named(origin, name));
            let (first, _of_another) = (wait("a").await, wait("b").await);
            let mut second = Box::pin(wait("a"));
            let waits = within(Duration::from_millis(30), &mut second).await.is_none();
            drop(first);
            Ok(waits && within(Duration::from_secs(60), second).await.is_some())
        });
        runtime.stop();
        assert_eq!(waits, Ok(true));
    }

    #[test]
    fn each_holder_has_its_own_limit_and_all_comes_back() {
        let shares = Shares::default();
        let take = |resource, host: u8, peer, amount| {
            let origin = Origin::Address([10, 0, 0, host].into());
            shares.take(resource, Sender { origin, identity: Some(Identity(peer)) }, amount)
        };
        let refusal = |result: Result<Share>| result.err().unwrap().to_string();
        let streams: Vec<_> = (0..64).map(|peer| take(Resource::Streams, 1, peer, 64).unwrap()).collect();
        assert!(refusal(take(Resource::Streams, 1, 0, 1)).contains("one peer 64"));
        assert!(refusal(take(Resource::Streams, 1, 64, 1)).contains("one address 4096"));
        assert!(take(Resource::Streams, 2, 0, 1).is_ok());
        let requests: Vec<_> = (0..4).map(|host| take(Resource::Requests, host, 0, 2048).unwrap()).collect();
        assert!(refusal(take(Resource::Requests, 4, 0, 1)).contains("all callers 8192"));
        drop((streams, requests));
        assert!(lock(&shares.0).is_empty());
    }
}
