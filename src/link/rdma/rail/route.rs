//! What this side knows of a peer's NIC that it sends to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use super::health::Health;
use crate::directory::Found;
use crate::flow::PathId;
use crate::link::path::{Listener, PathEvent};
use crate::link::remote::RemoteMap;
use crate::wire::metadata::Device;

pub struct Route {
    /// To look the peer up by.
    pub name: String,
    pub address: SocketAddr,
    /// How many queue pairs to offer.
    pub qps: usize,
    /// A stock peer cannot tell that this side has closed its queue pairs, so it is given new ones unasked.
    pub owes_handshake: bool,
    pub device: Device,
    pub remote: RemoteMap,
    /// The peer's, as of `remote`.
    pub key_epoch: u64,
    /// The epoch that the queued writes were submitted in.
    pub epoch: u64,
    /// Metadata asked for after this is wanted.
    pub refresh_after: Option<Instant>,
    /// A key may have been revoked, so nothing is posted until the refresh.
    pub is_stale: bool,
    /// While an errand is out: the failures that have been paused for.
    pub reconnecting: Option<u32>,
    /// An attempt whose writes went unanswered. They can land until the peer has closed its end.
    pub unconfirmed: Option<u64>,
    pub health: Health,
    /// The routers that send over the path, by their own id for it. Two names for one engine share it.
    pub users: BTreeMap<PathId, User>,
}

pub struct User {
    pub listener: Listener,
    /// The one that its writes were submitted in. Another name for the peer may know a later one.
    pub epoch: u64,
    pub has_other_way: bool,
}

impl Route {
    pub fn new(found: &Found, device: &Device, qps: usize, epoch: u64) -> Self {
        Self {
            name: found.name.clone(),
            address: found.address,
            qps,
            owes_handshake: false,
            device: device.clone(),
            remote: RemoteMap::new(found, Some(&device.name)),
            key_epoch: found.metadata.weir_key_epoch.unwrap_or(0),
            epoch,
            refresh_after: None,
            is_stale: false,
            reconnecting: None,
            unconfirmed: None,
            health: Health::default(),
            users: BTreeMap::new(),
        }
    }

    /// Work that has no other way is better tried again where it is.
    pub fn may_go_down(&self) -> bool {
        self.users.values().any(|user| user.has_other_way)
    }

    pub fn tell(&self, event: impl Fn() -> PathEvent) {
        self.users.values().for_each(|user| user.listener.tell(event()));
    }

    pub fn tell_health(&self) {
        self.tell(|| self.health.outage().cloned().map_or(PathEvent::Up, PathEvent::Down));
    }

    pub fn want_refresh(&mut self, after: Instant) {
        self.refresh_after = self.refresh_after.max(Some(after));
    }
}
