//! A TCP connection as a pipe for the Weir stream.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use super::pipe::{Needs, Pipe};
use crate::base::metrics::LinkKind;
use crate::base::prefetch;
use crate::base::sys::{self, Socket};

/// About what one call sends. Fetching ahead of a receive gains nothing.
const PREFETCH_BYTES: usize = 1 << 20;

pub struct TcpPipe {
    socket: Socket,
    /// False once a call has shown that the next would block. Only an event makes it true again.
    readable: bool,
    writable: bool,
    /// The end of the stream raises no second event, so from then on every read is tried.
    hung_up: bool,
}

impl TcpPipe {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_nodelay()?;
        Ok(Self { socket, readable: true, writable: true, hung_up: false })
    }
}

fn zero_if_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(failure) if failure.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

impl Pipe for TcpPipe {
    fn kind(&self) -> LinkKind {
        LinkKind::Tcp
    }

    fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    fn round_trip(&self) -> Duration {
        sys::least_round_trip(self.fd()).unwrap_or_default()
    }

    unsafe fn send(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        prefetch::vectors(vectors, PREFETCH_BYTES);
        // SAFETY: the caller's contract.
        let sent = zero_if_blocked(unsafe { sys::send_vectored(self.fd(), vectors, None) });
        // The peer's last bytes may be here, with their event still to come.
        let sent = sent.inspect_err(|_| self.readable = true)?;
        self.writable = sent > 0;
        Ok(sent)
    }

    unsafe fn receive(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the caller's contract.
        let received = zero_if_blocked(unsafe { sys::receive_vectored(self.fd(), vectors) })?;
        self.readable =
            self.hung_up || received == vectors.iter().map(|vector| vector.iov_len).sum::<usize>();
        Ok(received)
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        self.hung_up |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.hung_up;
        self.writable |= event.is_writable() || self.hung_up;
    }

    fn has_data(&self) -> bool {
        self.readable
    }

    fn has_room(&self) -> bool {
        self.writable
    }

    fn arm(&mut self, _: Needs) {}
}
