//! Byte pipes, and what every protocol over them needs: buffers, wake-ups and cutting in.

pub mod channel;
pub mod cursor;
pub mod lines;
pub mod loading;
pub mod poller;
mod withdrawal;

use std::io;
use std::os::fd::RawFd;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use withdrawal::{abandon, discard_unwanted};

use super::gpu_ring::RingEnd;
use crate::base::metrics::LinkKind;
use crate::base::sys;
use crate::flow::Limits;
use crate::memory::BLOCK_BYTES;

pub const LIMITS: Limits = Limits {
    // Connections share no queue, so the pool only has to hold every path's share.
    pool_slices: u32::MAX,
    path_slices: 4096,
    // Fills 4 GB/s at a round trip of 2 ms, and holds a small transfer up for about as long.
    path_bytes: 8 << 20,
    burst_slices: 256,
    // So that a device copies a whole block at a time.
    burst_bytes: BLOCK_BYTES as u32,
};

/// Chunks of one connection and direction that a device works on while another is on the wire.
pub const STAGED_AHEAD: usize = 3;

/// That one worker serves.
pub const CONNECTIONS_MAX: usize = 65_536;

/// Over all paths, in one turn.
pub const TURN_BURSTS: usize = 32;

/// What one connection may move in one turn, which bounds how long a worker's lock is held.
const TURN_BYTES: usize = 1 << 20;

/// What a connection that is about to sleep is waiting for.
#[derive(Clone, Copy)]
pub struct Needs {
    pub data: bool,
    pub room: bool,
}

/// An ordered byte stream that never blocks.
pub trait Pipe: Send {
    fn kind(&self) -> LinkKind;

    /// The socket.
    fn fd(&self) -> RawFd;

    /// The RDMA device that carries its bytes.
    fn nic(&self) -> Option<&str> {
        None
    }

    /// If payload may pass it by, from GPU to GPU.
    fn gpu_ring(&self) -> Option<&RingEnd> {
        None
    }

    /// A pipe that cannot pass fds drops it.
    fn add_gpu_ring(&mut self, _end: RingEnd) {}

    /// The clock of its connection. A simulated pipe keeps its own time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Sends the answer to a hello, ahead of all frames. Gives how many bytes were taken.
    fn send_greeting(&mut self, bytes: &[u8]) -> io::Result<usize> {
        sys::send(self.fd(), bytes, None)
    }

    /// One that has no event fds calls `waker` instead.
    fn wake_with(&mut self, _waker: &Waker) {}

    /// With nothing queued.
    fn round_trip(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether it moves bytes, and knows of them, without a system call.
    fn is_in_memory(&self) -> bool {
        false
    }

    /// More will follow the next `send` at once.
    fn expect_more(&mut self) {}

    /// They raise edge-triggered events for `handle_event`.
    fn event_fds(&self) -> Vec<RawFd> {
        vec![self.fd()]
    }

    /// Gives how many bytes were taken; 0 if there is no room. Keeps no hold on the memory.
    ///
    /// # Safety
    /// Every vector is readable.
    unsafe fn send(&mut self, vectors: &[libc::iovec]) -> io::Result<usize>;

    /// Gives how many bytes came; 0 if there are none. The end of the stream is an error.
    ///
    /// # Safety
    /// Every vector is writable.
    unsafe fn receive(&mut self, vectors: &[libc::iovec]) -> io::Result<usize>;

    fn handle_event(&mut self, event: &mio::event::Event);

    /// Whether `receive` is worth calling.
    fn has_data(&self) -> bool;

    /// Whether `send` is worth calling.
    fn has_room(&self) -> bool;

    /// After this, a need that is not met at once raises an event when it is.
    fn arm(&mut self, needs: Needs);
}
