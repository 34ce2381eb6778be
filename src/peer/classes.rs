//! Sorting descriptors by where their two ends are. Those of one class suit the same paths.

use std::ops::Range;
use std::sync::Arc;

use super::affinity::{Side, rank};
use super::dealer::Ranks;
use crate::directory::Found;
use crate::link::job::{Descriptor, Job, Sorting};
use crate::link::remote::RemoteMap;
use crate::wire::topology::Topology;

pub struct Classes {
    nics: Vec<String>,
    topology: Arc<Topology>,
    pub found: Arc<Found>,
    regions: RemoteMap,
    turn: usize,
    /// Each path that some class may use: a rail, and the name of the peer's NIC. It only grows.
    pub paths: Vec<(usize, String)>,
    /// By class: places in `paths`, rank by rank. It only grows.
    pub ranks: Vec<Ranks>,
    /// The class for a place in this side's matrix and one in the peer's.
    by_places: Vec<((usize, usize), usize)>,
    /// For each side, addresses that are known to have one place. Neighbours nearly always do.
    last: [(Range<u64>, usize); 2],
}

impl Classes {
    pub fn new(nics: Vec<String>, topology: Arc<Topology>, found: Arc<Found>, turn: usize) -> Self {
        let (regions, (paths, ranks, by_places, last)) = (RemoteMap::new(&found, None), Default::default());
        Self { nics, topology, found, regions, turn, paths, ranks, by_places, last }
    }

    pub fn set_topology(&mut self, topology: Arc<Topology>) {
        if !Arc::ptr_eq(&self.topology, &topology) {
            (self.topology, self.by_places) = (topology, Vec::new());
        }
    }

    /// Comes before each job, because an address may have been registered again since the last.
    pub fn forget_neighbours(&mut self) {
        self.last = Default::default();
    }

    pub fn set_peer(&mut self, found: &Arc<Found>) {
        if found.asked_at > self.found.asked_at && found.metadata.offers_rdma() {
            (self.regions, self.found) = (RemoteMap::new(found, None), found.clone());
            (self.by_places, self.last) = Default::default();
        }
    }

    /// For memory that neither matrix knows.
    pub fn class_of_any(&mut self) -> usize {
        self.class_at((usize::MAX, usize::MAX))
    }

    fn class_at(&mut self, places: (usize, usize)) -> usize {
        if let Some(&(_, class)) = self.by_places.iter().find(|known| known.0 == places) {
            return class;
        }
        let peer = &self.found.metadata;
        let ours: Vec<_> = self.nics.iter().map(String::as_str).collect();
        let theirs: Vec<_> = peer.devices.iter().map(|device| device.name.as_str()).collect();
        let sides =
            (Side::new(&ours, &self.topology, places.0), Side::new(&theirs, &peer.priority_matrix, places.1));
        let ranks = rank(&sides.0, &sides.1, self.turn).map(|pairs| {
            pairs
                .into_iter()
                .map(|(near, far)| intern(&mut self.paths, (near, theirs[far].to_owned())))
                .collect()
        });
        let class = intern(&mut self.ranks, ranks);
        self.by_places.push((places, class));
        class
    }
}

fn intern<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|other| *other == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

impl Sorting for Classes {
    fn class_of(&mut self, job: &Job, descriptor: &Descriptor, offset: u64) -> usize {
        let (local, remote) = (descriptor.local + offset, descriptor.remote + offset);
        let unknown = (0..0, usize::MAX);
        if !self.last[0].0.contains(&local) {
            self.last[0] =
                job.bindings.under(descriptor.binding, local, 1).next().map_or(unknown.clone(), |region| {
                    self.topology.place_of(region.location(), region.start()..region.end(), local)
                });
        }
        if !self.last[1].0.contains(&remote) {
            let peer = &self.found.metadata;
            self.last[1] = self.regions.locate(remote, 1, 0).map_or(unknown, |region| {
                let location = &peer.buffers[region.listed_at as usize].name;
                peer.priority_matrix.place_of(location, region.start..region.end, remote)
            });
        }
        self.class_at((self.last[0].1, self.last[1].1))
    }

    fn may_cut(&self, descriptor: &Descriptor) -> bool {
        self.regions.locate(descriptor.remote, descriptor.length, 0).is_some()
    }
}
