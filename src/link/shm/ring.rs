//! Two byte rings, one each way. The layout is part of the protocol: see `docs/stream-protocol.md`.
//!
//! The peer can write anything anywhere in the memory. So each side keeps its own counts to itself,
//! checks the peer's as it reads them, and only ever copies ring bytes, never interprets them in place.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Instant;

use super::copy::{self, Stores};
use super::mapping::Mapping;
use super::trial::Trial;
use crate::base::prefetch;
use crate::link::pipe::Needs;

const CONTROL_BYTES: usize = 4096;
const RING_BYTES: usize = 1 << 20;
pub const MEMORY_BYTES: usize = CONTROL_BYTES + 2 * RING_BYTES;

/// A count is published after this many bytes, so that the two sides copy at the same time.
const STRIDE_BYTES: usize = 64 << 10;

/// A call with fewer bytes is about latency, and is better off in the cache.
const BULK_BYTES: usize = 32 << 10;
/// How far ahead a bulk copy fetches.
const PIECE_BYTES: usize = 4096;

const WAKE_ON_DATA: u64 = 1;
const WAKE_ON_ROOM: u64 = 2;

#[derive(Clone, Copy)]
pub enum Side {
    Initiator,
    Target,
}

/// Each side has one of each, 128 bytes apart so that they share no cache line.
#[derive(Clone, Copy)]
enum Word {
    Sent,
    Received,
    Wake,
}

pub struct Rings {
    memory: Mapping,
    own: usize,
    peer: usize,
    sent: u64,
    received: u64,
    /// The peer's `Received`, as last seen. Reading it costs a cache miss, so that waits until room is short.
    taken: Cell<u64>,
    trial: Trial,
}

fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer wrote an impossible count into the shared ring")
}

impl Rings {
    pub fn map(memory: &OwnedFd, side: Side) -> io::Result<Self> {
        let own = side as usize;
        let memory = Mapping::new(memory, MEMORY_BYTES)?;
        Ok(Self {
            memory,
            own,
            peer: 1 - own,
            sent: 0,
            received: 0,
            taken: Cell::new(0),
            trial: Trial::default(),
        })
    }

    fn word(&self, side: usize, word: Word) -> &AtomicU64 {
        // SAFETY: the offset is aligned and inside the control page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.memory.at(side * 512 + word as usize * 128).cast()) }
    }

    /// Acquire, so that the peer's bytes are there to read.
    fn data(&self) -> u64 {
        self.word(self.peer, Word::Sent).load(Acquire).wrapping_sub(self.received)
    }

    /// Acquire, so that the peer has finished reading what is overwritten next.
    fn unread(&self) -> u64 {
        if self.sent.wrapping_sub(self.taken.get()) > (RING_BYTES - STRIDE_BYTES) as u64 {
            self.taken.set(self.word(self.peer, Word::Received).load(Acquire));
        }
        self.sent.wrapping_sub(self.taken.get())
    }

    pub fn has_data(&self) -> bool {
        self.data() != 0
    }

    pub fn has_room(&self) -> bool {
        self.unread() != RING_BYTES as u64
    }

    /// Asks to be woken. Look at the rings once more afterwards.
    pub fn arm(&self, needs: Needs) {
        let reasons = u64::from(needs.data) * WAKE_ON_DATA + u64::from(needs.room) * WAKE_ON_ROOM;
        self.word(self.own, Word::Wake).store(reasons, Relaxed);
        // With the fence in `publish`: either the peer sees this request, or we see its count.
        fence(SeqCst);
    }

    fn publish(&self, word: Word, count: u64, reason: u64, wake: &impl Fn()) {
        self.word(self.own, word).store(count, Release);
        fence(SeqCst);
        let wanted = self.word(self.peer, Word::Wake);
        if wanted.load(Relaxed) & reason != 0 && wanted.swap(0, Relaxed) != 0 {
            wake();
        }
    }

