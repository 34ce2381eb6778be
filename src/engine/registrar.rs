//! Registering and unregistering memory.

use std::sync::{Arc, RwLock};

use super::context::Context;
use super::publication::Publication;
use crate::base::counters::Counter;
use crate::base::error::{Result, error};
use crate::base::runtime::destroyed;
use crate::base::sync::{read, write};
use crate::base::sys;
use crate::link::rdma::Rdma;
use crate::link::rdma::nic::Nic;
use crate::link::rdma::regions::Registered;
use crate::memory::{Bindings, Device, Lent, Miss, Protection, Region, RegionSpec};

pub struct Registrar {
    context: Arc<Context>,
    publication: Arc<Publication>,
    /// Read to change the regions; written to give them all to the NICs, or to fence them all.
    is_destroyed: RwLock<bool>,
}

/// Finds out where a range lies. The runtimes are believed over the location, which callers get wrong.
fn resolve(spec: &mut RegionSpec, survey: impl Fn(u64) -> Result<Option<Arc<dyn Device>>>) -> Result<()> {
    let RegionSpec { start, length, .. } = *spec;
    let cannot = format!("cannot register {length} bytes at {start:#x} ({:?})", spec.location);
    let says_host = spec.location.starts_with("cpu");
    let [first, last] = [start, start + length - 1]
        .map(|at| survey(at).or_else(|why| if says_host { Ok(None) } else { Err(why.context(&cannot)) }));
    let (first, last) = (first?, last?);
    if first.as_ref().map(|device| device.name()) != last.as_ref().map(|device| device.name()) {
        return Err(error!(Invalid, "{cannot}: its ends are not on one device; check the length"));
    }
    match &first {
        Some(device) if matches!(spec.location.as_str(), "*" | "") => spec.location = device.name().into(),
        // Taking an unknown device's address for the host's would crash the process at the first copy.
        None if !says_host && !sys::is_readable(start) => {
            return Err(error!(
                Unsupported,
                "{cannot}: it is not host, CUDA or Ascend memory; check the address"
            ));
        }
        _ => {}
    }
    spec.device = first;
    Ok(())
}

impl Registrar {
    pub(super) fn new(context: Arc<Context>, publication: Arc<Publication>) -> Self {
        Self { context, publication, is_destroyed: RwLock::new(false) }
    }

    /// Registers all of `specs`, or none.
    ///
    /// # Safety
    /// Each range stays mapped as it is, and Weir may use it at any time as that mapping allows, until it
    /// has been unregistered or the engine destroyed.
    pub unsafe fn register(
        &self,
        specs: impl IntoIterator<Item = RegionSpec, IntoIter: ExactSizeIterator>,
    ) -> Result<()> {
        let is_destroyed = read(&self.is_destroyed);
        if *is_destroyed {
            return Err(destroyed());
        }
        let specs = specs.into_iter();
        self.context.regions.check_count(specs.len())?;
        let mut specs: Vec<_> = specs.map(|spec| spec.check().map(|()| spec)).collect::<Result<_>>()?;
        let survey = self.context.locator.survey();
        specs.iter_mut().filter(|spec| spec.device.is_none()).try_for_each(|spec| resolve(spec, &survey))?;
        let is_pinned = self.context.locator.pins();
        for spec in &mut specs {
            match &spec.device {
                Some(device) => device.prepare(&self.context.settings, &self.context.counters),
                None => spec.is_pinned = is_pinned(spec.start, spec.length),
            }
        }
        // SAFETY: the caller's contract, and each range's device has been found.
        let new = self
            .context
            .regions
            .prepare(specs.into_iter().map(|spec| unsafe { Lent::new(spec) }).collect())?;
        let rdma = self.context.links.rdma.get();
        rdma.map_or(Ok(()), |rdma| self.register_with_nics(rdma, &new))?;
        self.context.counters.add(Counter::Regions, new.len() as u64);
        self.context.regions.insert(&new).inspect_err(|_| _ = self.release(&new))?;
        self.note_regions(&new);
        Ok(())
    }

