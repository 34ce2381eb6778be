//! Finding peers and talking to their RPC ports. With `P2PHANDSHAKE`, a peer's name is its address.

mod resolver;
pub mod server;
pub mod store;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::name::Name;
use crate::base::runtime::{receive, send_all, when_ready, within};
use crate::base::settings::Settings;
use crate::base::sys::Socket;
use crate::wire::descriptor::Descriptor;
use crate::wire::rpc::{self, Kind};
use resolver::Resolver;

/// Room for the descriptor of an engine with as many regions as it may have.
const REPLY_MAX_BYTES: usize = 128 << 20;

pub struct Directory {
    settings: Settings,
    resolver: Arc<Resolver>,
}

/// A peer as it was at some moment after `asked_at`.
pub struct Found {
    pub address: SocketAddr,
    pub descriptor: Descriptor,
    pub asked_at: Instant,
}

/// Sorts a socket error by whether trying again can help: `Unreachable` says that it cannot.
pub fn socket_error(failure: io::Error) -> Error {
    use io::ErrorKind::*;
    match failure.kind() {
        ConnectionRefused => {
            error!(Unreachable, "nothing listens there; check the name and that the peer runs")
        }
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => error!(Timeout, "{failure}"),
        _ if failure.raw_os_error() == Some(libc::EMFILE) => error!(Limit, "{failure}; raise `ulimit -n`"),
        _ => error!(PeerLost, "{failure}"),
    }
}

impl Directory {
    pub fn new(metadata: &str, settings: &Settings) -> Result<Self> {
        if !metadata.trim().is_empty() && !metadata.trim().eq_ignore_ascii_case("P2PHANDSHAKE") {
            // The string is not quoted, because a store's address may hold a password.
            return Err(error!(Unsupported, "metadata stores are not supported; pass \"P2PHANDSHAKE\""));
        }
        Ok(Self { settings: settings.clone(), resolver: Arc::default() })
    }

    /// Fetches the descriptor of `name`. `caller` tells the peer who asks.
    pub async fn find(&self, name: &str, caller: &Descriptor) -> Result<Found> {
        let name = Name::parse(name)?;
        let mut failure = error!(Unreachable, "the host {:?} has no address", name.host);
        for address in self.resolver.resolve(&name, self.settings.default_port).await? {
            match self.find_at(address, caller).await {
                // An address that refuses says less than one that did something else.
                Err(why)
                    if why.kind() == ErrorKind::Unreachable && failure.kind() != ErrorKind::Unreachable => {}
                Err(why) => failure = why,
                found => return found,
            }
        }
        Err(failure)
    }

    pub async fn find_at(&self, address: SocketAddr, caller: &Descriptor) -> Result<Found> {
        let asked_at = Instant::now();
        let descriptor = self.call(address, Kind::Descriptor, caller).await?;
        Ok(Found { address, descriptor, asked_at })
    }

    pub async fn connect(&self, address: SocketAddr) -> Result<Socket> {
        let stream = mio::net::TcpStream::connect(address).map_err(socket_error)?;
        let established = when_ready(&stream, || match (stream.take_error()?, stream.peer_addr()) {
            (Some(failure), _) => Err(failure),
            (None, Err(failure)) if failure.kind() == io::ErrorKind::NotConnected => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            (None, result) => result,
        });
        let limit = self.settings.connect_timeout;
        let silent =
            || error!(Timeout, "{address} did not answer within {limit:?}; check the network and firewall");
        within(limit, established).await.ok_or_else(silent)?.map_err(socket_error)?;
        stream.set_nodelay(true).map_err(socket_error)?;
        Ok(Socket::new(stream))
    }

    /// One request and its reply, on a connection of their own.
    pub async fn call<T: DeserializeOwned>(
        &self,
        address: SocketAddr,
        kind: Kind,
        request: &impl Serialize,
    ) -> Result<T> {
        let request = rpc::encode(kind, request);
        let reply = self.patiently(async {
            let socket = self.connect(address).await?;
            send_all(&socket, &request).await.map_err(socket_error)?;
            let prefix = receive(&socket, rpc::LENGTH_BYTES).await.map_err(socket_error)?;
            receive(&socket, rpc::decode_length(&prefix, REPLY_MAX_BYTES)?).await.map_err(socket_error)
        });
        match rpc::decode_kind(&reply.await?)? {
            (replied, json) if replied == kind => rpc::decode_json(json),
            (replied, _) => Err(error!(Protocol, "it answered a {kind:?} request with a {replied:?} reply")),
        }
    }

    /// Gives a conversation with a peer `MC_TRANSFER_TIMEOUT` to end.
    pub async fn patiently<T>(&self, conversation: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.settings.patience;
        let silent = || {
            Err(error!(Timeout, "it did not answer within {limit:?} (MC_TRANSFER_TIMEOUT); is it frozen?"))
        };
        within(limit, conversation).await.unwrap_or_else(silent)
    }
}
