//! Which regions some ranges lay in when they were bound.

use std::ops::Range;
use std::sync::Arc;

use super::{Device, Lent, Protection, Region};
use crate::base::allocation;
use crate::base::error::Result;

/// Of heap, with the longest location and its places in lists and in the table.
pub(super) const REGION_BYTES_MAX: usize = 640;

/// Far above any place in a list of regions.
pub(super) const LOOSE: u32 = 1 << 31;

/// The regions that some ranges lay in when they were bound. Later registrations change nothing here.
#[derive(Default)]
pub struct Bindings {
    pub(super) regions: Vec<Arc<Region>>,
    /// Host memory that is not registered.
    loose: Vec<Range<u64>>,
    /// Where the last range was bound.
    pub(super) last: usize,
    /// Once there are many regions: where one may be already, by its generation.
    places: Vec<u32>,
    /// Some region has bytes that cannot be written.
    pub(super) is_restricted: bool,
}

/// Where a range's run of adjacent regions starts in its [`Bindings`], or with `LOOSE`, its loose range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding(pub(super) u32);

impl Binding {
    /// `None` for host memory that is not registered.
    pub fn place(self) -> Option<usize> {
        (self.0 < LOOSE).then_some(self.0 as usize)
    }
}

impl Bindings {
    /// Callers stay in a region, or go round their regions in the same order again and again.
    #[inline]
    fn guess(&self, suits: impl Fn(&Region) -> bool) -> Option<usize> {
        [self.last, self.last + 1, 0]
            .into_iter()
            .find(|&place| self.regions.get(place).is_some_and(|region| suits(region)))
    }

    /// Binds a range that lies in the open region that `guess` finds.
    #[inline]
    pub fn bind_known(&mut self, address: u64, length: u64) -> Option<(Binding, &Region)> {
        self.last = self.guess(|region| region.holds(address, length) && !region.is_closed())?;
        Some((Binding(self.last as u32), &self.regions[self.last]))
    }

    /// The region's place, or else notes that it will be the next. So ranges in any order do not add it again.
    pub(super) fn recall(&mut self, region: &Arc<Region>) -> Option<usize> {
        const PLACES: usize = 1024;
        if self.regions.len() < PLACES / 4 {
            return None;
        }
        self.places.resize(PLACES, 0);
        let place = &mut self.places[region.generation as usize % PLACES];
        if Arc::ptr_eq(&self.regions[*place as usize], region) {
            return Some(*place as usize);
        }
        *place = self.regions.len() as u32;
        None
    }

    /// Binds a range that is not registered. Device memory gets a region that no table holds.
    pub fn bind_loose(&mut self, spec: Lent) -> Result<Binding> {
        const LOOSE_PER_CHECK: usize = 4096;
        if spec.device.is_none() {
            return self.add_loose(spec.start..spec.start + spec.length);
        } else if self.regions.len() % LOOSE_PER_CHECK == LOOSE_PER_CHECK - 1 {
            allocation::check_headroom(LOOSE_PER_CHECK * REGION_BYTES_MAX)?;
        }
        allocation::push(&mut self.regions, Arc::new(Region::new(spec, 0)))?;
        Ok(Binding(self.regions.len() as u32 - 1))
    }

    fn add_loose(&mut self, range: Range<u64>) -> Result<Binding> {
        match self.loose.last_mut().filter(|last| (last.start..=last.end).contains(&range.start)) {
            Some(last) => last.end = last.end.max(range.end),
            None => allocation::push(&mut self.loose, range)?,
        }
        Ok(Binding(LOOSE | (self.loose.len() - 1) as u32))
    }

    /// Whether these bytes were bound loose, as host memory.
    #[inline]
    pub fn holds_loose(&self, binding: Binding, address: u64, bytes: u64) -> bool {
        let range = binding.0.checked_sub(LOOSE).and_then(|place| self.loose.get(place as usize));
        range.is_some_and(|range| range.contains(&address) && bytes <= range.end - address)
    }

    /// Binds a part of a range to the regions that `whole` has under it.
    #[inline]
    pub fn adopt(&mut self, whole: &Self, binding: Binding, address: u64, bytes: u64) -> Result<Binding> {
        match whole.plain(binding, address, bytes).zip(self.regions.get(self.last)) {
            Some((region, last)) if Arc::ptr_eq(region, last) => Ok(Binding(self.last as u32)),
            _ => self.adopt_any(whole, binding, address, bytes),
        }
    }

    fn adopt_any(&mut self, whole: &Self, binding: Binding, address: u64, bytes: u64) -> Result<Binding> {
        let mut run = whole.under(binding, address, bytes).peekable();
        let Some(&first) = run.peek() else {
            assert!(whole.holds_loose(binding, address, bytes), "a part lies in the range that was bound");
            return self.add_loose(address..address + bytes);
        };
        let known = (address + bytes <= first.end())
            .then(|| self.guess(|region| std::ptr::eq(region, &**first)).or_else(|| self.recall(first)))
            .flatten();
        self.is_restricted |= whole.is_restricted;
        self.last = known.unwrap_or(self.regions.len());
        if known.is_none() {
            run.try_for_each(|region| allocation::push(&mut self.regions, region.clone()))?;
        }
        Ok(Binding(self.last as u32))
    }

    /// The region of a range that lies in only one, if that allows any copy. Nearly every range has one.
    #[inline]
    pub fn plain(&self, binding: Binding, address: u64, bytes: u64) -> Option<&Arc<Region>> {
        self.unrestricted(binding).filter(|region| region.holds(address, bytes))
    }

    /// The region where a range begins, if that is known to allow any copy.
    #[inline]
    pub fn unrestricted(&self, binding: Binding) -> Option<&Arc<Region>> {
        self.regions.get(binding.0 as usize).filter(|_| !self.is_restricted)
    }

    /// Each at the `place` of the bindings that begin in it.
    pub fn regions(&self) -> &[Arc<Region>] {
        &self.regions
    }

    /// The regions under `bytes` bytes at `address`, a part of the range that was bound.
    #[inline]
    pub fn under(&self, binding: Binding, address: u64, bytes: u64) -> impl Iterator<Item = &Arc<Region>> {
        let run = self.regions.get(binding.0 as usize..).unwrap_or_default();
        let mut covered = address;
        run.iter()
            .skip_while(move |region| region.end() <= address)
            .take_while(move |region| std::mem::replace(&mut covered, region.end()) < address + bytes)
    }

    /// What every byte allows, of `bytes` bytes at `address` in the range that was bound.
    #[inline]
    pub fn protection(&self, binding: Binding, address: u64, bytes: u64) -> Protection {
        if !self.is_restricted {
            return Protection::ReadWrite;
        }
        let restrictions = self.under(binding, address, bytes).filter_map(|region| region.restrictions.get());
        let each = restrictions.map(|own| own.protection_of(address..address + bytes));
        each.min().unwrap_or(Protection::ReadWrite)
    }

    /// The GPU that has all of its memory, if one has.
    pub fn only_gpu(&self) -> Option<&Arc<dyn Device>> {
        let gpu = self.regions.first()?.spec.device.as_ref().filter(|device| device.can_share())?;
        let is_there =
            |region: &Arc<Region>| region.spec.device.as_ref().is_some_and(|own| Arc::ptr_eq(own, gpu));
        (self.loose.is_empty() && self.regions.iter().all(is_there)).then_some(gpu)
    }

    pub fn any_closed(&self) -> bool {
        self.regions.iter().any(|region| region.is_closed())
    }
}
