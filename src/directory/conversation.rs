//! Asking a peer something on a connected socket, and what each way of failing means.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::peer_socket::PeerSocket;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::wire::refusal::Refusal;
use crate::wire::rpc::{self, Kind};
use crate::wire::stream::GREETING_MAX_BYTES;

/// Room for the metadata of an engine with as many regions as it may have.
const REPLY_MAX_BYTES: usize = 128 << 20;

/// Sorts a socket error by whether trying again can help: `Unreachable` says that it cannot.
pub fn socket_error(failure: io::Error) -> Error {
    use io::ErrorKind::*;
    match failure.kind() {
        ConnectionRefused => {
            error!(Unreachable, "nothing listens there; check the name and that the peer runs")
        }
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => error!(Timeout, "{failure}"),
        AddrNotAvailable => error!(Limit, "{failure}; no local port or address is free for it"),
        _ if failure.raw_os_error() == Some(libc::EMFILE) => error!(Limit, "{failure}; raise `ulimit -n`"),
        _ if failure.get_ref().is_some_and(|why| why.is::<rustls::Error>()) => {
            error!(
                PeerLost,
                "TLS failed ({failure}); check whether a NIC, a switch or a proxy on the way changes bytes"
            )
        }
        _ => error!(PeerLost, "{failure}"),
    }
}

pub(super) fn refused_by_peer(refusal: &Refusal) -> Error {
    let kind = if refusal.passing { ErrorKind::PeerLost } else { ErrorKind::Denied };
    Error::new(kind, format_args!("it refused this engine: {}", refusal.reason))
}

/// `start` is the first eight bytes of an answer.
pub(super) fn check_not_http(start: &[u8]) -> Result<()> {
    if start.starts_with(b"HTTP/") {
        return Err(error!(
            Protocol,
            "it speaks HTTP, as a metrics port or a server's API does; give the port in the engine's name, which \
             `weir list` shows on its host"
        ));
    }
    Ok(())
}

/// What follows the magic of a greeting, or of a refusal.
pub async fn read_greeting<T: DeserializeOwned>(peer: &mut PeerSocket) -> Result<T> {
    let prefix = peer.receive(4).await.map_err(socket_error)?;
    let length = u32::from_le_bytes(prefix.try_into().expect("four bytes were read")) as usize;
    if length > GREETING_MAX_BYTES {
        return Err(error!(
            Protocol,
            "it sent a greeting of {length} bytes; the limit is {GREETING_MAX_BYTES}"
        ));
    }
    rpc::decode_json(&peer.receive(length).await.map_err(socket_error)?)
}

pub(super) async fn converse<T: DeserializeOwned>(
    peer: &mut PeerSocket,
    kind: Kind,
    request: &(impl Serialize + Sync),
) -> Result<T> {
    peer.send(&rpc::encode(kind, request)).await.map_err(socket_error)?;
    let prefix = peer.receive(rpc::LENGTH_BYTES).await.map_err(socket_error)?;
    check_not_http(&prefix)?;
    let reply = peer.receive(rpc::decode_length(&prefix, REPLY_MAX_BYTES)?).await.map_err(socket_error)?;
    match rpc::decode_kind(&reply)? {
        (replied, json) if replied == kind => {
            rpc::decode_refusal(json).map_or_else(|| rpc::decode_json(json), |why| Err(refused_by_peer(&why)))
        }
        (replied, _) => Err(error!(Protocol, "it answered a {kind:?} request with a {replied:?} reply")),
    }
}
