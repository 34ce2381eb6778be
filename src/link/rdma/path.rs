//! The state of the way from one local NIC to one NIC of a peer.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::chain::Chain;
use super::nic::{Status, WorkRequest};
use super::rail::Health;
use super::watch::Watch;
use crate::base::counters::Held;
use crate::base::error::Error;
use crate::base::promise::Promise;
use crate::directory::shares::Origin;
use crate::flow::{Burst, Spare};
use crate::link::remote::RemoteMap;
use crate::link::spread::Gauge;
use crate::wire::Identity;
use crate::wire::handshake::{nic_path, split_nic_path};
use crate::wire::metadata::{Device, SegmentMetadata};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathKey {
    pub nic_path: String,
    /// `None` for a stock peer.
    pub identity: Option<Identity>,
}

pub struct Path {
    pub key: PathKey,
    pub endpoint: Option<Endpoint>,
    /// `None` while only the peer has used the path.
    pub route: Option<Route>,
    /// The peer's highest attempt so far. A message from an older one is late.
    pub peer_attempt: u64,
    /// Whom the path counts against, once the peer has asked for it.
    pub caller: Option<Origin>,
}

/// The queue pairs of one attempt. They carry both sides' transfers; this side posts on the first.
pub struct Endpoint {
    pub attempt: u64,
    pub qps: Vec<u32>,
    /// Whom the QPs are connected to, once they are.
    pub far: Option<Far>,
    /// The peer's QPs that already send to these, if its request was answered without connecting.
    pub promised_to: Option<Vec<u32>>,
    /// A request from the peer has been answered with these QPs.
    pub answered: bool,
    /// The peer's QPs are known to be connected too.
    pub ready: bool,
    /// Posted and not retired, oldest first.
    pub chains: VecDeque<(Burst, Chain)>,
    pub sequence: u64,
    /// From the first failure on, nothing is posted.
    pub failure: Option<Failure>,
    /// The last request posted has come back, so nothing is left in the NIC.
    pub drained: bool,
    /// The credit of the probe that is out. Nothing else is, meanwhile.
    pub probe: Option<Spare>,
    /// Since when the NIC has owed a completion.
    pub heard_at: Instant,
    pub _counted: Held,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Far {
    pub qps: Vec<u32>,
    pub attempt: u64,
    /// The epoch that the peer holds this engine to.
    pub epoch: u64,
}

#[derive(Clone)]
pub enum Failure {
    /// The first error completion. The flushes behind it say nothing.
    Completion {
        id: u64,
        status: Status,
    },
    Other(Error),
}

/// What this side needs to send over a path.
pub struct Route {
    /// To look the peer up by.
    pub name: String,
    pub address: SocketAddr,
    /// How many queue pairs to offer.
    pub qps: usize,
    /// A stock peer cannot tell that this side has closed its QPs, so it is given new ones unasked.
    pub owes_handshake: bool,
    pub device: Device,
    pub remote: RemoteMap,
    /// The epoch that the queued writes were submitted in.
    pub epoch: u64,
    pub alarms: Vec<Promise<Error>>,
    /// A descriptor asked for after this is wanted.
    pub refresh_after: Option<Instant>,
    /// A key may have been revoked, so nothing is posted until the refresh.
    pub stale: bool,
    /// A `mend` task is at work.
    pub mending: bool,
    /// Breaks and failed RPCs since the last success, for the back-off.
    pub failures: u32,
    pub last_failure: Option<Error>,
    /// The last rejected request, until it succeeds, and how often its keys were rejected in a row.
    pub rejected: Option<(WorkRequest, u32)>,
    pub health: Health,
    pub gauge: Arc<Gauge>,
    /// The fans that send over the path, and have another way if it goes down.
    pub watchers: Vec<Weak<Watch>>,
}

impl PathKey {
    pub fn new(peer: &SegmentMetadata, device: &str) -> Self {
        Self { nic_path: nic_path(peer.rdma_name(), device), identity: peer.identity() }
    }

    /// The peer's name and its device's.
    pub fn split(&self) -> (&str, &str) {
        split_nic_path(&self.nic_path).unwrap_or_default()
    }
}

impl Path {
    /// The endpoint dates from before a fence that this side knows of, so the peer has closed its end.
    pub fn is_outdated(&self) -> bool {
        let far = self.endpoint.as_ref().and_then(|endpoint| endpoint.far.as_ref());
        far.zip(self.route.as_ref()).is_some_and(|(far, route)| far.epoch < route.epoch)
    }

    pub fn can_post(&self) -> bool {
        self.endpoint.as_ref().zip(self.route.as_ref()).is_some_and(|(endpoint, route)| {
            let same_epoch = endpoint.far.as_ref().is_some_and(|far| far.epoch == route.epoch);
            let is_in_use = !route.health.is_down() && endpoint.probe.is_none();
            endpoint.ready && endpoint.failure.is_none() && same_epoch && !route.stale && is_in_use
        })
    }
}

impl Endpoint {
    /// Whether the NIC has been given work that is not retired.
    pub fn is_busy(&self) -> bool {
        !self.chains.is_empty() || self.probe.is_some()
    }
}

fn keys_of(request: &WorkRequest) -> (u32, u32) {
    (request.local_key, request.remote_key)
}

impl Route {
    /// Gives how often the request's keys have now been rejected in a row.
    pub fn note_rejection(&mut self, request: WorkRequest) -> u32 {
        let earlier = self.rejected.filter(|(last, _)| keys_of(last) == keys_of(&request));
        let count = earlier.map_or(1, |(_, count)| count + 1);
        self.rejected = Some((request, count));
        count
    }

    /// A NIC can reject a good request, as Soft-RoCE does after resending. Only that request's own
    /// success clears its keys, or a busy neighbour would keep a bad one going round for ever.
    pub fn note_success(&mut self, requests: &[WorkRequest]) {
        self.rejected.take_if(|(last, _)| {
            let covers = |request: &WorkRequest| {
                last.remote_address.wrapping_sub(request.remote_address) < u64::from(request.length)
            };
            requests.iter().any(|request| keys_of(request) == keys_of(last) && covers(request))
        });
    }

    pub fn watchers(&self) -> impl Iterator<Item = Arc<Watch>> {
        self.watchers.iter().filter_map(Weak::upgrade)
    }

    pub fn is_watched(&self) -> bool {
        self.watchers().next().is_some()
    }

    pub fn call_watchers(&self) {
        self.watchers().for_each(|watch| watch.call());
    }

    pub fn want_refresh(&mut self, after: Instant) {
        self.refresh_after = self.refresh_after.max(Some(after));
    }

    /// Makes the peer's session look at who the peer is now.
    pub fn sound_alarms(&mut self, why: &Error) {
        self.alarms.drain(..).for_each(|alarm| alarm.set(why.clone()));
    }
}
