//! Both sides of a handshake, and what each way of failing means.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::server::Acceptor;
use rustls::{ClientConnection, Connection};

use super::credentials::{Venue, client_config, name_of, server_config};
use super::keyring::Keyring;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::when_ready;
use crate::base::sys::Socket;
use crate::directory::conversation::{check_not_http, read_greeting, refused_by_peer, socket_error};
use crate::directory::peer_socket::{PeerSocket, receive_records, send_records};
use crate::wire::refusal;

/// On the socket for shared memory, the last thing inside TLS. Nothing follows before it, so nothing is read ahead.
const ADMITTED: [u8; 1] = [1];

fn cannot_begin(why: rustls::Error) -> Error {
    error!(Internal, "cannot begin TLS: {why}")
}

async fn finish(tls: &mut Connection, socket: &Socket) -> io::Result<()> {
    let step = || {
        while send_records(tls, socket).map(|()| tls.is_handshaking())? {
            receive_records(tls, socket, socket)?;
        }
        Ok(())
    };
    when_ready(socket, step).await
}

/// `who` is the other side.
fn failure_of(who: &str, failure: io::Error) -> Error {
    match failure.get_ref().and_then(|why| why.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => {
            error!(Denied, "{who} could not prove the key in WEIR_KEY_FILE; check who runs there")
        }
        Some(why) => {
            error!(PeerLost, "the TLS handshake failed: {why}; does something on the way change bytes?")
        }
        None => socket_error(failure),
    }
}

/// The caller's side. On success the called engine has proved the key.
pub async fn connect(peer: &mut PeerSocket, keyring: &Keyring, venue: Venue<'_>) -> Result<()> {
    let config = client_config(&keyring.keys().await, venue).map_err(cannot_begin)?;
    // An address, so that no name is sent.
    let nameless = std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
    let mut tls = Connection::from(ClientConnection::new(Arc::new(config), nameless).map_err(cannot_begin)?);
    when_ready(&peer.socket, || send_records(&mut tls, &peer.socket)).await.map_err(socket_error)?;
    let start = peer.receive(refusal::MAGIC.len()).await.map_err(socket_error).map_err(|why| match why.kind() {
        ErrorKind::PeerLost => error!(
            PeerLost,
            "it hung up when it was asked for TLS ({why}), as stock Mooncake and earlier releases of Weir do; run \
             this release there with the same key, because engines with WEIR_KEY_FILE must be upgraded together"
        ),
        _ => why,
    })?;
    check_not_http(&start)?;
    if start == refusal::MAGIC {
        return Err(refused_by_peer(&read_greeting(peer).await?));
    }
    let failed = |failure| failure_of("it", failure);
    receive_records(&mut tls, &start[..], &peer.socket).map_err(failed)?;
    finish(&mut tls, &peer.socket).await.map_err(failed)?;
    peer.tls = Some(Box::new(tls));
    if let Venue::SameHost(_) = venue {
        peer.receive(ADMITTED.len()).await.map_err(failed)?;
        peer.tls = None;
    }
    Ok(())
}

/// The called side, after the caller's first bytes. Gives false, and has sent nothing, if they have no key in common.
pub async fn accept(
    peer: &mut PeerSocket,
    mut start: &[u8],
    keyring: &Keyring,
    venue: Venue<'_>,
) -> Result<bool> {
    let (mut acceptor, mut socket) = (Acceptor::default(), &peer.socket);
    let failed = |failure| failure_of("the caller", failure);
    acceptor.read_tls(&mut start).map_err(failed)?;
    let read_hello = || loop {
        match acceptor.accept() {
            Ok(Some(accepted)) => break Ok(accepted),
            Ok(None) => _ = acceptor.read_tls(&mut socket)?,
            Err((why, _)) => break Err(io::Error::other(why)),
        }
    };
    let accepted = when_ready(&peer.socket, read_hello).await.map_err(failed)?;
    let offered = Vec::from_iter(accepted.client_hello().alpn().into_iter().flatten().map(<[u8]>::to_vec));
    let Some(key) = keyring.keys().await.into_iter().find(|key| offered.contains(&name_of(key))) else {
        return Ok(false);
    };
    let config = server_config(&key, venue).map_err(cannot_begin)?;
    let tls = accepted.into_connection(Arc::new(config)).map_err(|(why, _)| failed(io::Error::other(why)))?;
    let mut tls = Connection::from(tls);
    finish(&mut tls, &peer.socket).await.map_err(failed)?;
    peer.tls = Some(Box::new(tls));
    if let Venue::SameHost(_) = venue {
        peer.send(&ADMITTED).await.map_err(socket_error)?;
        peer.tls = None;
    }
    Ok(true)
}
