//! The engine's regions, and the binding of address ranges to them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use super::bindings::{LOOSE, REGION_BYTES_MAX};
use super::{Binding, Bindings, KeyTable, Lent, Protection, Region, Restrictions};
use crate::base::allocation;
use crate::base::error::{Result, error};
use crate::base::sync::{lock, read, write};

/// Serving engines register a few hundred; Mooncake Store, some thousands.
const REGIONS_MAX: usize = 1 << 18;

/// That one range may run through. It bounds what a request costs to check.
pub const RUN_REGIONS_MAX: usize = 256;

type ByStart = BTreeMap<u64, Arc<Region>>;

#[derive(Default)]
pub struct RegionTable {
    regions: RwLock<ByStart>,
    last_generation: AtomicU64,
    changes: AtomicU64,
    /// The whole process's, and the newest generation that they hold for.
    restrictions: Mutex<(Restrictions, u64)>,
}

/// Why a range is not wholly registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// No byte of it is.
    Outside,
    Partial,
    /// NULL, or past the end of the address space.
    Malformed,
    /// It runs through more than `RUN_REGIONS_MAX` regions.
    Scattered,
    /// There is no memory to note its regions in.
    OutOfMemory,
}

/// One steady view of the table. Registration waits while it lives.
pub struct Binder<'a>(RwLockReadGuard<'a, ByStart>, &'a RegionTable);

fn last_starting_below(regions: &ByStart, end: u64) -> Option<&Arc<Region>> {
    regions.range(..end).next_back().map(|entry| entry.1)
}

pub fn check_region_count(count: usize) -> Result<()> {
    if count > REGIONS_MAX {
        return Err(error!(
            Limit,
            "an engine holds at most {REGIONS_MAX} regions; register fewer, larger ones"
        ));
    }
    Ok(())
}

fn check_room(regions: &ByStart, new: &[Arc<Region>]) -> Result<()> {
    check_region_count(regions.len() + new.len())?;
    let mut sorted: Vec<&Arc<Region>> = new.iter().collect();
    sorted.sort_by_key(|region| region.start());
    let mut previous = None;
    for region in sorted {
        let mut neighbours = previous.into_iter().chain(last_starting_below(regions, region.end()));
        if let Some(other) = neighbours.find(|other| other.end() > region.start()) {
            let show = |region: &Region| format!("{:#x}..{:#x}", region.start(), region.end());
            let (this, other) = (show(region), show(other));
            return Err(error!(Overlap, "{this} overlaps the region {other}; register each byte only once"));
        }
        previous = Some(region);
    }
    Ok(())
}

impl RegionTable {
    /// Whether `count` more regions fit the table, and the process's memory.
    pub fn check_count(&self, count: usize) -> Result<()> {
        check_region_count(read(&self.regions).len().saturating_add(count))?;
        allocation::check_headroom(count * REGION_BYTES_MAX)
    }

    /// Checks `specs` and makes their regions, which nobody can reach until `insert`.
    pub fn prepare(&self, specs: Vec<Lent>) -> Result<Vec<Arc<Region>>> {
        specs.iter().try_for_each(|spec| spec.check())?;
        let make = |spec| Arc::new(Region::new(spec, self.last_generation.fetch_add(1, Relaxed) + 1));
        let new: Vec<_> = specs.into_iter().map(make).collect();
        check_room(&read(&self.regions), &new)?;
        Ok(new)
    }

    /// Adds all of `new`, or none if another thread took the room meanwhile.
    pub fn insert(&self, new: &[Arc<Region>]) -> Result<()> {
        let mut regions = write(&self.regions);
        check_room(&regions, new)?;
        regions.extend(new.iter().map(|region| (region.start(), region.clone())));
        self.changes.fetch_add(1, Release);
        Ok(())
    }

    /// Withdraws and closes the region that starts at `start`. The caller completes the fence.
    pub fn remove(&self, start: u64) -> Option<Arc<Region>> {
        let mut regions = write(&self.regions);
        self.changes.fetch_add(1, Release);
        regions.remove(&start).inspect(|region| region.close())
    }

