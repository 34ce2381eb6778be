//! An engine's regions as its NICs know them, and which NICs suit each place in memory.
//!
//! A NIC has a fixed place among the engine's, which may be empty. A region has keys on the NICs that accept it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use super::mrs::{Mrs, Offer, part_bytes};
use super::nic::Nic;
use super::releaser::{Release, Releaser, call_time, hung};
use super::survey;
use super::sysfs::Sysfs;
use crate::base::error::{Error, Result};
use crate::base::settings::RdmaSettings;
use crate::base::sync::{lock, wait_while};
use crate::base::sys;
use crate::link::failures::locally_unregistered;
use crate::memory::{KeyTable, Region};
use crate::wire::topology::Topology;

/// How much longer than other calls a NIC may take to pin a large region.
const PIN_TIME_PER_GIB: Duration = Duration::from_secs(1);

pub struct NicRegions {
    state: Mutex<State>,
    /// A NIC has left an entry's `pinning`.
    pinned: Condvar,
    /// By place.
    releasers: Vec<Releaser>,
    topology: Mutex<Arc<Topology>>,
    /// The topology is the machine's own, so it may gain an entry for each GPU.
    is_surveyed: bool,
    /// The NUMA node of a region can decide between NICs.
    heeds_nodes: bool,
    settings: RdmaSettings,
    /// A NIC has refused a region.
    has_refused: AtomicBool,
    /// Peers have been able to see a staged region.
    serves_staged: AtomicBool,
}

struct State {
    places: Arc<[Place]>,
    /// By generation.
    entries: BTreeMap<u64, Entry>,
}

#[derive(Clone)]
struct Place {
    nic: Option<Arc<dyn Nic>>,
    /// Rises with each `set_nic`.
    version: u64,
}

struct Entry {
    /// Unregistering counts those who hold the region.
    region: Weak<Region>,
    part_bytes: u64,
    /// By place.
    mrs: Vec<Option<Mrs>>,
    /// On NICs that have left their places.
    leaving: Vec<Release>,
    /// The NICs that have come since, and are registering it now, each with the time from which it counts as hung.
    pinning: Vec<(String, Instant)>,
}

/// A region's MRs, before the link keeps them.
pub struct Registered {
    region: Arc<Region>,
    /// `None` if no NIC may have it.
    answers: Option<Answers>,
}

struct Answers {
    part_bytes: u64,
    /// Each place as it was then, and its NIC's answer.
    by_place: Vec<(u64, Option<Result<Mrs>>)>,
}

impl Registered {
    /// With no MRs, so that its bytes are copied.
    pub fn staged(region: &Arc<Region>) -> Self {
        Self { region: region.clone(), answers: None }
    }
}

impl NicRegions {
    pub fn new(
        nics: impl Iterator<Item = Option<Arc<dyn Nic>>>,
        topology: Topology,
        settings: &RdmaSettings,
    ) -> Self {
        let places: Arc<[_]> = nics.map(|nic| Place { nic, version: 0 }).collect();
        Self {
            is_surveyed: survey::is_by_node(&Sysfs::default(), &topology),
            heeds_nodes: places.len() > 1 && Sysfs::default().nodes().len() > 1,
            releasers: places.iter().map(|_| Releaser::default()).collect(),
            state: Mutex::new(State { places, entries: BTreeMap::new() }),
            pinned: Condvar::new(),
            topology: Mutex::new(Arc::new(topology)),
            settings: settings.clone(),
            has_refused: false.into(),
            serves_staged: false.into(),
        }
    }

    pub fn topology(&self) -> Arc<Topology> {
        lock(&self.topology).clone()
    }

    /// For when the engine has other NICs. Each GPU's entry is made again.
    pub fn set_topology(&self, topology: Topology) {
        *lock(&self.topology) = Arc::new(topology);
        let regions =
            Vec::from_iter(lock(&self.state).entries.values().filter_map(|entry| entry.region.upgrade()));
        regions.iter().for_each(|region| self.place_device(region));
    }

    pub fn serves_staged(&self) -> bool {
        self.serves_staged.load(Relaxed)
    }

