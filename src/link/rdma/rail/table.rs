//! A rail's paths, and how many of its NIC's queue pairs one peer, and one address, may ask for.

use std::collections::BTreeMap;

use super::path::{Path, PathKey};
use super::shared::Shared;
use crate::base::error::{Result, error};
use crate::directory::shares::Origin;
use crate::flow::PathId;
use crate::link::path::PathEvent;

const PATHS_MAX: usize = 16_384;
const PEER_QPS_MAX: usize = 1024;
/// A quarter of the paths that a NIC keeps.
const ADDRESS_QPS_MAX: usize = 4096;

#[derive(Default)]
pub struct PathTable {
    /// Oldest first.
    by_id: BTreeMap<PathId, Path>,
    /// Those that are not forgotten.
    by_key: BTreeMap<PathKey, PathId>,
}

impl PathTable {
    pub fn get(&mut self, id: PathId) -> Option<&mut Path> {
        self.by_id.get_mut(&id)
    }

    pub fn find(&mut self, key: &PathKey) -> Option<&mut Path> {
        self.by_id.get_mut(self.by_key.get(key)?)
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Path> {
        self.by_id.values_mut()
    }

    /// Visits those of `ids` that are there.
    pub fn each(&mut self, ids: impl IntoIterator<Item = PathId>, mut visit: impl FnMut(&mut Path)) {
        ids.into_iter().for_each(|id| self.get(id).into_iter().for_each(&mut visit));
    }

    /// Whether such a path has been forgotten, and still has queue pairs.
    pub fn is_still_closing(&self, key: &PathKey) -> bool {
        self.by_id.len() > self.by_key.len()
            && self.by_id.values().any(|path| path.is_forgotten && path.key == *key)
    }

    pub fn find_or_add(&mut self, rail: &mut Shared, key: &PathKey) -> Result<&mut Path> {
        if !self.by_key.contains_key(key) {
            if self.by_key.len() == PATHS_MAX && !self.evict(rail, |_| true) {
                return Err(error!(Limit, "{} already has paths to {PATHS_MAX} peers", rail.cq.name()));
            }
            let id = rail.next_serial();
            self.by_key.insert(key.clone(), id);
            self.by_id.insert(id, Path::new(id, key.clone()));
        }
        Ok(self.find(key).expect("it is there now"))
    }

    /// Stock never says goodbye, so when room is needed its oldest path that this side is not using goes.
    fn evict(&mut self, rail: &mut Shared, chosen: impl Fn(&Path) -> bool) -> bool {
        let is_unused = |path: &Path| {
            path.route.as_ref().is_none_or(|route| route.users.is_empty()) && !rail.flow.has_work(path.id)
        };
        let oldest = self.kept().find(|path| path.key.is_stock() && chosen(path) && is_unused(path));
        oldest.map(|path| path.id).inspect(|&id| self.forget(rail, id)).is_some()
    }

    fn kept(&self) -> impl Iterator<Item = &Path> {
        self.by_id.values().filter(|path| !path.is_forgotten)
    }

    /// Fails the path's work, and lets go of it once it has no queue pairs.
    pub fn forget(&mut self, rail: &mut Shared, id: PathId) {
        let Some(path) = self.by_id.get_mut(&id) else { return };
        if !std::mem::replace(&mut path.is_forgotten, true) {
            let why = error!(PeerLost, "the peer has gone");
            path.route.iter().for_each(|route| route.tell(|| PathEvent::Refused(why.clone())));
            path.give_up(rail, &why);
            path.asked.drain(..).for_each(|(_, reply)| reply(Err(why.clone())));
            self.by_key.remove(&path.key);
        }
        self.drop_if_done(id);
    }

    pub fn drop_if_done(&mut self, id: PathId) {
        if self.get(id).is_some_and(|path| path.is_forgotten && !path.is_closing()) {
            self.by_id.remove(&id);
        }
    }

    /// Succeeds if the path of `key` may have this many queue pairs, in place of those that it has.
    pub fn make_room(&mut self, rail: &mut Shared, key: &PathKey, origin: Origin, qps: usize) -> Result<()> {
        let is_neighbour = |path: &Path| path.caller == Some(origin) && path.key != *key;
        let is_peers = |path: &Path| {
            let is_same = key.identity.is_some() || path.key.split().0 == key.split().0;
            is_neighbour(path) && path.key.identity == key.identity && is_same
        };
        let full = |whom, limit| {
            error!(
                Limit,
                "the called engine allows {whom} {limit} queue pairs on one NIC; lower MC_NUM_QP_PER_EP, or use fewer NICs"
            )
        };
        if self.qps_of(is_peers) + qps > PEER_QPS_MAX {
            return Err(full("one peer", PEER_QPS_MAX));
        }
        // Each restart of a stock engine there has left its paths behind.
        while self.qps_of(is_neighbour) + qps > ADDRESS_QPS_MAX {
            if !self.evict(rail, is_neighbour) {
                return Err(full("one address", ADDRESS_QPS_MAX));
            }
        }
        Ok(())
    }

    /// A path with no queue pairs still takes a place in the table.
    fn qps_of(&self, chosen: impl Fn(&Path) -> bool) -> usize {
        let qps = |path: &Path| path.endpoint.as_ref().map_or(1, |endpoint| endpoint.count);
        self.kept().filter(|path| chosen(path)).map(qps).sum()
    }
}