    /// The fence: on return nothing touches these regions again. Unknown addresses are reported last.
    pub fn unregister(&self, starts: &[u64]) -> Result<()> {
        let _shared = read(&self.is_destroyed);
        let (mut closed, mut unknown) = (Vec::new(), None);
        for &start in starts {
            match self.context.own.keys.remove(&self.context.regions, start) {
                Some(region) => closed.push(region),
                None => unknown = unknown.or(Some(start)),
            }
        }
        self.note_regions(&closed);
        // Work and leases hold their regions, so the links need not be asked about one that only we hold.
        if closed.iter().any(|region| Arc::strong_count(region) > 1) {
            // The other NICs still let go.
            self.context.links.leave_closed_regions(&closed).inspect_err(|_| _ = self.release(&closed))?;
        }
        closed.iter().for_each(|region| region.wait_for_leases());
        self.release(&closed)?;
        unknown.map_or(Ok(()), |start| {
            Err(error!(NotRegistered, "no region starts at {start:#x}; pass the address that was registered"))
        })
    }

    /// Lets go of regions that are in no table and have no lease.
    fn release(&self, regions: &[Arc<Region>]) -> Result<()> {
        self.context.counters.subtract(Counter::Regions, regions.len() as u64);
        self.context.links.rdma.get().map_or(Ok(()), |rdma| rdma.regions.deregister(regions))
    }

    /// As `NicRegions::set_nic`, and peers get the new keys.
    pub fn set_nic(&self, place: usize, nic: Option<Arc<dyn Nic>>) {
        let Some(rdma) = self.context.links.rdma.get() else { return };
        rdma.regions.set_nic(place, nic);
        self.context.regions.note_change();
        self.publication.note_change();
    }

    /// Whether any byte of the range is registered.
    pub fn overlaps(&self, start: u64, length: u64) -> bool {
        // No region has the first or the last address.
        let (start, end) = (start.max(1), start.saturating_add(length));
        start < end
            && self.context.regions.binder().bind(&mut Bindings::default(), start, end - start)
                != Err(Miss::Outside)
    }

    /// These regions have come or gone.
    fn note_regions(&self, regions: &[Arc<Region>]) {
        if self.context.settings.key.is_none() && regions.iter().any(|region| region.spec.remote_accessible) {
            self.publication.note_change();
        }
    }

    /// Gives the NICs all the regions or none. One with read-only pages is staged, where the target can refuse a
    /// write alone; a NIC would break the queue pair.
    fn register_with_nics(&self, rdma: &Rdma, regions: &[Arc<Region>]) -> Result<()> {
        rdma.make_way_for(&self.context.own.keys, regions)?;
        let register = |region: &Arc<Region>| match rdma.regions.register(region) {
            Err(_) if self.context.regions.protection_of(region) == Protection::Read => {
                Ok(Registered::staged(region))
            }
            result => result,
        };
        let all: Result<Vec<_>> = regions.iter().map(register).collect();
        // Before the first peer no rail runs, so this is the only sign that a device has gone.
        let all = all.inspect_err(|_| rdma.places.doubts.values().for_each(|doubt| doubt.raise()))?;
        all.into_iter().for_each(|registered| rdma.regions.keep(registered));
        Ok(())
    }

    /// Starts the RDMA link, unless it runs, and gives it the regions from before. Gives whether it did.
    pub(super) fn add_rdma(&self, start: impl FnOnce() -> Result<Rdma>) -> Result<bool> {
        let is_destroyed = write(&self.is_destroyed);
        if *is_destroyed {
            return Err(destroyed());
        } else if self.context.links.rdma.get().is_some() {
            return Ok(false);
        }
        let rdma = start()?;
        self.register_with_nics(&rdma, &self.context.regions.snapshot())?;
        Ok(self.context.links.rdma.set(rdma).is_ok())
    }

    /// Fences every region, once `stop_links` has returned, and takes no more.
    pub(super) fn destroy(&self, stop_links: impl FnOnce()) {
        let (mut is_destroyed, table) = (write(&self.is_destroyed), &self.context.regions);
        *is_destroyed = true;
        stop_links();
        let regions: Vec<_> =
            table.snapshot().iter().filter_map(|region| table.remove(region.start())).collect();
        self.release(&regions).unwrap_or_else(|why| log::error!("{why}"));
        self.context.staging.stop();
        self.context.locator.clear();
    }
}