    /// # Safety
    /// Every vector is readable.
    pub unsafe fn send(&mut self, vectors: &[libc::iovec], wake: impl Fn()) -> io::Result<usize> {
        let mut cursor = Cursor::new(vectors);
        let before = self.sent;
        while !cursor.vectors.is_empty() {
            let room = (RING_BYTES as u64).checked_sub(self.unread()).ok_or_else(corrupt)?;
            let bulk = (cursor.bytes >= BULK_BYTES).then(|| self.trial.stores());
            let began = bulk.filter(|_| copy::can_stream()).map(|_| Instant::now());
            // SAFETY: the caller vouches for the vectors.
            let bytes = unsafe { self.stride(self.own, self.sent, room, &mut cursor, bulk) };
            if bytes == 0 {
                break;
            } else if let Some(began) = began.filter(|_| bytes >= BULK_BYTES as u64) {
                self.trial.count(bytes, began.elapsed());
            }
            self.sent += bytes;
            self.publish(Word::Sent, self.sent, WAKE_ON_DATA, &wake);
        }
        Ok((self.sent - before) as usize)
    }

    /// # Safety
    /// Every vector is writable.
    pub unsafe fn receive(&mut self, vectors: &[libc::iovec], wake: impl Fn()) -> io::Result<usize> {
        let mut cursor = Cursor::new(vectors);
        let before = self.received;
        while !cursor.vectors.is_empty() {
            let data = Some(self.data()).filter(|&data| data <= RING_BYTES as u64).ok_or_else(corrupt)?;
            if cursor.bytes < PIECE_BYTES && self.received == before {
                self.fetch_ahead(data);
            }
            // Its owner will not read so much before it has left the cache.
            let bulk = (cursor.bytes >= BULK_BYTES).then_some(Stores::Streamed);
            // SAFETY: the caller vouches for the vectors.
            match unsafe { self.stride(self.peer, self.received, data, &mut cursor, bulk) } {
                0 => break,
                bytes => self.received += bytes,
            }
            self.publish(Word::Received, self.received, WAKE_ON_ROOM, &wake);
        }
        Ok((self.received - before) as usize)
    }

    /// A small read is a frame's header. Its payload can cross from the other core while that is looked at.
    fn fetch_ahead(&self, data: u64) {
        let position = self.received as usize % RING_BYTES;
        let start = self.memory.at(CONTROL_BYTES + self.peer * RING_BYTES + position);
        prefetch::lines(start, (data as usize).min(RING_BYTES - position));
    }

    /// Copies up to one stride into this side's ring or out of the peer's, from `count` on.
    ///
    /// # Safety
    /// The cursor's vectors are readable or writable, to match.
    unsafe fn stride(
        &self,
        sender: usize,
        count: u64,
        limit: u64,
        cursor: &mut Cursor<'_>,
        bulk: Option<Stores>,
    ) -> u64 {
        let position = count as usize % RING_BYTES;
        let start = self.memory.at(CONTROL_BYTES + sender * RING_BYTES + position);
        let limit = (limit as usize).min(STRIDE_BYTES).min(RING_BYTES - position);
        prefetch::pages(cursor.ranges(), limit);
        let mut done = 0;
        while let Some((user, bytes)) = cursor.take((limit - done).min(PIECE_BYTES)) {
            let ring = start.wrapping_add(done);
            done += bytes;
            let (from, to, next) = if sender == self.own {
                (user, ring, cursor.next())
            } else {
                (ring, user, start.wrapping_add(done))
            };
            // SAFETY: `limit` keeps the piece inside the ring, and the cursor keeps it inside a vector.
            unsafe {
                match bulk {
                    Some(stores) => copy::bulk(from, to, bytes, next, stores),
                    None => to.copy_from_nonoverlapping(from, bytes),
                }
            }
        }
        copy::finish();
        done as u64
    }
}

