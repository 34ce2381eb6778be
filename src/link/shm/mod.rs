//! A pair of rings in shared memory as a pipe for the Weir stream.
//!
//! Each process copies only between its own memory and the ring, so a frozen peer holds nothing up
//! and no ptrace right is needed. A Unix socket carries the memory, the wake-ups and the hang-up.

mod mapping;
mod ring;
mod trial;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use super::gpu_ring::RingEnd;
use super::pipe::{Needs, Pipe};
use crate::base::metrics::LinkKind;
use crate::base::sys::{self, Socket};
use crate::wire::Identity;
use ring::{Rings, Side};

pub struct ShmPipe {
    socket: Socket,
    rings: Rings,
    hung_up: bool,
    gpu_ring: Option<RingEnd>,
}

pub fn socket_name(identity: Identity) -> String {
    format!("weir-{identity}")
}

pub fn listen(identity: Identity) -> io::Result<Socket> {
    Socket::listen_abstract(&socket_name(identity))
}

pub fn connect(identity: Identity) -> io::Result<Socket> {
    Socket::connect_abstract(&socket_name(identity))
}

/// New sealed memory for one connection.
pub fn create_memory() -> io::Result<OwnedFd> {
    mapping::create(ring::MEMORY_BYTES)
}

impl ShmPipe {
    pub fn initiator(socket: Socket, memory: &OwnedFd) -> io::Result<Self> {
        Ok(Self { socket, rings: Rings::map(memory, Side::Initiator)?, hung_up: false, gpu_ring: None })
    }

    pub fn target(socket: Socket, memory: &OwnedFd) -> io::Result<Self> {
        Ok(Self { socket, rings: Rings::map(memory, Side::Target)?, hung_up: false, gpu_ring: None })
    }
}

/// A full socket already holds a wake-up, and a closed one raises its own event.
fn wake_peer(socket: &Socket) {
    let _ = sys::send(socket.as_raw_fd(), &[0], None);
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")
}

impl Pipe for ShmPipe {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    fn gpu_ring(&self) -> Option<&RingEnd> {
        self.gpu_ring.as_ref()
    }

    fn add_gpu_ring(&mut self, end: RingEnd) {
        self.gpu_ring = Some(end);
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn expect_more(&mut self) {
        self.rings.expects_more = true;
    }

    unsafe fn send(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the caller's contract.
        match unsafe { self.rings.send(vectors, || wake_peer(&self.socket)) }? {
            0 if self.hung_up => Err(closed()),
            sent => Ok(sent),
        }
    }

    unsafe fn receive(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the caller's contract.
        match unsafe { self.rings.receive(vectors, || wake_peer(&self.socket)) }? {
            0 if self.hung_up => Err(closed()),
            received => Ok(received),
        }
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        self.hung_up |= event.is_read_closed() || event.is_error();
        // The peer sends one byte for each time that this side armed, and one with each offer of a GPU ring.
        let passed = sys::receive_with_fd(self.fd(), &mut [0; 64]).ok().and_then(|(_, fd)| fd);
        // Only now, because a wake-up cannot afford what `open` costs.
        if let Some((end, Ok(fd))) = self.gpu_ring.as_ref().zip(passed.map(|fd| sys::open(|| Ok(fd)))) {
            end.take_up(fd);
        }
    }

    fn has_data(&self) -> bool {
        self.hung_up || self.rings.has_data()
    }

    fn has_room(&self) -> bool {
        self.hung_up || self.rings.has_room()
    }

    fn arm(&mut self, needs: Needs) {
        self.rings.arm(needs);
    }
}