    /// Every region, in order of registration.
    pub fn snapshot(&self) -> Vec<Arc<Region>> {
        let mut regions: Vec<_> = read(&self.regions).values().cloned().collect();
        regions.sort_by_key(|region| region.generation);
        regions
    }

    /// No region whose registration has returned is newer than this.
    pub fn last_generation(&self) -> u64 {
        self.last_generation.load(Relaxed)
    }

    /// Differs after any change. Read it before the snapshot that it is to stand for.
    pub fn changes(&self) -> u64 {
        self.changes.load(Acquire)
    }

    /// For a change in what the metadata says of the regions, such as their keys.
    pub fn note_change(&self) {
        self.changes.fetch_add(1, Release);
    }

    pub fn binder(&self) -> Binder<'_> {
        Binder(read(&self.regions), self)
    }

    /// `None` where there can be none.
    fn restrictions_of<'a>(&self, region: &'a Region) -> Option<&'a Restrictions> {
        // A NIC registers only what is writable.
        if region.spec.device.is_some() || region.keys.get().is_some_and(KeyTable::has_any) {
            return None;
        }
        if let Some(known) = region.restrictions.get() {
            return Some(known);
        }
        let found = self.find_restrictions(region).or_else(|why| {
            log::warn!("taking a region to be writable: cannot read /proc/self/maps: {why}");
            // A shortage passes, so the next use asks again.
            let may_pass = matches!(why.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM));
            if may_pass { Err(why) } else { Ok(Restrictions::default()) }
        });
        found.ok().map(|found| region.restrictions.get_or_init(|| found))
    }

    fn find_restrictions(&self, region: &Region) -> std::io::Result<Restrictions> {
        let range = region.start()..region.end();
        if let Some(own) = Restrictions::of_range(range.clone())? {
            return Ok(own);
        }
        let (all, generation) = &mut *lock(&self.restrictions);
        // A restriction in an earlier reading may have been lifted since.
        if *generation < region.generation || !all.within(range.clone()).is_empty() {
            let newest = self.last_generation();
            (*all, *generation) = (Restrictions::of_this_process()?, newest);
        }
        Ok(all.within(range))
    }

    /// What every byte of the region allows.
    pub fn protection_of(&self, region: &Region) -> Protection {
        let whole = region.start()..region.end();
        self.restrictions_of(region).map_or(Protection::ReadWrite, |own| own.protection_of(whole))
    }
}

