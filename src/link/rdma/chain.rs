//! One burst as a chain of work requests, and what must live until the NIC has retired it.
//!
//! Slices that are adjacent on both sides share a request. Each still has its own credit and its own outcome.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use super::bounce::{Block, BouncePool};
use super::leases::{Leases, Uses};
use super::nic::WorkRequest;
use crate::base::error::Result;
use crate::flow::{Cut, Slice};
use crate::link::failures::{locally_unregistered, not_listed, refusal};
use crate::link::job::{ClaimId, Conflict, Descriptor, Job, RemoteBinding};
use crate::link::remote::{RemoteMap, RemoteRegion};
use crate::memory::{Binding, Chunk, Device, Direction};
use crate::wire::Op;
use crate::wire::stream::Verdict;

/// A work request's id is its endpoint's attempt, its queue pair's place and a sequence number. So it stays unique
/// when a queue-pair number is reused, and is never a pointer. No send queue holds more than this many bits count.
const SEQUENCE_BITS: u32 = 16;
const PLACE_BITS: u32 = 8;

pub fn first_request_id(attempt: u64, place: usize) -> u64 {
    (attempt << PLACE_BITS | place as u64) << SEQUENCE_BITS
}

pub fn next_request_id(id: u64) -> u64 {
    const MASK: u64 = (1 << SEQUENCE_BITS) - 1;
    id & !MASK | id.wrapping_add(1) & MASK
}

/// The attempt and the place.
pub fn origin_of(id: u64) -> (u64, usize) {
    (id >> (PLACE_BITS + SEQUENCE_BITS), (id >> SEQUENCE_BITS) as usize % (1 << PLACE_BITS))
}

#[derive(Default)]
pub struct Chain {
    /// In the order of the burst's slices, each for one or more. Writes may get a READ behind them.
    pub requests: Vec<WorkRequest>,
    leases: Uses,
    /// For each run of slices in one remote registration: its first slice's place in the burst, and its claim.
    pub claims: Vec<(usize, ClaimId)>,
    pub block: Option<Block>,
    /// The user memory that `block` stands in for.
    bounced: Chunk,
    pub bounced_bytes: u32,
    /// So many of the burst's first slices are writes that the peer's NIC is known to have taken.
    pub acknowledged: usize,
}

/// Decides the slices of one burst.
pub struct ChainBuilder<'a> {
    pub chain: Chain,
    pub nic: usize,
    pub slice_max_bytes: u32,
    pub remote: &'a RemoteMap,
    pub remote_binding: &'a mut RemoteBinding,
    pub leases: &'a mut Leases,
    pub pool: &'a mut BouncePool,
    pub may_take_block: bool,
    /// Why the job was held, if it was.
    pub wait: Option<Wait>,
    pub last: Last,
}

/// What the chain's last request has established, and the next one nearly always needs too.
#[derive(Default)]
pub struct Last {
    /// How many slices the chain has.
    slices: usize,
    /// The next slice is in the same remote registration. A rejection fails work by its region.
    may_join: bool,
    /// The answer to a slice that was not taken.
    stop: Option<Cut>,
    /// The start of the remote registration that is claimed.
    claimed: Option<u64>,
    /// Unless it was bounced.
    keyed: Option<(Binding, Keyed, Keyed)>,
}

/// Addresses that one key covers.
#[derive(Clone, Copy)]
struct Keyed {
    start: u64,
    end: u64,
    key: u32,
}

impl Keyed {
    fn holds(&self, address: u64, length: u64) -> bool {
        (self.start..self.end).contains(&address) && length <= self.end - address
    }
}

pub enum Wait {
    /// For metadata fetched after this.
    Metadata(Instant),
    Block,
    /// For another rail to find out which registration the job means.
    Sibling,
    /// To be taken to the Weir stream or another path, because the far NIC does not reach the remote memory.
    Stream,
}

impl Chain {
    /// Lets go of everything but the room in its lists.
    pub fn clear(&mut self, leases: &mut Leases) -> Option<Block> {
        self.requests.clear();
        leases.give_back(&mut self.leases);
        self.claims.clear();
        self.bounced.clear();
        (self.bounced_bytes, self.acknowledged) = (0, 0);
        self.block.take()
    }

