//! The Weir stream: framed requests and replies over any byte pipe.
//!
//! A connection has one direction of command. The engine that dials is its `initiator`, and the one
//! that accepts is its `target`. It also carries notices, and its end tells that a peer has gone.

mod channel;
pub mod greeting;
pub mod initiator;
mod switchboard;
pub mod target;

use std::io;
use std::os::fd::RawFd;

use super::transfer::LinkKind;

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

    /// Raises edge-triggered events for `handle_event`.
    fn fd(&self) -> RawFd;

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
