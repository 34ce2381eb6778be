//! Sorting descriptors by where their two ends are. Those of one class suit the same paths.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::affinity::{Side, rank};
use super::dealer::Ranks;
use super::staged::Refusals;
use crate::directory::Found;
use crate::link::job::{Descriptor, Job, Sorting};
use crate::link::remote::RemoteMap;
use crate::memory::NicSet;
use crate::wire::topology::Topology;

/// With this many classes, a peer's refusals make no more. Its work then finds them out on the rails.
const CLASSES_MAX: usize = 1024;

/// Where one end of a descriptor is: a place in that side's matrix, and the NICs there that refuse the memory.
type End = (usize, NicSet);

const UNKNOWN: End = (usize::MAX, 0);

pub struct Classes {
    nics: Vec<String>,
    topology: Arc<Topology>,
    pub found: Arc<Found>,
    regions: RemoteMap,
    pub refusals: Arc<Refusals>,
    turn: usize,
    keeps_to_rails: bool,
    /// Each path that some class may use: a rail, and the name of the peer's NIC. It only grows.
    pub paths: Vec<(usize, String)>,
    /// By class: places in `paths`, rank by rank. It only grows.
    pub ranks: Vec<Ranks>,
    /// The class for this side's end and the peer's.
    by_ends: Vec<((End, End), usize)>,
    /// Classes from before a side had a new NIC, which no work has had since.
    outgrown: BTreeSet<usize>,
    /// For each side, addresses that are known to fare alike. Neighbours nearly always do.
    last: [(Range<u64>, End); 2],
}

impl Classes {
    pub fn new(nics: Vec<String>, topology: Arc<Topology>, found: Arc<Found>, turn: usize) -> Self {
        let (regions, refusals) = (RemoteMap::new(&found, None), Refusals::of(&found.metadata).into());
        let (keeps_to_rails, paths, ranks, by_ends, outgrown, last) = Default::default();
        Self {
            nics,
            topology,
            found,
            regions,
            refusals,
            turn,
            keeps_to_rails,
            paths,
            ranks,
            by_ends,
            outgrown,
            last,
        }
    }

    pub fn keep_to_rails(&mut self, keeps_to_rails: bool) {
        if std::mem::replace(&mut self.keeps_to_rails, keeps_to_rails) != keeps_to_rails {
            self.by_ends.clear();
        }
    }

    /// Whether the path joins two NICs of one name.
    pub fn is_along_rail(&self, path: usize) -> bool {
        self.nics[self.paths[path].0] == self.paths[path].1
    }

    pub fn set_topology(&mut self, topology: Arc<Topology>) {
        if !Arc::ptr_eq(&self.topology, &topology) {
            (self.topology, self.by_ends) = (topology, Vec::new());
        }
    }

    pub fn set_nics(&mut self, nics: Vec<String>, topology: Arc<Topology>) {
        if self.nics != nics || self.topology != topology {
            (self.nics, self.topology, self.by_ends) = (nics, topology, Vec::new());
            self.outgrown = (0..self.ranks.len()).collect();
        }
    }

    pub fn is_outgrown(&self, class: usize) -> bool {
        self.outgrown.contains(&class)
    }

    /// Comes before each job, because an address may have been registered again since the last.
    pub fn forget_neighbours(&mut self) {
        self.last = Default::default();
    }

    pub fn set_peer(&mut self, found: &Arc<Found>) {
        if found.asked_at > self.found.asked_at && found.metadata.offers_rdma() {
            if found.metadata.devices.len() > self.found.metadata.devices.len() {
                self.outgrown = (0..self.ranks.len()).collect();
            }
            (self.regions, self.found) = (RemoteMap::new(found, None), found.clone());
            self.refusals = Refusals::of(&found.metadata).into();
            (self.by_ends, self.last) = Default::default();
        }
    }

    /// For memory that neither matrix knows.
    pub fn class_of_any(&mut self) -> usize {
        self.class_at((UNKNOWN, UNKNOWN))
    }

    /// For a job that cannot be cut any more: the class of its first descriptor, less the NICs that it avoids.
    pub fn class_of_whole(&mut self, job: &Job) -> usize {
        self.forget_neighbours();
        let (near, far) = self.ends_of(job, &job.descriptors[0], 0);
        self.class_at((near, (far.0, job.routing.avoids)))
    }

    #[inline]
    fn class_at(&mut self, ends: (End, End)) -> usize {
        self.by_ends
            .iter()
            .find(|known| known.0 == ends)
            .map(|known| known.1)
            .unwrap_or_else(|| self.add_class(ends))
    }

    #[cold]
    fn add_class(&mut self, ends @ (near, far): (End, End)) -> usize {
        if far.1 != 0 && self.ranks.len().max(self.by_ends.len()) >= CLASSES_MAX {
            return self.class_at((near, (far.0, 0)));
        }
        let peer = &self.found.metadata;
        let ours: Vec<_> = self.nics.iter().map(String::as_str).collect();
        let theirs: Vec<_> = peer.devices.iter().map(|device| device.name.as_str()).collect();
        let near_side = Side::new(&ours, &self.topology, near.0);
        let far_side = Side::new(&theirs, &peer.priority_matrix, far.0).without(far.1);
        let ranks =
            rank(&near_side, near.1, &far_side, self.keeps_to_rails, self.turn).into_iter().map(|pairs| {
                pairs
                    .into_iter()
                    .map(|(near, far)| intern(&mut self.paths, (near, theirs[far].to_owned())))
                    .collect()
            });
        let class = intern(&mut self.ranks, ranks.collect());
        self.outgrown.remove(&class);
        self.by_ends.push((ends, class));
        class
    }

    #[inline]
    fn ends_of(&mut self, job: &Job, descriptor: &Descriptor, offset: u64) -> (End, End) {
        let (local, remote) = (descriptor.local + offset, descriptor.remote + offset);
        let unknown = (0..0, UNKNOWN);
        if !self.last[0].0.contains(&local) {
            self.last[0] =
                job.bindings.under(descriptor.binding, local, 1).next().map_or(unknown.clone(), |region| {
                    let (alike, place) =
                        self.topology.place_of(region.location(), region.start()..region.end(), local);
                    (alike, (place, region.refusers()))
                });
        }
        if !self.last[1].0.contains(&remote) {
            let peer = &self.found.metadata;
            self.last[1] = self.regions.locate(remote, 1, 0).map_or(unknown, |region| {
                let location = &peer.buffers[region.listed_at as usize].name;
                let (alike, place) =
                    peer.priority_matrix.place_of(location, region.start..region.end, remote);
                (alike, (place, 0))
            });
        }
        (self.last[0].1, self.last[1].1)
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
        let (near, mut far) = self.ends_of(job, descriptor, offset);
        // The range may go on into a region that other NICs refuse.
        if !self.refusals.is_empty() {
            far.1 = self.refusals.within(descriptor.remote + offset, descriptor.length - offset);
        }
        self.class_at((near, far))
    }

    fn may_cut(&self, descriptor: &Descriptor) -> bool {
        self.regions.locate(descriptor.remote, descriptor.length, 0).is_some()
    }
}
