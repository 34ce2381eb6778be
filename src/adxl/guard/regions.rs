//! What is registered with the vendor, and the leases that transfers hold on it.

use std::collections::HashSet;
use std::sync::{Arc, RwLock};

use crate::base::error::{Result, error};
use crate::base::sync::{read, write};
use crate::memory::{Bindings, Lease, Miss, Region, RegionSpec, RegionTable};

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
        let mut new = self.table.prepare(vec![RegionSpec::host(start, length, "*", true)])?;
        self.table.insert(&new).map(|()| new.remove(0))
    }

    pub fn remove(&self, region: &Region) {
        self.table.remove(region.start());
    }

    pub fn bar(&self, region: &Region) -> Barred<'_> {
        write(&self.barred).insert(region.generation);
        Barred(self, region.generation)
    }

    /// Adds a lease on each region under `ranges`, given as start and length. Other memory is the vendor's to judge.
    pub fn lease(&self, ranges: impl Iterator<Item = (usize, usize)>, leases: &mut Vec<Lease>) -> Result<()> {
        let (barred, binder) = (read(&self.barred), self.table.binder());
        let (mut bindings, mut leased) = (Bindings::default(), HashSet::new());
        for (number, (start, length)) in ranges.enumerate().filter(|(_, (_, length))| *length > 0) {
            let (start, length) = (start as u64, length as u64);
            let bad =
                |why: &str| error!(Invalid, "descriptor {number}: the {length} bytes at {start:#x} {why}");
            let binding = match binder.bind(&mut bindings, start, length) {
                Ok(binding) => binding,
                Err(Miss::Outside) => continue,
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
        Ok(())
    }
}

impl Drop for Barred<'_> {
    fn drop(&mut self) {
        write(&self.0.barred).remove(&self.1);
    }
}
