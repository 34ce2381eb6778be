//! Frames over a pipe. Headers go through small buffers, and payload straight to and from a chunk.

use std::io;

use super::{Needs, Pipe, TURN_BYTES};
use crate::base::error::{Error, Result, error};
use crate::base::sys::vector;
use crate::memory::{Chunk, StagingHandle};
use crate::wire::Op;

/// Read past what is needed, so that a small frame and its payload take one call.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// The same where a call costs less than copying the payload twice.
const READ_AHEAD_IN_MEMORY_BYTES: usize = 128;
/// Frames with no payload gather up to here, and then leave in one call.
const HEADS_MAX_BYTES: usize = 32 << 10;

pub struct Channel {
    pub pipe: Box<dyn Pipe>,
    /// Whole frames to send, of which only the last may have a payload: `outgoing`.
    pub heads: Vec<u8>,
    heads_sent: usize,
    pub outgoing: Chunk,
    ahead: Vec<u8>,
    ahead_bytes: usize,
    unread: std::ops::Range<usize>,
    pub incoming: Chunk,
    vectors: Vectors,
    pub staging_handle: StagingHandle,
    /// Its peer has sat on staging blocks that others need, so the next `flush` ends the connection.
    pub evicted: bool,
    /// The kernel could not reach the user memory of `outgoing`, for a write, or of `incoming`.
    fault: Option<Op>,
    /// In this turn.
    sent_bytes: usize,
    received_bytes: usize,
}

/// Room for the vectors of one call.
#[derive(Default)]
struct Vectors(Vec<libc::iovec>);

// SAFETY: what one call has put there is never looked at again.
unsafe impl Send for Vectors {}

impl Vectors {
    fn begin(&mut self) -> &mut Vec<libc::iovec> {
        self.0.clear();
        &mut self.0
    }
}

fn broken(failure: io::Error) -> Error {
    match failure.kind() {
        io::ErrorKind::InvalidData => error!(Protocol, "{failure}"),
        io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => {
            error!(Timeout, "the connection is cut off: {failure}")
        }
        _ => error!(PeerLost, "the connection broke: {failure}"),
    }
}

fn blame(fault: &mut Option<Op>, op: Op, failure: io::Error) -> Error {
    *fault = (failure.raw_os_error() == Some(libc::EFAULT)).then_some(op);
    broken(failure)
}

impl Channel {
    pub fn new(pipe: Box<dyn Pipe>, staging_handle: StagingHandle) -> Self {
        let (heads, outgoing, incoming) = Default::default();
        let ahead_bytes = if pipe.is_in_memory() { READ_AHEAD_IN_MEMORY_BYTES } else { READ_AHEAD_BYTES };
        Self {
            pipe,
            heads,
            heads_sent: 0,
            outgoing,
            ahead: vec![0; ahead_bytes],
            ahead_bytes,
            unread: 0..0,
            incoming,
            vectors: Vectors::default(),
            staging_handle,
            evicted: false,
            fault: None,
            sent_bytes: 0,
            received_bytes: 0,
        }
    }

    /// Gives whether anything moved since the last call, and renews the turn's allowance.
    pub fn end_turn(&mut self) -> bool {
        std::mem::take(&mut self.sent_bytes) + std::mem::take(&mut self.received_bytes) > 0
    }

    /// Which of the `awaited` bursts has memory that the kernel could not reach, if one has.
    pub fn faulty_burst(&self, awaited: usize) -> Option<usize> {
        self.fault.map(|op| if op == Op::Write { awaited - 1 } else { 0 })
    }

    /// Whether another frame may be put into `heads` and `outgoing`.
    pub fn takes_frames(&self) -> bool {
        self.outgoing.remaining() == 0 && self.heads.len() < HEADS_MAX_BYTES && self.sent_bytes < TURN_BYTES
    }

    /// Hashes `outgoing` in place of sending it. That uses up the turn's allowance as sending would.
    pub fn hash_outgoing(&mut self, lengths: impl Iterator<Item = u32>) -> Vec<u64> {
        self.sent_bytes += self.outgoing.remaining();
        let hashes = self.outgoing.hashes(lengths);
        self.outgoing.clear();
        hashes
    }

    pub fn is_flushed(&self) -> bool {
        self.heads.is_empty() && self.outgoing.remaining() == 0
    }

    /// Whether it holds a staging block that only its peer can free.
    pub fn holds_block_for_peer(&self) -> bool {
        let incoming = &self.incoming;
        self.staging_handle.has_stages()
            && (!self.is_flushed() || incoming.remaining() > 0 && !incoming.awaits_staging())
    }