    /// Where in the chain the request `id` is.
    pub fn place_of(&self, id: u64) -> Option<usize> {
        self.requests.iter().rposition(|request| request.id == id)
    }

    /// How many of the burst's `slices`, and how many bytes, are in the requests before `id`.
    pub fn ahead_of(&self, id: u64, slices: &[Slice]) -> (usize, u64) {
        let requests = &self.requests[..self.place_of(id).unwrap_or(0)];
        let (bytes, mut covered) = (requests.iter().map(|request| u64::from(request.length)).sum(), 0);
        let is_ahead = |slice: &&Slice| {
            covered += u64::from(slice.bytes);
            covered <= bytes
        };
        (slices.iter().take_while(is_ahead).count(), bytes)
    }

    pub fn uses_closed_region(&self, leases: &Leases) -> bool {
        self.bounced.uses_closed_region() || leases.any_closed(&self.leases)
    }

    pub fn is_write(&self) -> bool {
        self.requests[0].write
    }

    /// Copies what is bounced: into the block before a write is posted, and out of it after a read has succeeded.
    pub fn poll_copy(&mut self) -> Poll<Result<()>> {
        let direction = if self.is_write() { Direction::FromDevice } else { Direction::ToDevice };
        let Some(block) = &mut self.block else { return Poll::Ready(Ok(())) };
        let result = ready!(block.poll_copy(&mut self.bounced, direction));
        self.bounced.clear();
        Poll::Ready(result)
    }
}

