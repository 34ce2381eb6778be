//! A connection between two engines, as the control thread uses it: inside TLS if they have a key.

use std::io::{self, IoSlice, Write};
use std::os::fd::AsRawFd;

use super::tls_session::Session;
use crate::base::runtime::{receive, receive_with, send_all, when_ready};
use crate::base::sys::{self, Socket};

pub struct PeerSocket {
    pub socket: Socket,
    pub tls: Option<Box<Session>>,
}

impl From<Socket> for PeerSocket {
    fn from(socket: Socket) -> Self {
        Self { socket, tls: None }
    }
}

pub(super) fn send_records(tls: &mut Session, socket: &Socket) -> io::Result<()> {
    while tls.has_unsent() {
        tls.send(|records| sys::send(socket.as_raw_fd(), records, None))?;
    }
    Ok(())
}

pub(super) fn receive_records(tls: &mut Session, socket: &Socket) -> io::Result<()> {
    tls.receive(|room| sys::receive(socket.as_raw_fd(), room)).map(drop)
}

impl PeerSocket {
    pub async fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let Self { socket, tls: Some(tls) } = self else { return send_all(&self.socket, bytes).await };
        let send = || {
            while send_records(tls, socket).map(|()| !bytes.is_empty())? {
                bytes = &bytes[tls.write(&[IoSlice::new(bytes)])?..];
            }
            Ok(())
        };
        when_ready(socket, send).await
    }

    /// Exactly `count` bytes.
    pub async fn receive(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let Self { socket, tls: Some(tls) } = self else { return receive(&self.socket, count).await };
        let read = |mut room: &mut [u8]| {
            let size = room.len();
            while tls.read(|text| room.write(text).unwrap_or(0)).map(|()| room.len() == size)? {
                receive_records(tls, socket)?;
            }
            Ok(size - room.len())
        };
        receive_with(socket, count, read).await
    }
}