impl Binder<'_> {
    /// Binds a non-empty range, which may run through adjacent regions.
    #[inline]
    pub fn bind(&self, into: &mut Bindings, address: u64, length: u64) -> std::result::Result<Binding, Miss> {
        let end = address.checked_add(length).filter(|_| address != 0).ok_or(Miss::Malformed)?;
        if into.bind_known(address, length).is_none() {
            into.last = self.look_up(into, address, end)?;
        }
        Ok(Binding(into.last as u32))
    }

    /// Appends the range's regions, and gives the place of the first.
    fn look_up(&self, into: &mut Bindings, address: u64, end: u64) -> std::result::Result<usize, Miss> {
        let known = into.regions.len();
        let mut covered = address;
        while covered < end {
            let Some(region) =
                last_starting_below(&self.0, covered + 1).filter(|region| covered < region.end())
            else {
                into.regions.truncate(known);
                let touches = last_starting_below(&self.0, end).is_some_and(|region| address < region.end());
                return Err(if touches { Miss::Partial } else { Miss::Outside });
            };
            let is_scattered = into.regions.len() - known == RUN_REGIONS_MAX;
            if is_scattered || into.regions.len() == LOOSE as usize || into.regions.try_reserve(1).is_err() {
                into.regions.truncate(known);
                return Err(if is_scattered { Miss::Scattered } else { Miss::OutOfMemory });
            }
            if let Some(place) =
                (covered == address && end <= region.end()).then(|| into.recall(region)).flatten()
            {
                return Ok(place);
            }
            into.is_restricted |= self.1.restrictions_of(region).is_some_and(|own| !own.is_empty());
            into.regions.push(region.clone());
            covered = region.end();
        }
        Ok(known)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::base::error::ErrorKind;
    use crate::memory::RegionSpec;

    fn add(table: &RegionTable, ranges: &[(u64, u64)]) -> std::result::Result<(), ErrorKind> {
        // SAFETY: nothing touches them.
        let lend =
            |&(start, length): &(u64, u64)| unsafe { Lent::new(RegionSpec::host(start, length, "*", true)) };
        let specs = ranges.iter().map(lend).collect();
        table.prepare(specs).and_then(|new| table.insert(&new)).map_err(|why| why.kind())
    }

    #[test]
    fn a_batch_with_one_bad_range_registers_nothing() {
        let table = RegionTable::default();
        assert_eq!(add(&table, &[(10, 10), (30, 5), (19, 2)]), Err(ErrorKind::Overlap));
        for bad in [(0, 1), (5, 0), (u64::MAX, 1)] {
            assert_eq!(add(&table, &[(10, 10), bad]), Err(ErrorKind::Invalid));
        }
        let too_many: Vec<_> = (1..=REGIONS_MAX as u64 + 1).map(|start| (start, 1)).collect();
        assert_eq!(add(&table, &too_many), Err(ErrorKind::Limit));
        assert!(table.snapshot().is_empty());
    }

    #[test]
    fn a_range_runs_through_a_bounded_number_of_regions() {
        let (table, limit) = (RegionTable::default(), RUN_REGIONS_MAX as u64);
        add(&table, &(1..=limit + 1).map(|start| (start, 1)).collect::<Vec<_>>()).unwrap();
        let bind = |length| table.binder().bind(&mut Bindings::default(), 1, length).err();
        assert_eq!((bind(limit), bind(limit + 1)), (None, Some(Miss::Scattered)));
    }

    #[test]
    fn a_binding_never_follows_its_address_to_a_new_region() {
        let (table, mut bindings) = (RegionTable::default(), Bindings::default());
        add(&table, &[(10, 10)]).unwrap();
        let old = table.binder().bind(&mut bindings, 12, 4).unwrap();
        table.remove(10).unwrap();
        add(&table, &[(10, 10)]).unwrap();
        let new = table.binder().bind(&mut bindings, 12, 4).unwrap();
        let closed =
            |binding| bindings.under(binding, 12, 4).map(|region| region.is_closed()).collect::<Vec<_>>();
        assert_eq!((closed(old), closed(new)), (vec![true], vec![false]));
    }

    #[test]
    fn going_round_the_regions_binds_each_once() {
        let (table, mut bindings) = (RegionTable::default(), Bindings::default());
        let starts = [10, 50, 30];
        add(&table, &starts.map(|start| (start, 10))).unwrap();
        for start in starts.repeat(5) {
            let binding = table.binder().bind(&mut bindings, start + 1, 2).unwrap();
            assert!(bindings.under(binding, start + 1, 2).map(|region| region.start()).eq([start]));
        }
        assert_eq!(bindings.regions.len(), starts.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_table_agrees_with_a_map_of_bytes(steps in prop::collection::vec((0..3, 1u64..48, 1u64..12), 1..120)) {
            let (table, mut bindings) = (RegionTable::default(), Bindings::default());
            let mut owner = [None; 64];
            let mut bound = Vec::new();
            for (action, start, length) in steps {
                let range = start as usize..(start + length) as usize;
                let mut owners: Vec<u64> = owner[range.clone()].iter().flatten().copied().collect();
                if action == 0 {
                    prop_assert_eq!(add(&table, &[(start, length)]).is_ok(), owners.is_empty());
                    if owners.is_empty() {
                        owner[range].fill(Some(start));
                    }
                } else if action == 1 {
                    prop_assert_eq!(table.remove(start).is_some(), owner[range.start] == Some(start));
                    owner = owner.map(|byte| byte.filter(|&region| region != start));
                } else {
                    let miss = if owners.is_empty() { Miss::Outside } else { Miss::Partial };
                    let result = table.binder().bind(&mut bindings, start, length);
                    prop_assert_eq!(result.err(), (owners.len() < range.len()).then_some(miss));
                    owners.dedup();
                    bound.extend(result.ok().map(|binding| (binding, start, length, owners)));
                }
            }
            for (binding, start, length, owners) in bound {
                let found: Vec<u64> = bindings.under(binding, start, length).map(|region| region.start()).collect();
                prop_assert_eq!(found, owners);
            }
        }
    }
}