/// Each step gives how many bytes it has taken, or else leaves its answer in `stop`. A `Cut` is too large for
/// registers, and handing one up for each slice cost more than all the rest.
impl ChainBuilder<'_> {
    #[inline(always)]
    pub fn offer(&mut self, job: &Job, slice: Slice) -> Cut {
        let (descriptor, bytes) = (job.descriptor(slice.descriptor), slice.bytes.min(self.slice_max_bytes));
        match &self.last.keyed {
            Some((binding, local, remote))
                if *binding == descriptor.binding
                    && local.holds(descriptor.local, descriptor.length)
                    && remote.holds(descriptor.remote, descriptor.length) =>
            {
                let near = (descriptor.local + slice.offset, local.key);
                Cut::Take(self.append(job.op, near, (descriptor.remote + slice.offset, remote.key), bytes))
            }
            _ => match self.claim_and_add(job, slice.descriptor, slice.offset, bytes) {
                Some(bytes) => Cut::Take(bytes),
                None => self.last.stop.take().expect("a slice that is not taken has an answer"),
            },
        }
    }

    /// Each end is an address and its key.
    #[inline(always)]
    fn append(&mut self, op: Op, near: (u64, u32), far: (u64, u32), bytes: u32) -> u32 {
        match self.chain.requests.last_mut() {
            Some(last)
                if (last.remote_address + u64::from(last.length), last.remote_key) == far
                    && (last.local_address + u64::from(last.length), last.local_key) == near
                    && bytes <= self.slice_max_bytes - last.length
                    && self.last.may_join =>
            {
                last.length += bytes;
            }
            _ => self.chain.requests.push(WorkRequest {
                id: 0,
                write: op == Op::Write,
                local_address: near.0,
                local_key: near.1,
                remote_address: far.0,
                remote_key: far.1,
                length: bytes,
            }),
        }
        (self.last.slices, self.last.may_join) = (self.last.slices + 1, true);
        bytes
    }

    #[inline(never)]
    fn claim_and_add(&mut self, job: &Job, descriptor: u32, offset: u64, bytes: u32) -> Option<u32> {
        self.last.keyed = None;
        let Descriptor { remote: start, length, .. } = *job.descriptor(descriptor);
        let Some(remote) = self.remote.locate(start, length, offset) else {
            return self.stop_at_range(job, None);
        };
        // A key covers one region, so a request ends where a region does on either side.
        let slice =
            Slice { descriptor, offset, bytes: (remote.end - (start + offset)).min(bytes.into()) as u32 };
        let mut claim = None;
        if self.last.claimed != Some(remote.whole.0) {
            claim = match self.remote_binding.claim(remote) {
                Ok(claim) => Some(claim),
                Err(conflict) => return self.stop_at_range(job, Some(conflict)),
            };
            self.last.may_join = false;
        }
        let (place, taken) = (self.last.slices, self.add_request(job, slice, remote));
        match claim {
            Some(claim) if taken.is_some() => {
                self.chain.claims.push((place, claim));
                self.last.claimed = Some(remote.whole.0);
            }
            Some(claim) => self.remote_binding.release(claim, false),
            None => {}
        }
        taken
    }

    #[cold]
    fn stop(&mut self, cut: Cut) -> Option<u32> {
        self.last.stop = Some(cut);
        None
    }

    fn hold(&mut self, wait: Wait) -> Option<u32> {
        self.wait = Some(wait);
        self.stop(Cut::Hold)
    }

    /// For a remote range that is not listed, or with a `conflict`, not in the registration that the job means.
    #[cold]
    fn stop_at_range(&mut self, job: &Job, conflict: Option<Conflict>) -> Option<u32> {
        match conflict {
            // It may be this path's map that is behind.
            _ if self.remote.asked_at < job.submitted => self.hold(Wait::Metadata(job.submitted)),
            None => self.stop(Cut::Refuse(not_listed())),
            Some(Conflict::Open) => self.hold(Wait::Sibling),
            Some(Conflict::Settled) => self.stop(Cut::Refuse(refusal(Verdict::Unregistered))),
        }
    }

    #[inline(always)]
    fn add_request(&mut self, job: &Job, slice: Slice, remote: &RemoteRegion) -> Option<u32> {
        if remote.is_keyless {
            return self.hold(Wait::Stream);
        }
        let descriptor = job.descriptor(slice.descriptor);
        let (address, far) =
            (descriptor.local + slice.offset, (descriptor.remote + slice.offset, remote.key));
        let up_to = |end: u64| (end - address).min(slice.bytes.into()) as u32;
        let region = job.bindings.under(descriptor.binding, address, 1).next();
        let keyed = region.and_then(|region| {
            let table = region.keys.get()?;
            Some((region, table.part_bytes, table.at(address - region.start(), self.nic)?))
        });
        let Some((region, part_bytes, (keys, part_left))) = keyed else {
            // The next region may be of another kind.
            let slice = Slice { bytes: region.map_or(slice.bytes, |region| up_to(region.end())), ..slice };
            return match self.bounce(job, slice, region.and_then(|region| region.spec.device.as_ref())) {
                Ok((address, key, bytes)) => Some(self.append(job.op, (address, key), far, bytes)),
                Err(cut) => self.stop(cut),
            };
        };
        if !self.leases.take(region, &mut self.chain.leases) {
            return self.stop(Cut::Refuse(locally_unregistered()));
        }
        let local = Keyed {
            start: address - (part_bytes - part_left),
            end: address + part_left.min(region.end() - address),
            key: keys.local,
        };
        self.last.keyed = Some((
            descriptor.binding,
            local,
            Keyed { start: remote.start, end: remote.end, key: remote.key },
        ));
        Some(self.append(job.op, (address, local.key), far, up_to(local.end)))
    }

    /// The address, key and length that the NIC is given.
    #[inline(never)]
    fn bounce(
        &mut self,
        job: &Job,
        slice: Slice,
        device: Option<&Arc<dyn Device>>,
    ) -> std::result::Result<(u64, u32, u32), Cut> {
        let chain = &mut self.chain;
        if chain.block.is_none() && self.may_take_block {
            let direction = if job.op == Op::Write { Direction::FromDevice } else { Direction::ToDevice };
            chain.block = match device {
                Some(device) => self.pool.take_for_device(device, direction),
                None => self.pool.take_for_host(),
            }
            .map_err(Cut::Refuse)?;
        }
        let Some(block) = &chain.block else {
            self.wait = Some(Wait::Block);
            return Err(Cut::Hold);
        };
        let bytes = slice.bytes.min(block.capacity() - chain.bounced_bytes);
        if bytes == 0 || device.is_some() && !block.is_staging() {
            return Err(Cut::Full);
        } else if !job.add_local(&mut chain.bounced, 0, Slice { bytes, ..slice }) {
            return Err(Cut::Refuse(locally_unregistered()));
        }
        chain.bounced_bytes += bytes;
        Ok((block.address + u64::from(chain.bounced_bytes - bytes), block.key, bytes))
    }
}