    /// Sends as much as the pipe takes.
    pub fn flush(&mut self) -> Result<()> {
        if self.evicted {
            return Err(error!(Timeout, "it stalled while others waited for staging (WEIR_STAGING_MIB)"));
        }
        while !self.is_flushed() && self.pipe.has_room() {
            let heads = &self.heads[self.heads_sent..];
            let vectors = self.vectors.begin();
            vectors.push(vector(heads.as_ptr(), heads.len()));
            self.outgoing.vectors(vectors);
            // SAFETY: the vectors are `heads` and the chunk's, and neither changes before the call returns.
            let sent = unsafe { self.pipe.send(vectors) }
                .map_err(|failure| blame(&mut self.fault, Op::Write, failure))?;
            let of_heads = sent.min(heads.len());
            self.heads_sent += of_heads;
            self.outgoing.advance(sent - of_heads);
            self.sent_bytes += sent;
            if self.heads_sent == self.heads.len() {
                self.heads.clear();
                self.heads.shrink_to(2 * HEADS_MAX_BYTES);
                self.heads_sent = 0;
            }
        }
        if self.outgoing.remaining() == 0 {
            self.outgoing.clear();
        }
        Ok(())
    }

    fn may_receive(&self) -> bool {
        self.received_bytes < TURN_BYTES && self.pipe.has_data()
    }

    /// Gives whether `bytes` bytes have been read ahead.
    fn read_ahead(&mut self, bytes: usize) -> io::Result<bool> {
        while self.unread.len() < bytes && self.may_receive() {
            self.ahead.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.ahead.resize(bytes.max(self.ahead_bytes), 0);
            self.ahead.shrink_to(READ_AHEAD_BYTES);
            let room = &mut self.ahead[self.unread.end..];
            // SAFETY: the one vector is `room`.
            let received = unsafe { self.pipe.receive(&[vector(room.as_mut_ptr(), room.len())]) }?;
            self.unread.end += received;
            self.received_bytes += received;
        }
        Ok(self.unread.len() >= bytes)
    }

    /// The next `bytes` bytes, once they are all here.
    pub fn peek(&mut self, bytes: usize) -> Result<Option<&[u8]>> {
        Ok(self.read_ahead(bytes).map_err(broken)?.then(|| &self.ahead[self.unread.start..][..bytes]))
    }

    /// As `peek`, but moves past them.
    pub fn take(&mut self, bytes: usize) -> Result<Option<&[u8]>> {
        if !self.read_ahead(bytes).map_err(broken)? {
            return Ok(None);
        }
        self.unread.start += bytes;
        Ok(Some(&self.ahead[self.unread.start - bytes..self.unread.start]))
    }

    /// Where no byte is due: whether the peer has closed its end in good order.
    pub fn has_ended(&mut self) -> Result<bool> {
        match self.read_ahead(1) {
            Ok(true) => Err(error!(Protocol, "it sent bytes that answer no request")),
            Ok(false) => Ok(false),
            Err(failure) if failure.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
            Err(failure) => Err(broken(failure)),
        }
    }

    /// Fills `incoming`, and gives whether it is full.
    pub fn receive_payload(&mut self) -> Result<bool> {
        if !self.incoming.make_room(&self.staging_handle) {
            return Ok(false);
        }
        self.unread.start += self.incoming.fill(&self.ahead[self.unread.clone()]);
        while self.incoming.remaining() > 0 && self.may_receive() {
            let vectors = self.vectors.begin();
            if self.incoming.vectors(vectors) {
                vectors.push(vector(self.ahead.as_mut_ptr(), self.ahead_bytes));
            }
            // SAFETY: the vectors are the chunk's and `ahead`, and neither changes before the call returns.
            let received = unsafe { self.pipe.receive(vectors) }
                .map_err(|failure| blame(&mut self.fault, Op::Read, failure))?;
            let of_payload = received.min(self.incoming.remaining());
            self.incoming.advance(of_payload);
            self.unread = 0..received - of_payload;
            self.received_bytes += received;
        }
        Ok(self.incoming.remaining() == 0)
    }

    /// Arms the wake-ups, and gives whether there is indeed nothing to do until one comes.
    pub fn rest(&mut self, wants_data: bool) -> bool {
        let needs = Needs { data: wants_data && !self.incoming.awaits_staging(), room: !self.is_flushed() };
        self.pipe.arm(needs);
        !(needs.data && self.pipe.has_data() || needs.room && self.pipe.has_room())
    }
}
