//! One TLS connection's records on their way in and out. No I/O.
//!
//! It uses rustls's unbuffered interface. The buffered one reads 4 KiB at a time and keeps each record in an
//! allocation of its own, which made malloc return and fetch pages all the time, and halved the rate.

use std::io::{self, IoSlice};
use std::ops::Range;

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};

use crate::base::prefetch;

const RECORD_BYTES: usize = 16 << 10;
/// Encrypted for one system call. After a longer pause the peer's thread would have gone to sleep.
pub const STRIDE_BYTES: usize = 7 * RECORD_BYTES;
/// Received in one system call. It stays in a core's cache until it is decrypted.
const INCOMING_MAX_BYTES: usize = 256 << 10;
/// More than a record's header and tag, and a key update in front of it.
const RECORD_OVERHEAD_BYTES: usize = 128;
/// All that a connection keeps for what comes in, until it carries bulk.
const FIRST_ROOM_BYTES: usize = 4 << 10;

pub enum End {
    Caller(UnbufferedClientConnection),
    Called(UnbufferedServerConnection),
}

pub struct Session {
    end: End,
    incoming: Queue,
    /// Of `incoming`, the start that rustls has seen and cannot use without more.
    seen: usize,
    /// The rest of a record that its reader had no room for.
    plain: Queue,
    /// Small slices, which share a record.
    gathered: Vec<u8>,
    outgoing: Queue,
    /// rustls must not be called again after it has failed.
    has_failed: bool,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    held: Range<usize>,
}

impl Queue {
    fn held(&mut self) -> &mut [u8] {
        &mut self.bytes[self.held.clone()]
    }

    /// At least `bytes`, behind what it holds.
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        if self.held.start > 0 {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        self.bytes.resize(self.bytes.len().max(self.held.end + bytes), 0);
        &mut self.bytes[self.held.end..]
    }

    fn push(&mut self, bytes: &[u8]) {
        self.room(bytes.len())[..bytes.len()].copy_from_slice(bytes);
        self.held.end += bytes.len();
    }
}

/// What one call into rustls has led to.
enum Step {
    Again,
    Plaintext,
    /// It needs more records, and has encrypted what it was given if the handshake is over.
    Idle,
}

fn broken(why: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    io::Error::other(why)
}

fn follow<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    outgoing: &mut Queue,
    to_send: &[u8],
    mut take: impl FnMut(&[u8]),
) -> io::Result<(usize, Step)> {
    let step = match status.state.map_err(broken)? {
        ConnectionState::ReadTraffic(mut traffic) => {
            traffic.next_record().transpose().map_err(broken)?.inspect(|record| take(record.payload));
            Step::Plaintext
        }
        ConnectionState::EncodeTlsData(mut message) => {
            let mut encoded = message.encode(outgoing.room(0));
            if let Err(EncodeError::InsufficientSize(wanted)) = &encoded {
                encoded = message.encode(outgoing.room(wanted.required_size));
            }
            outgoing.held.end += encoded.map_err(broken)?;
            Step::Again
        }
        ConnectionState::TransmitTlsData(queued) => {
            queued.done();
            Step::Again
        }
        ConnectionState::WriteTraffic(mut traffic) if !to_send.is_empty() => {
            let room =
                outgoing.room(to_send.len() + to_send.len().div_ceil(RECORD_BYTES) * RECORD_OVERHEAD_BYTES);
            outgoing.held.end += traffic.encrypt(to_send, room).map_err(broken)?;
            Step::Idle
        }
        ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake if to_send.is_empty() => {
            Step::Idle
        }
        _ => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")),
    };
    Ok((status.discard, step))
}

impl Session {
    /// `received` is what the peer has sent so far.
    pub fn new(end: End, received: &[u8]) -> Self {
        let (mut incoming, plain, gathered, outgoing) = <(Queue, _, _, _)>::default();
        incoming.push(received);
        Self { end, incoming, seen: 0, plain, gathered, outgoing, has_failed: false }
    }

    pub fn is_handshaking(&self) -> bool {
        match &self.end {
            End::Caller(end) => end.is_handshaking(),
            End::Called(end) => end.is_handshaking(),
        }
    }

