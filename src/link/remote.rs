//! A peer's regions as its metadata listed them, to check ranges before they are sent.

use std::cell::Cell;
use std::time::Instant;

use crate::directory::Found;
use crate::memory::{RUN_REGIONS_MAX, only_nic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRegion {
    pub start: u64,
    pub end: u64,
    pub key: u32,
    /// Tells two registrations of one address apart, whatever the NIC: Weir's generation, or stock's first key.
    pub registration: u64,
    /// The start and end of that registration. A Weir peer lists one that it has pinned in parts as several regions.
    pub whole: (u64, u64),
    /// Its place in the metadata.
    pub listed_at: u32,
    /// It has no key on the map's NIC, because it is staged or that NIC has refused it.
    pub is_keyless: bool,
}

pub struct RemoteMap {
    /// Sorted, and without overlaps whatever the peer said.
    regions: Vec<RemoteRegion>,
    last_hit: Cell<usize>,
    /// For each region, the one that was last asked for after it: callers go round them in a fixed order.
    followers: Vec<Cell<usize>>,
    /// Every registration that returned before this is in the map.
    pub asked_at: Instant,
}

impl RemoteRegion {
    pub fn overlaps(&self, address: u64, length: u64) -> bool {
        address < self.end && self.start < address.saturating_add(length)
    }
}

impl RemoteMap {
    /// With a `device`, only the regions that have a key on that NIC of the peer.
    pub fn new(found: &Found, device: Option<&str>) -> Self {
        let column =
            device.map(|device| found.metadata.devices.iter().position(|other| other.name == device));
        let usable = found.metadata.buffers.iter().zip(0..).filter_map(|(buffer, listed_at)| {
            let end = buffer.addr.checked_add(buffer.length).filter(|&end| end > buffer.addr)?;
            Some(RemoteRegion {
                start: buffer.addr,
                end,
                key: column.map_or(Some(0), |column| buffer.rkey.get(column?).copied())?,
                registration: buffer
                    .weir_generation
                    .or(buffer.rkey.first().map(|&key| key.into()))
                    .unwrap_or(0),
                whole: (buffer.addr, end),
                listed_at,
                is_keyless: buffer.weir_staged
                    || buffer.weir_refusers.unwrap_or(0) & column.flatten().map_or(0, only_nic) != 0,
            })
        });
        let mut regions: Vec<_> = usable.collect();
        regions.sort_by_key(|region| region.start);
        regions.dedup_by(|next, kept| next.start < kept.end);
        let is_weirs = |region: &RemoteRegion| {
            found.metadata.buffers[region.listed_at as usize].weir_generation.is_some()
        };
        for parts in regions.chunk_by_mut(|one, next| {
            one.end == next.start && one.registration == next.registration && is_weirs(one)
        }) {
            let whole = (parts[0].start, parts[parts.len() - 1].end);
            parts.iter_mut().for_each(|part| part.whole = whole);
        }
        Self::of(regions, found.asked_at)
    }

    fn of(regions: Vec<RemoteRegion>, asked_at: Instant) -> Self {
        Self { followers: vec![Cell::new(0); regions.len()], regions, last_hit: Cell::new(0), asked_at }
    }

    #[inline(always)]
    fn index_of(&self, address: u64) -> Option<usize> {
        let holds = |index: usize| {
            self.regions.get(index).is_some_and(|region| (region.start..region.end).contains(&address))
        };
        if !holds(self.last_hit.get()) {
            let follower = self.followers.get(self.last_hit.get())?;
            if !holds(follower.get()) {
                let index = self.regions.partition_point(|region| region.end <= address);
                follower.set(holds(index).then_some(index)?);
            }
            self.last_hit.set(follower.get());
        }
        Some(self.last_hit.get())
    }

    /// The region that holds byte `offset` of a range, provided that the whole range is registered.
    #[inline(always)]
    pub fn locate(&self, address: u64, length: u64, offset: u64) -> Option<&RemoteRegion> {
        let end = address.checked_add(length)?;
        let first = &self.regions[self.index_of(address)?];
        if end <= first.end { Some(first) } else { self.locate_across(first, end, address + offset) }
    }

    /// For a range that goes on beyond its `first` region, up to `end`.
    fn locate_across(&self, first: &RemoteRegion, end: u64, address: u64) -> Option<&RemoteRegion> {
        let mut covered = first.whole.1;
        for _ in 1..RUN_REGIONS_MAX {
            if covered >= end {
                break;
            }
            covered = self.regions[self.index_of(covered)?].whole.1;
        }
        let holder = &self.regions[self.index_of(address)?];
        (covered >= end).then_some(holder)
    }

    /// The regions that `newer` no longer has, or has only as a later registration.
    pub fn missing_from(&self, newer: &Self) -> Self {
        let is_missing = |region: &RemoteRegion| {
            let same = newer.locate(region.start, 1, 0);
            same.map(|same| RemoteRegion { listed_at: region.listed_at, ..*same }) != Some(*region)
        };
        Self::of(self.regions.iter().copied().filter(is_missing).collect(), self.asked_at)
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn newest_registration(&self) -> u64 {
        self.regions.iter().map(|region| region.registration).max().unwrap_or(0)
    }

    pub fn overlapping(&self, address: u64, length: u64) -> impl Iterator<Item = &RemoteRegion> {
        let first = self.regions.partition_point(|region| region.end <= address);
        self.regions[first..].iter().take_while(move |region| region.overlaps(address, length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::job::{Conflict, RemoteBinding};
    use crate::wire::metadata::{Buffer, Device, SegmentMetadata};

    fn map(buffers: &[(u64, u64, u32)]) -> RemoteMap {
        let buffer = |&(addr, length, key): &(u64, u64, u32)| Buffer {
            addr,
            length,
            rkey: vec![0, key],
            weir_generation: Some(key.into()),
            ..Buffer::default()
        };
        let devices = ["a", "b"].map(|name| Device { name: name.into(), ..Device::default() }).into();
        let metadata = SegmentMetadata {
            buffers: buffers.iter().map(buffer).collect(),
            devices,
            ..SegmentMetadata::default()
        };
        RemoteMap::new(
            &Found {
                name: String::new(),
                address: ([127, 0, 0, 1], 1).into(),
                metadata,
                asked_at: Instant::now(),
                remembered: false,
            },
            Some("b"),
        )
    }

    #[test]
    fn a_range_is_located_only_if_all_of_it_is_registered() {
        let map = map(&[(20, 10, 2), (10, 10, 1), (40, 10, 3), (45, 10, 4), (u64::MAX, 2, 5), (60, 0, 6)]);
        let key = |address, length, offset| map.locate(address, length, offset).map(|region| region.key);
        assert_eq!([key(15, 10, 0), key(15, 10, 5), key(49, 1, 0)], [Some(1), Some(2), Some(3)]);
        for (address, length) in [(9, 2), (25, 6), (25, 20), (49, 2), (60, 1), (15, u64::MAX), (u64::MAX, 1)]
        {
            assert_eq!(key(address, length, 0), None, "{address} {length}");
        }
    }

    #[test]
    fn the_parts_of_a_registration_are_one_to_a_range_and_to_a_job() {
        let in_parts =
            |generation| map(&(1..=1000).map(|part| (10 * part, 10, generation)).collect::<Vec<_>>());
        let (old, new, mut remote_binding) = (in_parts(1), in_parts(2), RemoteBinding::default());
        assert_eq!(old.locate(10, 10_000, 9999).map(|part| part.start), Some(10_000));
        assert_eq!(old.locate(10, 10_001, 0), None);
        let [first, last] = [(&old, 10), (&new, 10_000)].map(|(map, at)| map.locate(at, 1, 0).unwrap());
        let claim = remote_binding.claim(first).unwrap();
        assert_eq!(remote_binding.claim(last), Err(Conflict::Open));
        remote_binding.release(claim, true);
        assert_eq!(remote_binding.claim(last), Err(Conflict::Settled));
        assert_eq!(
            (remote_binding.lost_in(&old), remote_binding.lost_in(&new)),
            (vec![], vec![(10, 10_010)])
        );
        assert!(remote_binding.touches(&old) && !remote_binding.touches(&map(&[(20_000, 10, 3)])));
    }

    #[test]
    fn the_order_of_earlier_lookups_changes_no_answer() {
        let (map, mut remote_binding) =
            (map(&[(10, 10, 1), (20, 10, 2), (40, 10, 4)]), RemoteBinding::default());
        let mut claims = std::collections::BTreeMap::new();
        for key in [1, 4, 2, 1, 4, 2, 1, 3, 2, 4, 4, 5, 1, 2] {
            let region = map.locate(10 * u64::from(key) + 9, 1, 0);
            assert_eq!(region.map(|region| region.key), [1, 2, 4].contains(&key).then_some(key));
            if let Some(claim) = region.map(|region| remote_binding.claim(region)) {
                assert_eq!(claim, *claims.entry(key).or_insert(claim));
            }
        }
        assert!(claims[&1] != claims[&2] && claims[&2] != claims[&4] && claims[&4] != claims[&1]);
    }

    #[test]
    fn a_later_registration_conflicts_in_whatever_order_the_regions_were_claimed() {
        let with_keys = |first| map(&[(10, 10, first), (20, 10, first + 1), (40, 10, first + 2)]);
        let (old, new) = (with_keys(1), with_keys(4));
        for order in [[10, 20, 40], [40, 20, 10], [20, 40, 10], [10, 40, 20]] {
            let mut remote_binding = RemoteBinding::default();
            for start in order {
                let claim = remote_binding.claim(old.locate(start, 1, 0).unwrap()).unwrap();
                remote_binding.release(claim, true);
            }
            let claims = order.map(|start| remote_binding.claim(new.locate(start, 1, 0).unwrap()));
            assert_eq!(claims, [Err(Conflict::Settled); 3]);
            assert_eq!(remote_binding.lost_in(&new), [(10, 20), (20, 30), (40, 50)]);
        }
    }

    #[test]
    fn a_region_with_a_new_key_counts_as_missing() {
        let missing =
            map(&[(10, 10, 1), (20, 10, 2), (30, 10, 3)]).missing_from(&map(&[(10, 10, 1), (20, 10, 9)]));
        assert_eq!(missing.overlapping(1, 100).map(|region| region.key).collect::<Vec<_>>(), [2, 3]);
    }
}
