//! TLS around a TCP pipe.
//!
//! Bytes are copied before they are encrypted and after they are checked. So a record that is half sent or half
//! received holds on to no user memory, and no byte that was changed on its way reaches any.

use std::io::{self, IoSlice};
use std::os::fd::RawFd;
use std::time::Duration;

use super::pipe::{Needs, Pipe};
use super::tcp::TcpPipe;
use crate::base::metrics::LinkKind;
use crate::base::prefetch;
use crate::base::sys::vector;
use crate::directory::tls_session::{STRIDE_BYTES, Session};
use crate::directory::{PeerSocket, socket_error};

pub struct TlsPipe {
    tcp: TcpPipe,
    tls: Box<Session>,
    /// Met while no caller could be told.
    send_failure: Option<io::Error>,
}

/// Inside TLS if the engines have a key.
pub fn pipe_over(PeerSocket { socket, tls }: PeerSocket) -> io::Result<Box<dyn Pipe>> {
    let tcp = TcpPipe::new(socket)?;
    let Some(tls) = tls else { return Ok(Box::new(tcp)) };
    Ok(Box::new(TlsPipe { tcp, tls, send_failure: None }))
}

/// Such a connection counts as broken, so its work is sent again on a new one.
fn tampered(why: io::Error) -> io::Error {
    if why.kind() != io::ErrorKind::Other {
        return why;
    }
    let why = socket_error(why);
    log::warn!("closing a connection: {why}");
    io::Error::other(why)
}

impl TlsPipe {
    /// Afterwards, records are left only if the socket is full, and so will raise an event.
    fn send_records(&mut self) {
        while self.tls.has_unsent() && self.tcp.has_room() && self.send_failure.is_none() {
            // SAFETY: the one vector is `records`.
            let send = |records: &[u8]| unsafe { self.tcp.send(&[vector(records.as_ptr(), records.len())]) };
            self.send_failure = self.tls.send(send).err();
        }
    }

    fn send_slices(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let taken = if self.tls.has_unsent() { 0 } else { self.tls.write(slices)? };
        self.send_records();
        self.send_failure.take().map_or(Ok(taken), Err)
    }
}

impl Pipe for TlsPipe {
    fn kind(&self) -> LinkKind {
        LinkKind::Tcp
    }

    fn fd(&self) -> RawFd {
        self.tcp.fd()
    }

    fn round_trip(&self) -> Duration {
        self.tcp.round_trip()
    }

    fn send_greeting(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_slices(&[IoSlice::new(bytes)])
    }

    unsafe fn send(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        prefetch::vectors(vectors, STRIDE_BYTES);
        // SAFETY: an `IoSlice` is laid out as an `iovec`, and the caller's contract makes each one readable.
        self.send_slices(unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len()) })
    }

    unsafe fn receive(&mut self, vectors: &[libc::iovec]) -> io::Result<usize> {
        if !self.tls.has_unread() {
            // SAFETY: the one vector is `room`.
            self.tls.receive(|room| unsafe { self.tcp.receive(&[vector(room.as_mut_ptr(), room.len())]) })?;
        }
        if self.tls.has_unread() {
            prefetch::vectors(vectors, STRIDE_BYTES);
        }
        let (mut vectors, mut filled, mut received) = (vectors, 0, 0);
        let scatter = |text: &[u8]| {
            let mut taken = 0;
            while let Some(next) = vectors.first().filter(|_| taken < text.len()) {
                let bytes = (text.len() - taken).min(next.iov_len - filled);
                // SAFETY: the caller's contract, and `bytes` fit both sides.
                unsafe { next.iov_base.cast::<u8>().add(filled).copy_from(text[taken..].as_ptr(), bytes) };
                (taken, filled) = (taken + bytes, filled + bytes);
                if filled == next.iov_len {
                    (vectors, filled) = (&vectors[1..], 0);
                }
            }
            // Memory can bring the place of the next record while the cipher works on that.
            let left = vectors.iter().enumerate().map(|(place, next)| {
                let done = if place == 0 { filled } else { 0 };
                (next.iov_base.cast_const().cast::<u8>().wrapping_add(done), next.iov_len - done)
            });
            prefetch::ranges(left, taken);
            received += taken;
            taken
        };
        self.tls.read(scatter).map_err(tampered)?;
        // The peer may have asked for new traffic keys.
        self.send_records();
        Ok(received)
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        self.tcp.handle_event(event);
        self.send_records();
    }

    fn has_data(&self) -> bool {
        self.tls.has_unread() || self.tcp.has_data()
    }

    fn has_room(&self) -> bool {
        !self.tls.has_unsent() || self.tcp.has_room()
    }

    fn arm(&mut self, _: Needs) {}
}
