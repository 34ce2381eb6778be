//! TLS around a TCP pipe.
//!
//! Bytes are copied before they are encrypted and after they are checked. So a record that is half sent or half
//! received holds on to no user memory, and no byte that was changed on its way reaches any.

use std::io::{self, BufRead, IoSlice, Write};
use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use super::pipe::{Needs, Pipe};
use super::tcp::TcpPipe;
use crate::base::metrics::LinkKind;
use crate::base::prefetch;
use crate::base::sys::{vector, vectors_of};
use crate::directory::PeerSocket;

/// Encrypted, or received, for one system call. It stays in a core's cache between the copy and the cipher.
const STRIDE_BYTES: usize = 256 << 10;
/// All that a connection keeps until it carries bulk.
const FIRST_BUFFER_BYTES: usize = 8 << 10;

pub struct TlsPipe {
    tcp: TcpPipe,
    tls: Box<rustls::Connection>,
    /// What the socket has given, and the part of it that TLS has yet to see.
    records: Vec<u8>,
    unread: Range<usize>,
    /// Met while no caller could be told.
    send_failure: Option<io::Error>,
}

/// Inside TLS if the engines have a key.
pub fn pipe_over(PeerSocket { socket, tls }: PeerSocket) -> io::Result<Box<dyn Pipe>> {
    let tcp = TcpPipe::new(socket)?;
    let Some(mut tls) = tls else { return Ok(Box::new(tcp)) };
    tls.set_buffer_limit(Some(STRIDE_BYTES));
    Ok(Box::new(TlsPipe { tcp, tls, records: vec![0; FIRST_BUFFER_BYTES], unread: 0..0, send_failure: None }))
}

struct Sink<'a>(&'a mut TcpPipe);

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: a slice is readable.
        unsafe { self.0.send(vectors_of(slices)) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Such a connection counts as broken, so its work is sent again on a new one.
fn tampered(why: rustls::Error) -> io::Error {
    let why =
        format!("TLS refused a record ({why}); does a NIC, a switch or a proxy on the way change bytes?");
    log::warn!("closing a connection: {why}");
    io::Error::other(why)
}

impl TlsPipe {
    /// Afterwards, records are left only if the socket is full, and so will raise an event.
    fn send_records(&mut self) {
        while self.tls.wants_write() && self.tcp.has_room() && self.send_failure.is_none() {
            self.send_failure = self.tls.write_tls(&mut Sink(&mut self.tcp)).err();
        }
    }

    fn send_slices(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let taken = if self.tls.wants_write() { 0 } else { self.tls.writer().write_vectored(slices)? };
        self.send_records();
        self.send_failure.take().map_or(Ok(taken), Err)
    }

    /// Gives whether there is plaintext, or an end. Reads the socket only if it `may_read`.
    fn decrypt(&mut self, may_read: bool) -> io::Result<bool> {
        while self.tls.wants_read() {
            if self.unread.is_empty() {
                if !may_read || !self.tcp.has_data() {
                    return Ok(false);
                } else if self.unread.end == self.records.len() {
                    self.records.resize(STRIDE_BYTES.min(4 * self.records.len()), 0);
                }
                // SAFETY: the one vector is `records`.
                self.unread =
                    0..unsafe { self.tcp.receive(&[vector(self.records.as_mut_ptr(), self.records.len())]) }?;
                continue;
            }
            self.unread.start += self.tls.read_tls(&mut &self.records[self.unread.clone()])?;
            self.tls.process_new_packets().map_err(tampered)?;
        }
        Ok(true)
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
        let mut received = 0;
        'vectors: for vector in vectors {
            let mut filled = 0;
            while filled < vector.iov_len {
                // The socket's end would hide what has been copied, so only the next call reads it again.
                if !self.decrypt(received == 0)? {
                    break 'vectors;
                }
                let mut reader = self.tls.reader();
                let plain = reader.fill_buf()?;
                let bytes = plain.len().min(vector.iov_len - filled);
                if bytes == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                // SAFETY: the caller's contract, and `bytes` fit both sides.
                unsafe { vector.iov_base.cast::<u8>().add(filled).copy_from(plain.as_ptr(), bytes) };
                reader.consume(bytes);
                (filled, received) = (filled + bytes, received + bytes);
            }
        }
        // The peer may have asked for new traffic keys.
        self.send_records();
        Ok(received)
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        self.tcp.handle_event(event);
        self.send_records();
    }

    fn has_data(&self) -> bool {
        !self.tls.wants_read() || !self.unread.is_empty() || self.tcp.has_data()
    }

    fn has_room(&self) -> bool {
        !self.tls.wants_write() || self.tcp.has_room()
    }

    fn arm(&mut self, _: Needs) {}
}
