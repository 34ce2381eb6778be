//! A region's keys on each NIC. They come and go with the NICs, while links read them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Some of an engine's NICs, with a bit for each of the first 64 places.
pub type NicSet = u64;

/// A region's keys on one NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// A region that is too large for a single key has several MRs of one size.
#[derive(Debug)]
pub struct KeyTable {
    pub part_bytes: u64,
    nics: usize,
    /// MR by MR, one for each NIC: both keys, or one of the marks below.
    slots: Box<[AtomicU64]>,
    refusers: AtomicU64,
}

/// The NIC's place is empty, or the NIC has yet to be asked.
const ABSENT: u64 = u64::MAX;
const REFUSED: u64 = u64::MAX - 1;

/// The set of this NIC alone.
pub fn only_nic(nic: usize) -> NicSet {
    if nic < NicSet::BITS as usize { 1 << nic } else { 0 }
}

impl KeyTable {
    /// With no key yet.
    pub fn new(length: u64, part_bytes: u64, nics: usize) -> Self {
        let slots = (0..length.div_ceil(part_bytes) as usize * nics).map(|_| ABSENT.into()).collect();
        Self { part_bytes, nics, slots, refusers: 0.into() }
    }

    /// A NIC's keys for the byte at `offset` in the region, and how far from there their MR can go on.
    #[inline]
    pub fn at(&self, offset: u64, nic: usize) -> Option<(Keys, u64)> {
        // Nearly every region has one MR, and a division is slow.
        let mr = if offset < self.part_bytes { 0 } else { offset / self.part_bytes };
        let slot = self.slots[mr as usize * self.nics + nic].load(Relaxed);
        let keys = Keys { local: slot as u32, remote: (slot >> 32) as u32 };
        (slot < REFUSED).then_some((keys, self.part_bytes - (offset - mr * self.part_bytes)))
    }

    /// `keys` has an entry for each MR.
    pub fn set(&self, nic: usize, keys: impl Iterator<Item = Keys>) {
        self.fill(nic, keys.map(|keys| u64::from(keys.remote) << 32 | u64::from(keys.local)));
    }

    pub fn clear(&self, nic: usize) {
        self.fill(nic, std::iter::repeat(ABSENT));
    }

    pub fn note_refusal(&self, nic: usize) {
        self.fill(nic, std::iter::repeat(REFUSED));
        self.refusers.fetch_or(only_nic(nic), Relaxed);
    }

    fn fill(&self, nic: usize, values: impl Iterator<Item = u64>) {
        let slots = self.slots[nic..].iter().step_by(self.nics);
        slots.zip(values).for_each(|(slot, value)| slot.store(value, Relaxed));
        self.refusers.fetch_and(!only_nic(nic), Relaxed);
    }

    #[inline]
    pub fn refusers(&self) -> NicSet {
        self.refusers.load(Relaxed)
    }

    fn is_refused_by(&self, nic: usize) -> bool {
        self.slots[nic].load(Relaxed) == REFUSED
    }

    pub fn has_any(&self) -> bool {
        (0..self.nics).any(|nic| self.at(0, nic).is_some())
    }

    /// Whether every NIC that has been asked has refused it. With none asked, it only waits for one.
    pub fn is_staged(&self) -> bool {
        !self.has_any() && (0..self.nics).any(|nic| self.is_refused_by(nic))
    }
}
