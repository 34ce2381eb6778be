//! Both sides of a handshake, and what each way of failing means.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::server::{Acceptor, UnbufferedServerConnection};

use super::credentials::{Venue, client_config, name_of, server_config};
use super::keyring::Keyring;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::when_ready;
use crate::base::sys::{self, Socket};
use crate::directory::conversation::{check_not_http, read_greeting, refused_by_peer, socket_error};
use crate::directory::peer_socket::{PeerSocket, receive_records, send_records};
use crate::directory::tls_session::{End, Session};
use crate::wire::refusal;

/// On the socket for shared memory, the last thing inside TLS. Nothing follows before it, so nothing is read ahead.
const ADMITTED: [u8; 1] = [1];

fn cannot_begin(why: rustls::Error) -> Error {
    error!(Internal, "cannot begin TLS: {why}")
}

/// Ends with `peer` inside TLS.
async fn finish(peer: &mut PeerSocket, mut tls: Box<Session>) -> io::Result<()> {
    let step = || loop {
        tls.read(|_| 0)?;
        send_records(&mut tls, &peer.socket)?;
        if !tls.is_handshaking() {
            break Ok(());
        }
        receive_records(&mut tls, &peer.socket)?;
    };
    when_ready(&peer.socket, step).await.map(|()| peer.tls = Some(tls))
}

/// `who` is the other side.
fn failure_of(who: &str, failure: io::Error) -> Error {
    match failure.get_ref().and_then(|why| why.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => {
            error!(Denied, "{who} could not prove the key in WEIR_KEY_FILE; check who runs there")
        }
        _ => socket_error(failure),
    }
}

/// The caller's side. On success the called engine has proved the key.
pub async fn connect(peer: &mut PeerSocket, keyring: &Keyring, venue: Venue<'_>) -> Result<()> {
    let config = client_config(&keyring.keys().await, venue).map_err(cannot_begin)?;
    // An address, so that no name is sent.
    let nameless = std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
    let end = UnbufferedClientConnection::new(Arc::new(config), nameless).map_err(cannot_begin)?;
    let (mut tls, failed) =
        (Box::new(Session::new(End::Caller(end), &[])), |failure| failure_of("it", failure));
    tls.read(|_| 0).map_err(failed)?;
    when_ready(&peer.socket, || send_records(&mut tls, &peer.socket)).await.map_err(failed)?;
    let start = peer.receive(refusal::MAGIC.len()).await.map_err(socket_error).map_err(|why| match why.kind() {
        ErrorKind::PeerLost => error!(
            PeerLost,
            "it hung up when it was asked for TLS ({why}); if it is stock Mooncake or an earlier release of Weir, run \
                 this release there with the same key, because engines with WEIR_KEY_FILE must be upgraded together"
        ),
        _ => why,
    })?;
    check_not_http(&start)?;
    if start == refusal::MAGIC {
        return Err(refused_by_peer(&read_greeting(peer).await?));
    }
    tls.receive(|mut room| room.write(&start)).map_err(failed)?;
    finish(peer, tls).await.map_err(failed)?;
    if let Venue::SameHost(_) = venue {
        peer.receive(ADMITTED.len()).await.map_err(failed)?;
        peer.tls = None;
    }
    Ok(())
}

/// The names of the keys that a caller offers. `received` is all that it has sent, and grows by the rest of its hello.
async fn read_offer(socket: &Socket, received: &mut Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
    // It refuses a hello of over 64 KiB.
    let (mut acceptor, mut shown, mut piece) = (Acceptor::default(), 0, [0; 2048]);
    let read = || loop {
        if shown == received.len() {
            let bytes = sys::receive(socket.as_raw_fd(), &mut piece)?;
            received.extend_from_slice(&piece[..bytes]);
        }
        shown += acceptor.read_tls(&mut &received[shown..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(why, _)| io::Error::other(why))? {
            break Ok(accepted.client_hello().alpn().into_iter().flatten().map(<[u8]>::to_vec).collect());
        }
    };
    when_ready(socket, read).await
}

/// The called side, after the caller's first bytes. Gives false, and has sent nothing, if they have no key in common.
pub async fn accept(
    peer: &mut PeerSocket,
    start: &[u8],
    keyring: &Keyring,
    venue: Venue<'_>,
) -> Result<bool> {
    let (mut received, failed) = (start.to_vec(), |failure| failure_of("the caller", failure));
    let offered = read_offer(&peer.socket, &mut received).await.map_err(failed)?;
    let Some(key) = keyring.keys().await.into_iter().find(|key| offered.contains(&name_of(key))) else {
        return Ok(false);
    };
    let end = server_config(&key, venue)
        .map(Arc::new)
        .and_then(UnbufferedServerConnection::new)
        .map_err(cannot_begin)?;
    finish(peer, Box::new(Session::new(End::Called(end), &received))).await.map_err(failed)?;
    if let Venue::SameHost(_) = venue {
        peer.send(&ADMITTED).await.map_err(socket_error)?;
        peer.tls = None;
    }
    Ok(true)
}
