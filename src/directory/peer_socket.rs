//! A connection between two engines, as the control thread uses it: inside TLS if they have a key.

use std::io::{self, Read, Write};

use crate::base::runtime::{receive, receive_with, send_all, when_ready};
use crate::base::sys::Socket;

pub struct PeerSocket {
    pub socket: Socket,
    pub tls: Option<Box<rustls::Connection>>,
}

impl From<Socket> for PeerSocket {
    fn from(socket: Socket) -> Self {
        Self { socket, tls: None }
    }
}

pub(super) fn send_records(tls: &mut rustls::Connection, mut socket: &Socket) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(&mut socket)?;
    }
    Ok(())
}

/// A failure of TLS itself is `InvalidData`, and the peer is told of it.
pub(super) fn receive_records(
    tls: &mut rustls::Connection,
    mut from: impl Read,
    socket: &Socket,
) -> io::Result<()> {
    tls.read_tls(&mut from)?;
    tls.process_new_packets().map(drop).map_err(|why| {
        let _ = send_records(tls, socket);
        io::Error::new(io::ErrorKind::InvalidData, why)
    })
}

impl PeerSocket {
    pub async fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let Self { socket, tls: Some(tls) } = self else { return send_all(&self.socket, bytes).await };
        let send = || {
            while send_records(tls, socket).map(|()| !bytes.is_empty())? {
                bytes = &bytes[tls.writer().write(bytes)?..];
            }
            Ok(())
        };
        when_ready(socket, send).await
    }

    /// Exactly `count` bytes.
    pub async fn receive(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let Self { socket, tls: Some(tls) } = self else { return receive(&self.socket, count).await };
        let socket = &*socket;
        let read = |room: &mut [u8]| {
            while tls.wants_read() {
                receive_records(tls, socket, socket)?;
            }
            Some(tls.reader().read(room)?)
                .filter(|&count| count > 0)
                .ok_or(io::ErrorKind::UnexpectedEof.into())
        };
        receive_with(socket, count, read).await
    }
}