    /// Shows rustls the first `bytes` of `incoming`. Plaintext that `take` leaves goes to `plain`.
    fn step(
        &mut self,
        bytes: usize,
        to_send: &[u8],
        mut take: impl FnMut(&[u8]) -> usize,
    ) -> io::Result<Step> {
        if std::mem::replace(&mut self.has_failed, true) {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let Self { end, incoming, plain, outgoing, .. } = self;
        let (records, take) = (&mut incoming.held()[..bytes], |text: &[u8]| plain.push(&text[take(text)..]));
        let (used, step) = match end {
            End::Caller(end) => follow(end.process_tls_records(records), outgoing, to_send, take),
            End::Called(end) => follow(end.process_tls_records(records), outgoing, to_send, take),
        }?;
        self.has_failed = false;
        self.incoming.held.start += used;
        self.seen = if matches!(step, Step::Plaintext) { 0 } else { bytes - used };
        Ok(step)
    }

    /// Whether `read` may give something before more is received.
    pub fn has_unread(&self) -> bool {
        !self.plain.held.is_empty() || self.incoming.held.len() > self.seen
    }

    /// Offers `take` the plaintext, and moves the handshake on. It stops when `take` takes less than it is offered.
    pub fn read(&mut self, mut take: impl FnMut(&[u8]) -> usize) -> io::Result<()> {
        self.plain.held.start += take(self.plain.held());
        while self.plain.held.is_empty() {
            if let Step::Idle = self.step(self.incoming.held.len(), &[], &mut take)? {
                break;
            }
        }
        Ok(())
    }

    /// Has `receive` fill the room for records, and gives how many bytes came.
    pub fn receive(&mut self, receive: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        let Queue { bytes, held } = &self.incoming;
        let size = if held.end == bytes.len() { 4 * bytes.len() } else { bytes.len() };
        let room = size.clamp(FIRST_ROOM_BYTES, INCOMING_MAX_BYTES).saturating_sub(held.len());
        if room == 0 {
            return Err(io::Error::other(format!(
                "it sent a TLS message of over {INCOMING_MAX_BYTES} bytes"
            )));
        }
        receive(self.incoming.room(room)).inspect(|bytes| self.incoming.held.end += bytes)
    }

    fn encrypt(&mut self, text: &[u8]) -> io::Result<()> {
        while !text.is_empty() && !matches!(self.step(self.seen, text, |_| 0)?, Step::Idle) {}
        Ok(())
    }

    /// Encrypts up to a stride, and gives how many bytes that was. It keeps no hold on the slices.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut gathered, mut taken) = (std::mem::take(&mut self.gathered), 0);
        let (mut first, mut rest) = (&[][..], slices.iter().map(|slice| &**slice));
        while taken < STRIDE_BYTES {
            gathered.clear();
            // A whole record in one slice is encrypted from there.
            while first.len() < RECORD_BYTES && gathered.len() < RECORD_BYTES {
                let (fits, left) = first.split_at(first.len().min(RECORD_BYTES - gathered.len()));
                gathered.extend_from_slice(fits);
                first = left;
                if first.is_empty() {
                    let Some(next) = rest.next() else { break };
                    first = next;
                }
            }
            let text =
                if gathered.is_empty() { first.split_off(..RECORD_BYTES) } else { Some(&gathered[..]) };
            let Some(text) = text else { break };
            // Memory can bring the next record while the cipher works on this one.
            prefetch::ranges(
                [first].into_iter().chain(rest.clone()).map(|slice| (slice.as_ptr(), slice.len())),
                RECORD_BYTES,
            );
            self.encrypt(text)?;
            taken += text.len();
        }
        self.gathered = gathered;
        Ok(taken)
    }

    pub fn has_unsent(&self) -> bool {
        !self.outgoing.held.is_empty()
    }

    /// Offers `send` the records that wait, of which it gives how many bytes it took.
    pub fn send(&mut self, send: impl FnOnce(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        send(self.outgoing.held()).map(|bytes| self.outgoing.held.start += bytes)
    }
}
