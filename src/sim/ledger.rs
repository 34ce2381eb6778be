//! The users' memory and every descriptor that was submitted, and the promises made about them.
//!
//! A descriptor has its two ranges to itself. All other memory holds `BLANK`, so a stray byte shows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use crate::base::error::{Error, ErrorKind};
use crate::link::rdma::nic::WorkRequest;
use crate::wire::Op;

/// A host has this many adjacent zones that it registers as regions, and then one that it never does.
pub const REGIONS: usize = 3;
pub const ZONE_BYTES: u64 = 4096;
pub const LENGTH_MAX: usize = 128;
/// In the text of every error that the simulation causes on purpose.
pub const INJECTED: &str = "injected";

const BLANK: u8 = 0;
static BLANKS: [u8; ZONE_BYTES as usize] = [BLANK; ZONE_BYTES as usize];
/// Each descriptor's bytes are a part of this.
static NOISE: [u8; 255 + LENGTH_MAX] = {
    let (mut noise, mut at) = ([0; _], 0);
    while at < 255 + LENGTH_MAX {
        noise[at] = (at * 7 % 255) as u8 + 1;
        at += 1;
    }
    noise
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Waiting,
    Completed,
    Failed,
}

/// What a user asked for.
#[derive(Clone, Debug)]
pub struct Order {
    /// The ledger's `count` before it.
    pub id: u32,
    /// The id of its job's first descriptor.
    pub job: u32,
    pub from: usize,
    pub to: usize,
    pub op: Op,
    pub batch: u64,
    pub local: Range<u64>,
    pub remote: Range<u64>,
    /// Before this it may not time out.
    pub deadline: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Fate {
    pub state: State,
    /// It may fail.
    pub excused: bool,
    /// Its target has fenced or restarted, so nothing of it may land.
    pub barred: bool,
    /// It was submitted to a start or an epoch that had ended.
    pub is_doomed: bool,
    /// Its remote memory has been unregistered, and so blanked.
    pub wiped: bool,
    /// The same of its local memory, so it must not be sent any more.
    has_lost_local: bool,
    /// It has failed, but that is not yet shown.
    is_withheld: bool,
    /// A NIC has flipped one of its bits.
    pub is_damaged: bool,
    /// Its engine died before it ended, so it may land while the wire drains.
    pub is_orphan: bool,
    /// It has been given to a ring, so it binds its job as if a NIC had carried it.
    pub is_packed: bool,
    was_posted: bool,
    /// For a write, each zone and registration of it where its bytes have landed.
    landings: Vec<(u64, usize)>,
    /// Its work requests that a NIC holds.
    in_nic: u32,
}

pub struct Ledger {
    /// Of all hosts. Only ever reached by address, as the rails' bounce copies reach it.
    memory: Range<u64>,
    /// By start: the end, and the descriptor.
    claims: BTreeMap<u64, (u64, u32)>,
    entries: Vec<(Order, Fate)>,
    /// How many have not ended.
    pub waiting: usize,
    /// The hosts and batches with a cancel under way, which may take what is submitted meanwhile too.
    pub cancelling: Vec<(usize, u64)>,
    /// The writers and targets with a fence under way. Until it ends, their old queue pairs still work.
    pub fencing: Vec<(usize, usize)>,
    /// The zones that have been registered again.
    pub renewed: Vec<Range<u64>>,
    /// By job and zone: the registration that a write is known to have meant.
    meant: BTreeMap<(u32, u64), usize>,
}

/// # Safety
/// The range is allocated, and no other reference to it is in use.
pub unsafe fn bytes_at<'a>(range: Range<u64>) -> &'a mut [u8] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts_mut(range.start as *mut u8, (range.end - range.start) as usize) }
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

fn pattern(id: u32, range: &Range<u64>) -> &'static [u8] {
    &NOISE[id as usize % 255..][..(range.end - range.start) as usize]
}

impl Order {
    /// The source, and the destination.
    fn ends(&self) -> (Range<u64>, Range<u64>) {
        let (local, remote) = (self.local.clone(), self.remote.clone());
        if self.op == Op::Write { (local, remote) } else { (remote, local) }
    }
}

impl Ledger {
    pub fn new(hosts: usize) -> Self {
        let bytes = hosts * (REGIONS + 1) * ZONE_BYTES as usize;
        let start = Box::into_raw(vec![BLANK; bytes].into_boxed_slice()).cast::<u8>() as u64;
        Self {
            memory: start..start + bytes as u64,
            claims: BTreeMap::new(),
            entries: Vec::new(),
            waiting: 0,
            cancelling: Vec::new(),
            fencing: Vec::new(),
            renewed: Vec::new(),
            meant: BTreeMap::new(),
        }
    }

    pub fn zone(&self, host: usize, zone: usize) -> Range<u64> {
        let start = self.memory.start + (host * (REGIONS + 1) + zone) as u64 * ZONE_BYTES;
        start..start + ZONE_BYTES
    }

    fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        assert!(self.memory.start <= range.start && range.end <= self.memory.end);
        // SAFETY: the range is ours, and the run has one thread.
        unsafe { bytes_at(range) }
    }

    pub fn assert_blank(&mut self, range: Range<u64>) {
        let mut pieces = self.bytes(range).chunks(BLANKS.len());
        assert!(pieces.all(|piece| *piece == BLANKS[..piece.len()]), "a byte landed late, or out of place");
    }

    fn claim_on(&self, range: &Range<u64>) -> Option<u32> {
        let (_, &(end, id)) = self.claims.range(..range.end).next_back()?;
        (end > range.start).then_some(id)
    }

    /// Gives the descriptor's id, unless its memory is taken. Nothing is put in memory that is `unusable`.
    pub fn open(
        &mut self,
        order: Order,
        unusable: &[Range<u64>],
        doomed: bool,
        excused: bool,
    ) -> Option<u32> {
        if self.claim_on(&order.local).or(self.claim_on(&order.remote)).is_some() {
            return None;
        }
        let id = self.entries.len() as u32;
        for range in [&order.local, &order.remote] {
            self.assert_blank(range.clone());
            self.claims.insert(range.start, (range.end, id));
        }
        let (source, _) = order.ends();
        self.bytes(source.clone()).copy_from_slice(pattern(id, &source));
        let mut fate = Fate {
            excused: doomed || excused || self.cancelling.contains(&(order.from, order.batch)),
            barred: doomed && !self.fencing.contains(&(order.from, order.to)),
            is_doomed: doomed,
            ..Fate::default()
        };
        for zone in unusable.iter().filter(|zone| overlap(zone, &order.remote)) {
            self.bytes(zone.start.max(order.remote.start)..zone.end.min(order.remote.end)).fill(BLANK);
            (fate.excused, fate.wiped) = (true, true);
        }
        self.entries.push((order, fate));
        self.waiting += 1;
        Some(id)
    }

    pub fn mark(&mut self, chosen: impl Fn(&Order) -> bool, mark: impl Fn(&mut Fate)) {
        self.entries.iter_mut().filter(|(order, _)| chosen(order)).for_each(|(_, fate)| mark(fate));
    }

    /// A stream has broken. An unanswered write may have landed in a region that has been replaced since, so it is
    /// sent again only to the regions that the writer had heard of.
    pub fn excuse_writes_to_new_regions(&mut self, from: usize, to: usize) {
        let renewed = self.renewed.clone();
        let is_new = |order: &Order| renewed.iter().any(|zone| overlap(zone, &order.remote));
        self.mark(
            |order| (order.from, order.to, order.op) == (from, to, Op::Write) && is_new(order),
            |fate| fate.excused = true,
        );
    }

    /// The owner of an unregistered zone uses it for something else.
    pub fn wipe(&mut self, zone: Range<u64>) {
        // A job that is between two links has no lease, and fails when it arrives.
        self.mark(
            |order| overlap(&order.local, &zone),
            |fate| (fate.has_lost_local, fate.excused) = (true, true),
        );
        self.mark(|order| overlap(&order.remote, &zone), |fate| (fate.excused, fate.wiped) = (true, true));
        self.bytes(zone).fill(BLANK);
    }

    /// A failure that waits for its seal counts as ended.
    pub fn assert_ended(&self, after: &str, chosen: impl Fn(&Order) -> bool) {
        let is_waiting = |fate: &Fate| fate.state == State::Waiting && !fate.is_withheld;
        let waiting = self.entries.iter().find(|(order, fate)| is_waiting(fate) && chosen(order));
        assert!(waiting.is_none(), "a descriptor has not ended after {after}: {waiting:x?}");
    }

    /// Gives the descriptors that a posted request has slices of. A probe has none.
    pub fn posted(&mut self, request: &WorkRequest) -> Vec<u32> {
        let (mut at, mut ids) = (request.remote_address, Vec::new());
        while at < request.remote_address + u64::from(request.length) {
            let id = self.claim_on(&(at..at + 1)).expect("a request has bytes that no descriptor asked for");
            let (order, fate) = &mut self.entries[id as usize];
            assert!(order.remote.contains(&at), "a request is too wide");
            assert!(
                fate.state == State::Waiting && !fate.is_withheld && !fate.has_lost_local,
                "a request was posted after its descriptor {id} ended"
            );
            (fate.in_nic, fate.was_posted, at) = (fate.in_nic + 1, true, order.remote.end);
            ids.push(id);
        }
        ids
    }

    pub fn left_nic(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.entries[id as usize].1.in_nic -= 1);
    }

    /// A request is about to reach its target's memory.
    pub fn landing(&mut self, id: u32, address: u64) {
        let (order, fate) = &mut self.entries[id as usize];
        let zone = (address - self.memory.start) / ZONE_BYTES;
        let registration = self.renewed.iter().filter(|renewed| renewed.contains(&address)).count();
        if order.op == Op::Write {
            fate.landings.retain(|landing| landing.0 != zone);
            fate.landings.push((zone, registration));
            let meant = self.meant.get(&(order.job, zone));
            assert!(
                meant.is_none_or(|&meant| meant == registration),
                "descriptor {id} landed in a later registration than its job meant"
            );
        }
        // A read that has failed over may still arrive by its first path, where nobody takes the answer.
        let is_late = fate.state != State::Waiting && order.op == Op::Write && !fate.is_orphan;
        assert!(!is_late, "a byte of descriptor {id} landed after it was reported as {:?}", fate.state);
        assert!(!fate.barred, "a byte of descriptor {id} landed after a fence or a restart");
    }

    fn note_meant(&mut self, id: u32) {
        let (order, fate) = &self.entries[id as usize];
        for &(zone, registration) in &fate.landings {
            self.meant.entry((order.job, zone)).or_insert(registration);
        }
    }

    pub fn snapshot(&mut self, range: Range<u64>) -> (u64, Vec<u8>) {
        (range.start, self.bytes(range).to_vec())
    }

    /// Each byte that has changed since the snapshot must be a write's that may still land.
    pub fn check_landings(&mut self, (start, before): &(u64, Vec<u8>)) {
        const STEP: usize = 256;
        let after = self.bytes(*start..start + before.len() as u64);
        if after == before {
            return;
        }
        let differs = |&first: &usize| after[first..][..STEP] != before[first..][..STEP];
        let suspects = (0..before.len()).step_by(STEP).filter(differs).flat_map(|first| first..first + STEP);
        let changed: Vec<_> =
            suspects.filter(|&at| after[at] != before[at]).map(|at| start + at as u64).collect();
        for address in changed {
            let id = self.claim_on(&(address..address + 1)).expect("a byte landed late, or out of place");
            self.landing(id, address);
            // Unlike a NIC, the target of a stream knows what each job has reached.
            if !self.entries[id as usize].1.is_packed {
                self.note_meant(id);
            }
        }
    }

    /// How many descriptors there have been.
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn withhold(&mut self, id: u32) {
        let fate = &mut self.entries[id as usize].1;
        assert!(fate.in_nic == 0, "descriptor {id} was let go while a NIC could still touch its memory");
        fate.is_withheld = true;
    }

    pub fn end(&mut self, now: Instant, id: u32, failure: Option<&Error>) {
        let (order, fate) = &mut self.entries[id as usize];
        assert!(fate.state == State::Waiting, "descriptor {id} ended twice");
        assert!(fate.in_nic == 0, "descriptor {id} ended while a NIC could still touch its memory");
        self.waiting -= 1;
        fate.state = if failure.is_some() { State::Failed } else { State::Completed };
        if let Some(why) = failure.filter(|why| why.kind() == ErrorKind::Mismatch) {
            assert!(fate.is_damaged || fate.wiped, "descriptor {id} is said to have wrong bytes: {why}");
            assert!(why.message().contains("rdma on nic"), "no NIC is named: {why}");
        } else if let Some(why) = failure {
            let is_due = order.deadline.is_some_and(|deadline| now >= deadline);
            let has_cause = why.message().contains(INJECTED)
                || why.kind() == ErrorKind::Timeout && is_due
                || why.message().contains("overran") && fate.was_posted;
            assert!(fate.excused || has_cause, "descriptor {id} failed through no fault of its own: {why}");
        }
        assert!(
            failure.is_some() || !fate.has_lost_local,
            "descriptor {id} completed after its region had gone"
        );
        let (order, wiped, is_orphan) = (order.clone(), fate.wiped, fate.is_orphan);
        if failure.is_none() {
            self.assert_in_place(id, &order, wiped);
            self.note_meant(id);
        }
        let undefined = is_orphan && order.op == Op::Write;
        for range in [Some(order.local), Some(order.remote).filter(|_| !undefined)].into_iter().flatten() {
            self.claims.remove(&range.start);
            self.bytes(range).fill(BLANK);
        }
    }

    /// In each remote region, all the bytes belong to one registration of it.
    fn assert_in_place(&mut self, id: u32, order: &Order, wiped: bool) {
        let to_seam = ZONE_BYTES - (order.remote.start - self.memory.start) % ZONE_BYTES;
        let expected = pattern(id, &order.remote);
        let (found, seam) = (self.bytes(order.ends().1), expected.len().min(to_seam as usize));
        for part in [0..seam, seam..expected.len()] {
            let (found, expected) = (&found[part.clone()], &expected[part]);
            let is_right = found == expected || wiped && *found == BLANKS[..found.len()];
            assert!(is_right, "descriptor {id} completed with wrong bytes: {found:?}, not {expected:?}");
        }
    }

    /// For the end of a run.
    pub fn assert_no_stray_byte(&mut self) {
        for (start, (end, _)) in std::mem::take(&mut self.claims) {
            self.bytes(start..end).fill(BLANK);
        }
        self.assert_blank(self.memory.clone());
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let bytes = (self.memory.end - self.memory.start) as usize;
        // SAFETY: `new` made it from a box of this size, and every pin holds the ledger.
        drop(unsafe {
            Box::from_raw(std::ptr::slice_from_raw_parts_mut(self.memory.start as *mut u8, bytes))
        });
    }
}
