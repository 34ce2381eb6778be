//! A rail's table of paths, and what it knows of the peers that it sends to.

use super::Rail;
use super::health::Health;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::promise::Promise;
use crate::directory::Found;
use crate::flow::PathId;
use crate::link::job::{fenced, restarted};
use crate::link::rdma::path::{Path, PathKey, Route};
use crate::link::remote::RemoteMap;
use crate::wire::{Identity, Op};

/// For one NIC.
const PATHS_MAX: usize = 16_384;

impl Rail {
    pub(super) fn lane_of(&mut self, key: &PathKey) -> Result<PathId> {
        if let Some(&lane) = self.lanes.get(key) {
            return Ok(lane);
        } else if self.paths.len() == PATHS_MAX && !self.evict(|_| true) {
            return Err(error!(Limit, "{} already has paths to {PATHS_MAX} peers", self.nic.info().name));
        }
        self.serial += 1;
        self.lanes.insert(key.clone(), self.serial);
        self.paths.insert(
            self.serial,
            Path { key: key.clone(), endpoint: None, route: None, peer_attempt: 0, caller: None },
        );
        Ok(self.serial)
    }

    /// Stock never says goodbye, so when room is needed its oldest path that this side is not using goes.
    pub(super) fn evict(&mut self, chosen: impl Fn(&Path) -> bool) -> bool {
        let is_unused =
            |path: &Path| path.route.as_ref().is_none_or(|route| route.alarms.iter().all(Promise::is_set));
        let oldest = self.paths.iter().find(|&(&lane, path)| {
            path.key.identity.is_none() && chosen(path) && is_unused(path) && !self.flow.has_work(lane)
        });
        oldest.map(|(&lane, _)| lane).inspect(|&lane| self.remove(lane)).is_some()
    }

    pub(super) fn remove(&mut self, lane: PathId) {
        self.give_up(self.nic.now(), lane, &error!(PeerLost, "the peer has gone"));
        self.paths.remove(&lane).and_then(|path| self.lanes.remove(&path.key));
    }

    pub(super) fn route(&mut self, lane: PathId) -> Option<&mut Route> {
        self.paths.get_mut(&lane)?.route.as_mut()
    }

    /// The latest epoch that any name for the peer has learnt.
    pub fn epoch_of(&self, key: &PathKey) -> u64 {
        self.lanes.get(key).and_then(|lane| self.paths[lane].route.as_ref()).map_or(0, |route| route.epoch)
    }

    pub fn attach(
        &mut self,
        key: PathKey,
        found: &Found,
        epoch: u64,
        alarm: &Promise<Error>,
    ) -> Result<PathId> {
        let lane = self.lane_of(&key)?;
        let path = self.paths.get_mut(&lane).expect("the lane was just found");
        let device = found.metadata.devices.iter().find(|device| device.name == key.split().1);
        let device = device.ok_or_else(|| error!(Protocol, "it gave a NIC a name with an @ in it"))?;
        let is_stock = key.identity.is_none();
        let route = path.route.get_or_insert_with(|| Route {
            name: found.name.clone(),
            address: found.address,
            qps: if is_stock { self.stock_qps } else { 1 },
            owes_handshake: false,
            device: device.clone(),
            remote: RemoteMap::new(found, Some(&device.name)),
            epoch,
            alarms: Vec::new(),
            refresh_after: None,
            stale: false,
            mending: false,
            failures: 0,
            last_failure: None,
            rejected: None,
            health: Health::default(),
            gauge: Default::default(),
            watchers: Vec::new(),
        });
        // Two names for one engine share the path, and this one's welcome was slow.
        if epoch < route.epoch {
            return Err(error!(PeerLost, "it fenced this engine off while it was being opened"));
        }
        route.watchers.retain(|watch| watch.strong_count() > 0);
        if route.watchers.is_empty() {
            route.health = Health::default();
            route.gauge.set_outage(None);
        }
        // A stock peer that has restarted has the same path, but none of its queue pairs.
        let has_moved = (route.address, &route.device) != (found.address, device);
        (route.address, route.device) = (found.address, device.clone());
        route.alarms.retain(|alarm| !alarm.is_set());
        route.alarms.push(alarm.clone());
        if epoch > route.epoch {
            (route.epoch, route.health.struck_at) = (epoch, None);
            self.flow.visit(lane, |job| job.fail(&fenced(), |job, _| job.op == Op::Write));
            self.close(self.nic.now(), &[lane]);
        } else if has_moved && is_stock || path.is_outdated() {
            self.close(self.nic.now(), &[lane]);
        }
        self.handle_descriptor(lane, found)?;
        Ok(lane)
    }

    pub fn refresh(&mut self, key: &PathKey, found: &Found) -> Result<()> {
        self.lanes.get(key).copied().map_or(Ok(()), |lane| self.handle_descriptor(lane, found))
    }

    pub fn forget(&mut self, identity: Identity) {
        let gone: Vec<_> = self
            .lanes
            .iter()
            .filter(|(key, _)| key.identity == Some(identity))
            .map(|(_, &lane)| lane)
            .collect();
        gone.into_iter().for_each(|lane| self.remove(lane));
    }

    pub fn cut_off(&mut self, peer: &str) -> Result<()> {
        let is_peers = |key: &PathKey| key.identity.is_some() && key.split().0 == peer;
        let lanes: Vec<_> =
            self.lanes.iter().filter(|(key, _)| is_peers(key)).map(|(_, &lane)| lane).collect();
        self.close(self.nic.now(), &lanes);
        lanes.into_iter().for_each(|lane| self.tend(lane));
        self.stuck_qp.clone().map_or(Ok(()), Err)
    }

    pub fn handle_descriptor(&mut self, lane: PathId, found: &Found) -> Result<()> {
        let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) else { return Ok(()) };
        if found.metadata.identity() != key.identity
            || key.identity.is_none() && found.address != route.address
        {
            return Err(restarted().with_kind(ErrorKind::Unreachable));
        } else if found.asked_at > route.remote.asked_at {
            route.watchers().for_each(|watch| watch.tell(found));
            let newer = RemoteMap::new(found, Some(&route.device.name));
            let missing = std::mem::replace(&mut route.remote, newer).missing_from(&route.remote);
            if !missing.is_empty() {
                self.revoke(lane, &missing);
            }
        }
        let route = self.route(lane).expect("closing keeps the route");
        if route.refresh_after.take_if(|after| *after <= route.remote.asked_at || found.remembered).is_some()
        {
            route.stale = false;
        }
        self.flow.release(lane);
        self.tend(lane);
        Ok(())
    }
}
