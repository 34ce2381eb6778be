//! What is registered with the vendor, and the leases that transfers hold on it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use crate::base::allocation::{self, out_of_memory};
use crate::base::error::{Result, error};
use crate::base::sync::{read, write};
use crate::memory::{Bindings, Lease, Lent, Miss, Region, RegionSpec, RegionTable};

#[derive(Default)]
pub struct Regions {
    table: RegionTable,
    /// Regions that are being deregistered. They stay in the table, or they would pass as unregistered memory.
    barred: RwLock<HashSet<u64>>,
}

/// While it lives, the region with this generation gives no new lease.
pub struct Barred<'a>(&'a Regions, u64);

impl Regions {
    pub fn insert(&self, start: u64, length: u64) -> Result<Arc<Region>> {
        // SAFETY: the guard only counts its leases. No chunk and no MR is ever made of it.
        let lent = unsafe { Lent::new(RegionSpec::host(start, length, "*", true)) };
        let mut new = self.table.prepare(vec![lent])?;
        self.table.insert(&new).map(|()| new.remove(0))
    }

    pub fn remove(&self, region: &Region) {
        self.table.remove(region.start());
    }

    pub fn bar(&self, region: &Region) -> Barred<'_> {
        write(&self.barred).insert(region.generation);
        Barred(self, region.generation)
    }

    /// Adds a lease on each region under `ranges`, given as start and length. Gives those that lie in none,
    /// which are the vendor's to judge.
    pub fn lease(
        &self,
        ranges: impl Iterator<Item = (usize, usize)>,
        leases: &mut Vec<Lease>,
    ) -> Result<Vec<Range<u64>>> {
        let (barred, binder) = (read(&self.barred), self.table.binder());
        let (mut bindings, mut leased, mut outside) = (Bindings::default(), HashSet::new(), Vec::new());
        for (number, (start, length)) in ranges.enumerate().filter(|(_, (_, length))| *length > 0) {
            let (start, length) = (start as u64, length as u64);
            let bad =
                |why: &str| error!(Invalid, "descriptor {number}: the {length} bytes at {start:#x} {why}");
            let binding = match binder.bind(&mut bindings, start, length) {
                Ok(binding) => binding,
                Err(Miss::Outside) => {
                    allocation::push(&mut outside, start..start + length)?;
                    continue;
                }
                Err(Miss::OutOfMemory) => return Err(out_of_memory()),
                Err(Miss::Malformed) => {
                    return Err(bad("start at NULL or wrap around; check the address and length"));
                }
                Err(Miss::Partial | Miss::Scattered) => {
                    return Err(bad(
                        "lie partly outside registered memory, or in too many regions; split them",
                    ));
                }
            };
            for region in
                bindings.under(binding, start, length).filter(|region| leased.insert(region.generation))
            {
                let lease = region.lease().filter(|_| !barred.contains(&region.generation));
                leases.push(lease.ok_or_else(|| bad("are being deregistered"))?);
            }
        }
        Ok(outside)
    }

    /// Adds a lease on each region that one of `ranges` overlaps, however little.
    pub fn lease_touched(&self, ranges: &[Range<u64>], leases: &mut Vec<Lease>) -> Result<()> {
        if ranges.is_empty() {
            return Ok(());
        }
        let (barred, mut regions, mut leased) = (read(&self.barred), self.table.snapshot(), HashSet::new());
        regions.sort_by_key(|region| region.start());
        for range in ranges {
            let first = regions.partition_point(|region| region.end() <= range.start);
            let touched = regions[first..].iter().take_while(|region| region.start() < range.end);
            for region in touched.filter(|region| leased.insert(region.generation)) {
                let lease = region.lease().filter(|_| !barred.contains(&region.generation));
                leases.push(lease.ok_or_else(|| {
                    error!(Invalid, "the bytes at {:#x} are being deregistered", range.start)
                })?);
            }
        }
        Ok(())
    }
}

impl Drop for Barred<'_> {
    fn drop(&mut self) {
        write(&self.0.barred).remove(&self.1);
    }
}
