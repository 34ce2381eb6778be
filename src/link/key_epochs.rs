//! Keeps a peer's old key out of a later registration of the same addresses.
//!
//! mlx5 gives a freed key out again unchanged, so the NIC would take the old key for the new. Before such a range is
//! registered, the queue pairs of each Weir peer that may know the old key are closed, and a new *key epoch* begins.
//! Metadata and queue pairs carry the epoch in which they were made, and a peer posts only with metadata that is at
//! least as new as its queue pairs.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::base::sync::lock;
use crate::memory::{Region, RegionTable};
use crate::wire::Identity;

/// Then they count as one, with all that lies between them.
const RANGES_MAX: usize = 16_384;
/// Then all peers count as having seen as much as any.
const READERS_MAX: usize = 65_536;

#[derive(Default)]
pub struct KeyEpochs {
    epoch: AtomicU64,
    freed: Mutex<Freed>,
    readers: Mutex<Readers>,
}

/// The ranges whose old keys a peer may still use.
#[derive(Default)]
struct Freed {
    /// From start to end. None touches another.
    ranges: BTreeMap<u64, u64>,
    /// The generation of the oldest region among them.
    oldest: Option<u64>,
    additions: u64,
}

/// The newest generation that each peer has been told of.
#[derive(Default)]
struct Readers {
    known: HashMap<Identity, u64>,
    others: u64,
}

/// The closing of some peers' queue pairs.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// The one that it has begun.
    pub epoch: u64,
    oldest: u64,
    additions: u64,
}

impl Freed {
    fn overlapping(&self, start: u64, end: u64) -> Option<(u64, u64)> {
        self.ranges
            .range(..end)
            .next_back()
            .map(|(&start, &end)| (start, end))
            .filter(|range| range.1 > start)
    }

    fn add(&mut self, mut start: u64, mut end: u64, generation: u64) {
        let is_full = self.ranges.len() == RANGES_MAX;
        let (from, to) = if is_full { (0, u64::MAX) } else { (start - 1, end.saturating_add(1)) };
        while let Some(other) = self.overlapping(from, to) {
            self.ranges.remove(&other.0);
            (start, end) = (start.min(other.0), end.max(other.1));
        }
        self.ranges.insert(start, end);
        self.oldest = Some(self.oldest.map_or(generation, |oldest| oldest.min(generation)));
        self.additions += 1;
    }
}

impl KeyEpochs {
    /// For metadata, read it before the regions.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Peers then fetch metadata before they post on any queue pair that is made afterwards.
    pub fn raise(&self) -> u64 {
        self.epoch.fetch_add(1, SeqCst) + 1
    }

    /// Runs `describe`, which lists the regions for a Weir peer. Only one thread calls it.
    pub fn show<T>(&self, reader: Identity, regions: &RegionTable, describe: impl FnOnce() -> T) -> T {
        let note = |generation| {
            let readers = &mut *lock(&self.readers);
            if readers.known.len() == READERS_MAX {
                readers.known.clear();
                readers.others = regions.last_generation();
            }
            readers.known.insert(reader, generation);
        };
        note(u64::MAX);
        let metadata = describe();
        note(regions.last_generation());
        metadata
    }

    /// Takes a region out of the table. Under the same lock, so that no sweep comes between that and the note of it.
    pub fn remove(&self, regions: &RegionTable, start: u64) -> Option<Arc<Region>> {
        let mut freed = lock(&self.freed);
        let region = regions.remove(start)?;
        if region.spec.remote_accessible {
            freed.add(start, region.end(), region.generation);
        }
        Some(region)
    }

    /// Gives the sweep that must come before NICs are given these regions, if one must.
    pub fn begin_sweep(&self, regions: &[Arc<Region>]) -> Option<Sweep> {
        let freed = lock(&self.freed);
        let is_again = |region: &Arc<Region>| {
            region.spec.remote_accessible && freed.overlapping(region.start(), region.end()).is_some()
        };
        let oldest = freed.oldest.filter(|_| regions.iter().any(is_again))?;
        Some(Sweep { epoch: self.raise(), oldest, additions: freed.additions })
    }

    /// Whether the sweep must close this peer's queue pairs.
    pub fn concerns(&self, sweep: Sweep, peer: Identity) -> bool {
        let readers = lock(&self.readers);
        readers.known.get(&peer).copied().unwrap_or(readers.others) >= sweep.oldest
    }

    /// Once those queue pairs are gone.
    pub fn end_sweep(&self, sweep: Sweep) {
        let mut freed = lock(&self.freed);
        if freed.additions == sweep.additions {
            *freed = Freed { additions: sweep.additions, ..Freed::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Lent, RegionSpec};

    fn prepare(table: &RegionTable, start: u64, length: u64, is_open: bool) -> Vec<Arc<Region>> {
        // SAFETY: nothing touches it.
        table.prepare(vec![unsafe { Lent::new(RegionSpec::host(start, length, "*", is_open)) }]).unwrap()
    }

    #[test]
    fn only_an_overlap_needs_a_sweep_and_only_of_peers_that_were_told() {
        let (keys, table) = (KeyEpochs::default(), RegionTable::default());
        keys.show(Identity(1), &table, || ());
        table.insert(&prepare(&table, 100, 10, true)).unwrap();
        table.insert(&prepare(&table, 200, 10, false)).unwrap();
        keys.show(Identity(2), &table, || ());
        assert!([100, 200].iter().all(|&start| keys.remove(&table, start).is_some()));
        let sweep_for = |start, is_open| keys.begin_sweep(&prepare(&table, start, 10, is_open));
        assert!(
            [(90, true), (110, true), (200, true), (100, false)]
                .iter()
                .all(|new| sweep_for(new.0, new.1).is_none())
        );
        let sweep = sweep_for(109, true).unwrap();
        assert_eq!([1, 2, 3].map(|peer| keys.concerns(sweep, Identity(peer))), [false, true, false]);
        assert!(keys.show(Identity(3), &table, || keys.concerns(sweep, Identity(3))));
        assert!(sweep_for(91, true).is_some(), "the first has not ended");
        keys.end_sweep(sweep);
        assert!(sweep_for(100, true).is_none() && keys.epoch() == 2);
    }

    #[test]
    fn full_tables_forget_no_range_and_no_reader() {
        let (keys, table) = (KeyEpochs::default(), RegionTable::default());
        for start in (1..=RANGES_MAX as u64 + 1).map(|index| 10 * index) {
            table.insert(&prepare(&table, start, 1, true)).unwrap();
            keys.remove(&table, start);
        }
        (0..=READERS_MAX as u128).for_each(|peer| keys.show(Identity(peer), &table, || ()));
        assert_eq!((lock(&keys.freed).ranges.len(), lock(&keys.readers).known.len()), (1, 2));
        assert!(keys.concerns(keys.begin_sweep(&prepare(&table, 10, 1, true)).unwrap(), Identity(0)));
    }
}
