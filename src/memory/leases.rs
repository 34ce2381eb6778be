//! The leases of one burst. Slices that go round the regions lease each of them once.

use std::sync::Arc;

use super::{Lease, Region};

const PLACES: usize = 256;

#[derive(Default)]
pub struct Leases {
    /// `None` once given up.
    pub(super) held: Vec<Option<Lease>>,
    /// Where a region's lease may be, by its generation.
    places: Vec<u16>,
}

impl Leases {
    /// The place of a lease on the region. `None` if it has none here, and is closed.
    #[inline]
    pub fn hold(&mut self, region: &Arc<Region>) -> Option<usize> {
        let (count, slot) = (self.held.len(), region.generation as usize % PLACES);
        let is_its = |&place: &usize| matches!(self.held.get(place), Some(Some(lease)) if Arc::ptr_eq(lease.region(), region));
        let guesses = [count.wrapping_sub(1), self.places.get(slot).map_or(0, |&place| place.into())];
        if let Some(place) = guesses.into_iter().find(is_its) {
            return Some(place);
        }
        self.held.push(Some(region.lease()?));
        if count > 0 {
            self.places.resize(PLACES, 0);
            self.places[slot] = count as u16;
        }
        Some(count)
    }

    pub fn any_closed(&self) -> bool {
        self.held.iter().flatten().any(|lease| lease.region().is_closed())
    }

    pub fn clear(&mut self) {
        self.held.clear();
    }
}