    /// Registers a region on each NIC that accepts it. If all refuse, device memory is staged, and host memory fails.
    pub fn register(&self, region: &Arc<Region>) -> Result<Registered> {
        let _lease = region.lease().ok_or_else(locally_unregistered)?;
        let (spec, places) = (&region.spec, lock(&self.state).places.clone());
        let nics = Vec::from_iter(places.iter().flat_map(|place| &place.nic));
        let part_bytes = part_bytes(nics.iter().copied(), self.settings.pin_max_bytes);
        let offer = match Offer::new(region, part_bytes, self.settings.prefers_peermem) {
            Err(why) if spec.device.is_some() => {
                self.log_refusal(region, &why);
                None
            }
            result => result?,
        };
        let Some(offer) = offer else { return Ok(Registered::staged(region)) };
        // Pinning would put the pages that nobody has touched on this thread's node.
        if self.heeds_nodes && spec.device.is_none() && matches!(region.location(), "*" | "") {
            let node = survey::node_of(spec.start, spec.length, sys::nodes_of_pages);
            node.into_iter().for_each(|node| _ = region.found_at.set(format!("cpu:{node}")));
        }
        // SAFETY: the region is open, and its range is lent until it has no MR.
        let results = unsafe {
            match spec.length >= self.settings.parallel_pin_min_bytes {
                true => offer.make_at_once(&nics),
                false => nics.iter().map(|nic| offer.make_to(&***nic)).collect(),
            }
        };
        if let Some(why) = results.iter().find_map(|result| result.as_ref().err()) {
            if spec.device.is_none() && results.iter().all(Result::is_err) {
                return Err(why.clone());
            }
            self.log_refusal(region, why);
        }
        let mut results = results.into_iter();
        let answer = |place: &Place| (place.version, place.nic.as_ref().and_then(|_| results.next()));
        let by_place = places.iter().map(answer).collect();
        Ok(Registered { region: region.clone(), answers: Some(Answers { part_bytes, by_place }) })
    }

    fn log_refusal(&self, region: &Region, why: &Error) {
        // A model has a hundred regions, and they all fare alike.
        let level = if self.has_refused.swap(true, Relaxed) { log::Level::Info } else { log::Level::Warn };
        log::log!(
            level,
            "a NIC refuses memory at {}, which takes the NICs that accept it, or else is staged: {why}",
            region.location()
        );
    }

    /// Publishes the region's keys, and keeps its MRs until `deregister`.
    pub fn keep(&self, Registered { region, answers }: Registered) {
        let Some(Answers { part_bytes, by_place }) = answers else { return self.note_keys(&region) };
        self.place_device(&region);
        region.keys.get_or_init(|| KeyTable::new(region.spec.length, part_bytes, by_place.len()));
        let (mrs, (leaving, pinning)) = (by_place.iter().map(|_| None).collect(), Default::default());
        let mut entry = Entry { region: Arc::downgrade(&region), part_bytes, mrs, leaving, pinning };
        let mut state = lock(&self.state);
        let (places, mut changed) = (state.places.clone(), Vec::new());
        for (index, (version, answer)) in by_place.into_iter().enumerate() {
            let is_current = version == places[index].version;
            answer.into_iter().for_each(|answer| self.take_answer(&mut entry, index, is_current, answer));
            changed.extend((!is_current).then_some(index));
        }
        state.entries.insert(region.generation, entry);
        drop(state);
        self.note_keys(&region);
        // `set_nic` has passed this region by.
        changed.into_iter().for_each(|index| self.add(region.generation, index, &places[index]));
    }

    fn take_answer(&self, entry: &mut Entry, index: usize, is_current: bool, answer: Result<Mrs>) {
        let region = entry.region.upgrade().filter(|_| is_current);
        match (region.as_ref().and_then(|region| region.keys.get()), answer) {
            (Some(table), Ok(mrs)) => table.set(index, entry.mrs[index].insert(mrs).keys()),
            (Some(table), Err(_)) => table.note_refusal(index),
            (None, answer) => entry.leaving.extend(answer.map(|mrs| self.releasers[index].release(mrs))),
        }
    }

    fn note_keys(&self, region: &Region) {
        self.serves_staged.fetch_or(region.is_staged() && region.spec.remote_accessible, Relaxed);
    }

    /// Only a GPU's runtime knows its PCI address, and it is not asked before its memory is registered.
    fn place_device(&self, region: &Region) {
        let Some(device) = region.spec.device.as_ref().filter(|_| self.is_surveyed) else { return };
        let mut topology = lock(&self.topology);
        if !topology.0.contains_key(device.name())
            && let Some(address) = device.pci_address()
        {
            let choice = survey::near_device(&Sysfs::default(), &address, &topology.devices());
            log::info!("memory at {} prefers {:?}", device.name(), choice.0);
            Arc::make_mut(&mut topology).0.insert(device.name().into(), choice);
        }
    }

