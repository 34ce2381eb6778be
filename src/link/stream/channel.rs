//! Frames over a pipe. Headers go through small buffers, and payload straight to and from a chunk.

use std::io;

use super::{Needs, Pipe, TURN_BYTES};
use crate::base::error::{Error, Result, error};
use crate::base::sys::vector;
use crate::memory::Chunk;
use crate::wire::stream::{HEADER_BYTES, Header};

/// Read past what is needed, so that a small frame and its payload take one call.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// Frames with no payload gather up to here, and then leave in one call.
const HEADS_MAX_BYTES: usize = 32 << 10;

pub struct Channel {
    pub pipe: Box<dyn Pipe>,
    /// Whole frames to send, of which only the last may have a payload: `outgoing`.
    pub heads: Vec<u8>,
    heads_sent: usize,
    pub outgoing: Chunk,
    ahead: Vec<u8>,
    unread: std::ops::Range<usize>,
    pub incoming: Chunk,
    /// In this turn.
    sent_bytes: usize,
    received_bytes: usize,
}

fn broken(failure: io::Error) -> Error {
    match failure.kind() {
        io::ErrorKind::InvalidData => error!(Protocol, "{failure}"),
        _ => error!(PeerLost, "the connection broke: {failure}"),
    }
}

impl Channel {
    pub fn new(pipe: Box<dyn Pipe>) -> Self {
        let (heads, outgoing, incoming) = Default::default();
        let ahead = vec![0; READ_AHEAD_BYTES];
        Self {
            pipe,
            heads,
            heads_sent: 0,
            outgoing,
            ahead,
            unread: 0..0,
            incoming,
            sent_bytes: 0,
            received_bytes: 0,
        }
    }

    /// Gives whether anything moved since the last call, and renews the turn's allowance.
    pub fn end_turn(&mut self) -> bool {
        std::mem::take(&mut self.sent_bytes) + std::mem::take(&mut self.received_bytes) > 0
    }

    /// Whether another frame may be put into `heads` and `outgoing`.
    pub fn takes_frames(&self) -> bool {
        self.outgoing.remaining() == 0 && self.heads.len() < HEADS_MAX_BYTES && self.sent_bytes < TURN_BYTES
    }

    fn is_flushed(&self) -> bool {
        self.heads.is_empty() && self.outgoing.remaining() == 0
    }

    /// Sends as much as the pipe takes.
    pub fn flush(&mut self) -> Result<()> {
        while !self.is_flushed() && self.pipe.has_room() {
            let heads = &self.heads[self.heads_sent..];
            let mut vectors = vec![vector(heads.as_ptr(), heads.len())];
            self.outgoing.vectors(&mut vectors);
            // SAFETY: the vectors are `heads` and the chunk's, and neither changes before the call returns.
            let sent = unsafe { self.pipe.send(&vectors) }.map_err(broken)?;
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

    /// The next frame's header and body, once both are here. Its payload must then go to `incoming`.
    pub fn next_frame(&mut self) -> Result<Option<(Header, &[u8])>> {
        loop {
            let header = self.ahead[self.unread.clone()].first_chunk().map(Header::decode).transpose()?;
            let needed = HEADER_BYTES + header.map_or(0, |header| header.body_bytes);
            if let Some(header) = header.filter(|_| needed <= self.unread.len()) {
                let start = self.unread.start;
                self.unread.start += needed;
                return Ok(Some((header, &self.ahead[start + HEADER_BYTES..start + needed])));
            } else if !self.may_receive() {
                return Ok(None);
            }
            self.ahead.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.ahead.resize(needed.max(READ_AHEAD_BYTES), 0);
            self.ahead.shrink_to(READ_AHEAD_BYTES);
            let room = &mut self.ahead[self.unread.end..];
            // SAFETY: the one vector is `room`.
            let received =
                unsafe { self.pipe.receive(&[vector(room.as_mut_ptr(), room.len())]) }.map_err(broken)?;
            self.unread.end += received;
            self.received_bytes += received;
        }
    }

    /// Fills `incoming`, and gives whether it is full.
    pub fn receive_payload(&mut self) -> Result<bool> {
        self.unread.start += self.incoming.fill(&self.ahead[self.unread.clone()]);
        while self.incoming.remaining() > 0 && self.may_receive() {
            let mut vectors = Vec::new();
            if self.incoming.vectors(&mut vectors) {
                vectors.push(vector(self.ahead.as_mut_ptr(), READ_AHEAD_BYTES));
            }
            // SAFETY: the vectors are the chunk's and `ahead`, and neither changes before the call returns.
            let received = unsafe { self.pipe.receive(&vectors) }.map_err(broken)?;
            let of_payload = received.min(self.incoming.remaining());
            self.incoming.advance(of_payload);
            self.unread = 0..received - of_payload;
            self.received_bytes += received;
        }
        Ok(self.incoming.remaining() == 0)
    }

    /// Arms the wake-ups, and gives whether there is indeed nothing to do until one comes.
    pub fn rest(&mut self, wants_data: bool) -> bool {
        let needs = Needs { data: wants_data, room: !self.is_flushed() };
        self.pipe.arm(needs);
        !(needs.data && self.pipe.has_data() || needs.room && self.pipe.has_room())
    }
}
