//! One burst as a chain of work requests, and what must live until the NIC has retired it.

use std::sync::Arc;
use std::time::Instant;

use super::bounce::{Block, BouncePool};
use super::nic::WorkRequest;
use crate::base::error::Result;
use crate::flow::{Cut, Slice};
use crate::link::aims::{Aims, Conflict};
use crate::link::remote::{RemoteMap, RemoteRegion};
use crate::link::transfer::{Transfer, locally_unregistered, refusal};
use crate::memory::{Chunk, Device, Direction, Lease};
use crate::wire::Op;
use crate::wire::stream::Verdict;

/// A work request's id is its endpoint's attempt above this many bits of sequence number. So it
/// stays unique when a queue-pair number is reused, and is never a pointer.
const SEQUENCE_BITS: u32 = 24;

pub fn request_id(attempt: u64, sequence: u64) -> u64 {
    attempt << SEQUENCE_BITS | sequence & ((1 << SEQUENCE_BITS) - 1)
}

pub fn attempt_of(id: u64) -> u64 {
    id >> SEQUENCE_BITS
}

#[derive(Default)]
pub struct Chain {
    /// One for each slice of the burst.
    pub requests: Vec<WorkRequest>,
    leases: Vec<Lease>,
    /// For each run of requests in one remote registration: where it begins, and where that starts.
    pub claims: Vec<(usize, u64)>,
    pub block: Option<Block>,
    /// The user memory that `block` stands in for.
    bounced: Chunk,
    pub bounced_bytes: u32,
}

/// Decides the slices of one burst.
pub struct ChainBuilder<'a> {
    pub chain: Chain,
    pub nic: usize,
    pub slice_max_bytes: u32,
    pub remote: &'a RemoteMap,
    pub aims: &'a mut Aims,
    pub pool: &'a mut BouncePool,
    pub may_take_block: bool,
    /// Why the job was held, if it was.
    pub wait: Option<Wait>,
}

pub enum Wait {
    /// For a descriptor fetched after this.
    Descriptor(Instant),
    Block,
    /// For another rail to find out which registration the job means.
    Sibling,
    /// To be taken to the Weir stream, because no NIC reaches the remote memory.
    Stream {
        address: u64,
    },
}

impl Chain {
    /// Where in the chain the request `id` is.
    pub fn place_of(&self, id: u64) -> Option<usize> {
        self.requests.iter().rposition(|request| request.id == id)
    }

    pub fn uses_closed_region(&self) -> bool {
        self.bounced.uses_closed_region() || self.leases.iter().any(|lease| lease.region().is_closed())
    }

    /// Before posting: copies what a write bounces into the block.
    pub fn copy_out(&mut self) -> Result<()> {
        if let Some(block) = self.block.as_mut().filter(|_| self.requests[0].write) {
            block.copy(&mut self.bounced, Direction::FromDevice)?;
            self.bounced.clear();
        }
        Ok(())
    }

    /// After success: copies what a read bounced to the user.
    pub fn copy_in(&mut self) -> Result<()> {
        let block = self.block.as_mut().filter(|_| !self.requests[0].write);
        block.map_or(Ok(()), |block| block.copy(&mut self.bounced, Direction::ToDevice))
    }
}

impl ChainBuilder<'_> {
    pub fn offer(&mut self, job: &Transfer, slice: Slice) -> Cut {
        // A key covers one region, so a request ends where a region does on either side.
        let (remote, slice) = match self.remote.place(job, slice) {
            Ok(placed) => placed,
            Err(cut) => {
                self.wait = matches!(cut, Cut::Hold).then_some(Wait::Descriptor(job.submitted));
                return cut;
            }
        };
        if self.chain.claims.last().is_some_and(|&(_, start)| start == remote.whole.0) {
            return self.add_request(job, slice, &remote);
        }
        match self.aims.claim(&remote) {
            Ok(()) => {}
            // It may be this lane's map that is behind.
            Err(_) if self.remote.asked_at < job.submitted => {
                return self.hold(Wait::Descriptor(job.submitted));
            }
            Err(Conflict::Open) => return self.hold(Wait::Sibling),
            Err(Conflict::Settled) => return Cut::Refuse(refusal(Verdict::Unregistered)),
        }
        let (place, cut) = (self.chain.requests.len(), self.add_request(job, slice, &remote));
        match cut {
            Cut::Take(_) => self.chain.claims.push((place, remote.whole.0)),
            _ => self.aims.release(remote.whole.0, false),
        }
        cut
    }

    fn hold(&mut self, wait: Wait) -> Cut {
        self.wait = Some(wait);
        Cut::Hold
    }

    fn add_request(&mut self, job: &Transfer, slice: Slice, remote: &RemoteRegion) -> Cut {
        if remote.is_staged {
            return self.hold(Wait::Stream { address: remote.start });
        }
        let remote_address = job.descriptor(slice.descriptor).remote + slice.offset;
        let bytes = slice.bytes.min(self.slice_max_bytes);
        let (local_address, local_key, length) = match self.local_side(job, Slice { bytes, ..slice }) {
            Ok(local) => local,
            Err(cut) => return cut,
        };
        let (write, remote_key) = (job.op == Op::Write, remote.key);
        self.chain.requests.push(WorkRequest {
            id: 0,
            write,
            local_address,
            local_key,
            remote_address,
            remote_key,
            length,
        });
        Cut::Take(length)
    }

    /// The address, key and length that the NIC is given.
    fn local_side(&mut self, job: &Transfer, slice: Slice) -> std::result::Result<(u64, u32, u32), Cut> {
        let descriptor = job.descriptor(slice.descriptor);
        let address = descriptor.local + slice.offset;
        let region = job.bindings.under(descriptor.binding, address, 1).next();
        let Some((region, keys)) = region.and_then(|region| Some((region, region.keys.get()?))) else {
            // The next region may be of another kind.
            let bytes =
                region.map_or(slice.bytes, |region| (region.end() - address).min(slice.bytes.into()) as u32);
            return self.bounce(
                job,
                Slice { bytes, ..slice },
                region.and_then(|region| region.spec.device.as_ref()),
            );
        };
        if !self.chain.leases.last().is_some_and(|lease| Arc::ptr_eq(lease.region(), region)) {
            self.chain.leases.push(region.lease().ok_or_else(|| Cut::Refuse(locally_unregistered()))?);
        }
        let (keys, part_bytes) = keys.at(address - region.start());
        Ok((
            address,
            keys[self.nic].local,
            (region.end() - address).min(part_bytes).min(slice.bytes.into()) as u32,
        ))
    }

    fn bounce(
        &mut self,
        job: &Transfer,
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