    /// Takes the keys of the NIC that was at the place away, and has its MRs released in the background. Then
    /// registers every region on `nic`, which can take long and holds up only the unregistering of the one in hand.
    ///
    /// The place's rail must post nothing on the old NIC after this has begun, and nothing on the new one before.
    pub fn set_nic(&self, index: usize, nic: Option<Arc<dyn Nic>>) {
        let mut state = lock(&self.state);
        let place = Place { nic, version: state.places[index].version + 1 };
        let old = std::mem::replace(&mut Arc::make_mut(&mut state.places)[index], place.clone());
        for entry in state.entries.values_mut() {
            if let Some(region) = entry.region.upgrade() {
                region.keys.get().into_iter().for_each(|table| table.clear(index));
                self.note_keys(&region);
            }
            entry.leaving.retain(|release| !release.has_succeeded());
            entry.leaving.extend(entry.mrs[index].take().map(|mrs| self.releasers[index].release(mrs)));
        }
        let generations = Vec::from_iter(state.entries.keys().copied());
        drop(state);
        // Closing a device may block.
        drop(old);
        generations.into_iter().for_each(|generation| self.add(generation, index, &place));
    }

    /// Registers a region that is already kept, unless it has gone or the place has changed again.
    fn add(&self, generation: u64, index: usize, place: &Place) {
        let (Some(nic), mut state) = (&place.nic, lock(&self.state)) else { return };
        let is_current = |state: &State| state.places[index].version == place.version;
        let is_wanted = is_current(&state);
        let Some(entry) = state.entries.get_mut(&generation).filter(|_| is_wanted) else { return };
        let Some(region) = entry.region.upgrade().filter(|region| !region.is_closed()) else { return };
        let hung_at = Instant::now() + call_time(region.spec.length, PIN_TIME_PER_GIB);
        let (mark, part_bytes) = ((nic.info().name.clone(), hung_at), entry.part_bytes);
        entry.pinning.push(mark.clone());
        drop(state);

        let offer = Offer::new(&region, part_bytes, self.settings.prefers_peermem).transpose();
        // SAFETY: `deregister` waits for the mark, as unregistering does for a lease, and then for the MRs.
        let answer = offer.map(|offer| unsafe { offer?.make_to(&**nic) });
        answer
            .iter()
            .filter_map(|answer| answer.as_ref().err())
            .for_each(|why| self.log_refusal(&region, why));

        let mut state = lock(&self.state);
        let is_current = is_current(&state);
        // Without an entry, unregistering has given up on this NIC and has said so.
        let Some(entry) = state.entries.get_mut(&generation) else { return drop(state) };
        let mine =
            entry.pinning.iter().position(|other| *other == mark).expect("only this call takes it out");
        entry.pinning.swap_remove(mine);
        answer.into_iter().for_each(|answer| self.take_answer(entry, index, is_current, answer));
        self.note_keys(&region);
        self.pinned.notify_all();
    }

    /// On success, no NIC reaches the regions. A NIC that fails or hangs keeps no other from letting go.
    pub fn deregister(&self, regions: &[Arc<Region>]) -> Result<()> {
        let (mut releases, mut results) = (Vec::new(), Vec::new());
        for region in regions {
            let hung_at = |state: &State| {
                state.entries.get(&region.generation)?.pinning.iter().map(|(_, hung_at)| *hung_at).max()
            };
            let state = lock(&self.state);
            let until = hung_at(&state);
            let entry = wait_while(&self.pinned, state, until, |state| hung_at(state).is_some())
                .entries
                .remove(&region.generation);
            let Some(Entry { mrs, leaving, pinning, .. }) = entry else { continue };
            results.extend(pinning.iter().map(|(nic_name, _)| Err(hung(nic_name))));
            let release = |(mrs, releaser): (Option<Mrs>, &Releaser)| Some(releaser.release(mrs?));
            releases.extend(mrs.into_iter().zip(&self.releasers).filter_map(release).chain(leaving));
        }
        results.extend(releases.into_iter().map(Release::wait));
        results.into_iter().collect()
    }
}