/// The part of some vectors that has yet to be copied.
struct Cursor<'a> {
    vectors: &'a [libc::iovec],
    skip: usize,
    /// Of all the vectors, copied or not.
    bytes: usize,
}

impl<'a> Cursor<'a> {
    fn new(vectors: &'a [libc::iovec]) -> Self {
        Self { vectors, skip: 0, bytes: vectors.iter().map(|vector| vector.iov_len).sum() }
    }

    fn next(&self) -> *mut u8 {
        self.vectors
            .first()
            .map_or(std::ptr::null_mut(), |first| first.iov_base.cast::<u8>().wrapping_add(self.skip))
    }

    fn ranges(&self) -> impl Iterator<Item = (*const u8, usize)> {
        let mut skip = self.skip;
        self.vectors.iter().map(move |vector| {
            let skip = std::mem::take(&mut skip);
            (vector.iov_base.cast_const().cast::<u8>().wrapping_add(skip), vector.iov_len - skip)
        })
    }

    fn take(&mut self, limit: usize) -> Option<(*mut u8, usize)> {
        let (first, rest) = self.vectors.split_first().filter(|_| limit > 0)?;
        let piece = (self.next(), limit.min(first.iov_len - self.skip));
        self.skip += piece.1;
        if self.skip == first.iov_len {
            (self.vectors, self.skip) = (rest, 0);
        }
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::sys::vector;

    fn pair() -> (Rings, Rings) {
        let memory = crate::link::shm::create_memory().unwrap();
        (Rings::map(&memory, Side::Initiator).unwrap(), Rings::map(&memory, Side::Target).unwrap())
    }

    fn send(rings: &mut Rings, bytes: &[u8], wake: impl Fn()) -> io::Result<usize> {
        // SAFETY: the vector is `bytes`.
        unsafe { rings.send(&[vector(bytes.as_ptr(), bytes.len())], wake) }
    }

    fn receive(rings: &mut Rings, bytes: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the vector is `bytes`.
        unsafe { rings.receive(&[vector(bytes.as_mut_ptr(), bytes.len())], || ()) }
    }

    #[test]
    fn bytes_survive_a_full_ring_and_its_seam() {
        let (mut sender, mut receiver) = pair();
        let bytes: Vec<u8> = (0..3 * RING_BYTES + 17).map(|n| (n % 251) as u8).collect();
        let mut arrived = vec![0; bytes.len()];
        let (mut sent, mut received) = (send(&mut sender, &bytes, || ()).unwrap(), 0);
        assert!(sent == RING_BYTES && !sender.has_room());
        while received < bytes.len() {
            received +=
                receive(&mut receiver, &mut arrived[received..bytes.len().min(received + 99_991)]).unwrap();
            sent += send(&mut sender, &bytes[sent..], || ()).unwrap();
        }
        assert!(arrived == bytes);
    }

    #[test]
    fn only_a_side_that_asked_is_woken_and_only_once() {
        let (mut sender, receiver) = pair();
        let wakes = Cell::new(0);
        let mut send_one =
            || send(&mut sender, &[1], || wakes.set(wakes.get() + 1)).map(|_| wakes.get()).unwrap();
        assert_eq!(send_one(), 0);
        receiver.arm(Needs { data: true, room: false });
        assert_eq!((send_one(), send_one()), (1, 1));
    }

    #[test]
    fn impossible_counts_from_the_peer_are_errors() {
        for lie in [RING_BYTES as u64 + 1, u64::MAX - RING_BYTES as u64] {
            let (mut honest, liar) = pair();
            liar.word(liar.own, Word::Sent).store(lie, Release);
            assert!(receive(&mut honest, &mut [0; 8]).is_err());
            // The sender looks at the peer's count only once it needs the room.
            liar.word(liar.own, Word::Received).store(lie + RING_BYTES as u64, Release);
            assert!(send(&mut honest, &vec![0; 2 * RING_BYTES], || ()).is_err());
        }
    }
}
