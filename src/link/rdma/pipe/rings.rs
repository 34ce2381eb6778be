//! One side's two registered rings, and the queue pair that READs the other side's into one of them.
//!
//! It has a completion queue to itself, as deep as all that it ever has posted.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::base::error::{Result, error};
use crate::base::sys;
use crate::link::rdma::nic::{
    Completion, CompletionQueue, Event, FarEnd, FirstPackets, MemoryRegion, Nic, Status, WorkRequest,
};
use crate::wire::metadata::{decode_gid, encode_gid};
use crate::wire::stream::{RING_BYTES, RingOffer};

/// The most that one READ covers, so that the copies at both ends overlap with the NIC.
pub const STRIDE_BYTES: u64 = 256 << 10;
const READS_MAX: u32 = 8;

pub struct Rings {
    // First, so that the NIC stops before the memory is freed.
    cq: Box<dyn CompletionQueue>,
    pub nic: String,
    qp: u32,
    /// At random, so that a new QP with an old one's number ignores the old sender.
    psn: u32,
    /// As the device granted, for both queues.
    reads_max: usize,
    pub outgoing: Ring,
    pub incoming: Ring,
    /// The address and the key of the peer's `outgoing`.
    far: (u64, u32),
    /// Where each posted READ ends in the peer's byte stream. That is also its id.
    reads: VecDeque<u64>,
    /// How much of that stream has reached `incoming`.
    pub fetched: u64,
    _counted: Arc<()>,
}

pub struct Ring {
    mr: Box<dyn MemoryRegion>,
    address: u64,
    _memory: Vec<u8>,
}

impl Ring {
    fn new(nic: &dyn Nic, remote: bool) -> Result<Self> {
        let mut memory = vec![0; RING_BYTES as usize];
        let address = memory.as_mut_ptr() as u64;
        // SAFETY: the ring owns the memory for longer than the MR.
        Ok(Self { mr: unsafe { nic.pin(address, RING_BYTES, remote) }?, address, _memory: memory })
    }

    /// Calls `copy(other, ring, bytes)` along `vectors`, from `position` on and for at most `limit` bytes.
    pub fn walk(
        &self,
        position: u64,
        limit: u64,
        vectors: &[libc::iovec],
        mut copy: impl FnMut(*mut u8, *mut u8, usize),
    ) -> u64 {
        let mut done = 0;
        for vector in vectors {
            let mut within = 0;
            while within < vector.iov_len && done < limit {
                let at = (position + done) % RING_BYTES;
                let bytes = (vector.iov_len - within).min((RING_BYTES - at).min(limit - done) as usize);
                copy(
                    vector.iov_base.cast::<u8>().wrapping_add(within),
                    (self.address + at) as *mut u8,
                    bytes,
                );
                (within, done) = (within + bytes, done + bytes as u64);
            }
        }
        done
    }
}

impl Rings {
    /// `nic` is one from `Nic::apart`. A ring may get both the address and the key of a region that has gone, so in
    /// the regions' domain a peer's stale write could reach it. `far_nic` names the peer's NIC at the other end.
    pub fn open(nic: &dyn Nic, far_nic: &str, _counted: Arc<()>) -> Result<(Self, RingOffer)> {
        let (outgoing, incoming) = (Ring::new(nic, true)?, Ring::new(nic, false)?);
        let cq = nic.open_cq(READS_MAX)?;
        let qp = cq.qps().create_qp(READS_MAX)?;
        let info = nic.info();
        let offer = RingOffer {
            nic: info.name.clone(),
            far_nic: far_nic.into(),
            gid: encode_gid(&info.gid),
            lid: info.lid,
            mtu: info.mtu_bytes,
            pair: qp.number,
            psn: sys::random() as u32 >> 8,
            address: outgoing.address,
            key: outgoing.mr.remote_key(),
        };
        let reads_max = READS_MAX.min(qp.depth).min(cq.depth()) as usize;
        let (far, reads, fetched) = Default::default();
        Ok((
            Self {
                cq,
                nic: info.name.clone(),
                qp: qp.number,
                psn: offer.psn,
                reads_max,
                outgoing,
                incoming,
                far,
                reads,
                fetched,
                _counted,
            },
            offer,
        ))
    }

    pub fn connect(&mut self, far: &RingOffer) -> Result<()> {
        let gid = decode_gid(&far.gid).filter(|_| far.address.checked_add(RING_BYTES).is_some());
        let gid = gid.ok_or_else(|| error!(Protocol, "it offered a ring with a bad GID or address"))?;
        self.far = (far.address, far.key);
        self.cq.qps().connect(
            self.qp,
            &FarEnd {
                gid,
                lid: far.lid,
                number: far.pair,
                mtu_bytes: far.mtu,
                first_packets: FirstPackets { sent: self.psn, received: far.psn },
                place: 0,
            },
        )
    }

    pub fn wake_fds(&self) -> Vec<RawFd> {
        self.cq.wake_fds()
    }

    /// Takes the wake-up that has come, and asks for the next. `fetch` must follow.
    pub fn arm(&mut self) -> Result<()> {
        let mut events = Vec::new();
        self.cq.take_events(&mut events);
        if events.contains(&Event::DeviceFailed) {
            return Err(error!(Device, "{} has failed; see the kernel log", self.nic));
        }
        self.cq.arm()
    }

    /// Reaps READs, and posts more for the peer's bytes up to `end`, for which `incoming` has room.
    pub fn fetch(&mut self, end: u64) -> Result<()> {
        let mut completions = Vec::new();
        if !self.reads.is_empty() {
            self.cq.poll(&mut completions)?;
        }
        for Completion { id, status } in completions {
            if status != Status::Success || self.reads.pop_front() != Some(id) {
                return Err(error!(Device, "an RDMA READ of its ring failed ({status:?}); check the link"));
            }
            self.fetched = id;
        }
        loop {
            let start = self.reads.back().copied().unwrap_or(self.fetched);
            let at = start % RING_BYTES;
            let length = (end - start).min(STRIDE_BYTES).min(RING_BYTES - at);
            if length == 0 || self.reads.len() == self.reads_max {
                return Ok(());
            }
            let request = WorkRequest {
                id: start + length,
                write: false,
                local_address: self.incoming.address + at,
                local_key: self.incoming.mr.local_key(),
                remote_address: self.far.0 + at,
                remote_key: self.far.1,
                length: length as u32,
            };
            // SAFETY: the range lies in the ring, which outlives the QP.
            unsafe { self.cq.post(self.qp, &[request]) }.map_err(|partial| partial.error)?;
            self.reads.push_back(request.id);
        }
    }
}
