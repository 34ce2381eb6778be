//! Who may call this engine: `WEIR_ALLOW`, `WEIR_KEY_FILE` and each caller's share. Every connection that
//! the engine accepts passes here.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::shares::{Origin, Resource, Sender, Share, Shares};
use super::{Directory, proof, socket_error};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::name::Name;
use crate::base::runtime::{receive, send_all, within};
use crate::base::sync::lock;
use crate::base::sys::{self, Socket};
use crate::wire::proof::{Refusal, Step};
use crate::wire::stream::{Answer, encode_greeting};
use crate::wire::{self, rpc};

/// For a caller that is refused to ask its question, and to read the answer.
const REFUSAL_LIMIT: Duration = Duration::from_secs(2);
/// A refusal is logged once in this time for each address and reason, and for so many of those.
const QUIET: Duration = Duration::from_secs(60);
const REPORTS_MAX: usize = 256;

pub struct Gate {
    directory: Arc<Directory>,
    /// The RPC port, as it is advertised.
    address: Name,
    /// The name of the socket for shared memory.
    same_host: String,
    counters: Counters,
    pub shares: Shares,
    reported: Mutex<HashMap<(Origin, Box<str>), Instant>>,
}

/// The other end of a connection that has been accepted.
pub struct Visitor {
    pub origin: Origin,
    /// It stays only to be told this.
    refusal: Option<Error>,
    _seat: Share,
}

fn needs_key() -> Error {
    error!(Denied, "{NEEDS_KEY}")
}

pub const NEEDS_KEY: &str = "the called engine has WEIR_KEY_FILE set, and the caller proved no key; \
                             run the caller on Weir with the same WEIR_KEY_FILE, as stock Mooncake cannot use one";

impl Gate {
    pub fn new(directory: Arc<Directory>, address: Name, same_host: String, counters: Counters) -> Self {
        Self {
            directory,
            address,
            same_host,
            counters,
            shares: Shares::default(),
            reported: Mutex::default(),
        }
    }

    /// Counts a refusal, and logs it unless it has just been.
    pub fn report(&self, origin: Origin, why: &Error) {
        self.counters.add(Counter::AccessRefusals, 1);
        let (mut reported, now, key) = (lock(&self.reported), Instant::now(), (origin, why.message().into()));
        reported.retain(|_, at| now < *at + QUIET);
        if reported.len() < REPORTS_MAX && !reported.contains_key(&key) {
            reported.insert(key, now);
            drop(reported);
            log::warn!("refused a caller from {origin}: {why} (logged once a minute; see access.refusals)");
        }
    }

    pub fn take(&self, resource: Resource, sender: Sender, amount: usize) -> Result<Share> {
        self.shares.take(resource, sender, amount).inspect_err(|why| self.report(sender.origin, why))
    }

    /// Gives a share to hold until the request is finished, too. `None` if it is to be dropped without a word.
    pub fn admit(&self, socket: &Socket) -> Option<(Visitor, Option<Share>)> {
        let origin = match socket.peer_address().ok()? {
            Some(address) => Origin::Address(address.ip().to_canonical()),
            None => Origin::ThisHost,
        };
        let take = |resource| self.shares.take(resource, origin.into(), 1);
        let admitted = match origin {
            Origin::Address(address) if !self.directory.allows(address) => Err(error!(
                Denied,
                "the caller's address {address} is not in the called engine's WEIR_ALLOW; add it there"
            )),
            _ => take(Resource::Connections).and_then(|seat| Ok((seat, take(Resource::Requests)?))),
        };
        match admitted {
            Ok((seat, request)) => Some((Visitor { origin, refusal: None, _seat: seat }, Some(request))),
            Err(why) => {
                self.report(origin, &why);
                Some((Visitor { origin, refusal: Some(why), _seat: take(Resource::Refusals).ok()? }, None))
            }
        }
    }

    /// For Mooncake's data protocol, where a reason would be taken for payload.
    pub fn screen_stock(&self, visitor: &Visitor) -> Result<()> {
        match (&visitor.refusal, &self.directory.settings.key) {
            (Some(why), _) => Err(why.clone()),
            (None, Some(_)) => Err(needs_key()).inspect_err(|why| self.report(visitor.origin, why)),
            (None, None) => Ok(()),
        }
    }

    /// Gives the first eight bytes of the caller's request, once it has the right to make one.
    pub async fn screen(&self, socket: &Socket, visitor: &Visitor) -> Result<Vec<u8>> {
        let read_start = async || receive(socket, rpc::LENGTH_BYTES).await.map_err(socket_error);
        if let Some(why) = &visitor.refusal {
            within(REFUSAL_LIMIT, async { tell(socket, &read_start().await?, why).await }).await;
            return Err(why.clone());
        }
        let start = read_start().await?;
        let why = match (&self.directory.settings.key, start == wire::proof::MAGIC) {
            (None, false) => return Ok(start),
            (None, true) => error!(
                Denied,
                "the caller has WEIR_KEY_FILE set, and the called engine has no key; give both the same one"
            ),
            (Some(_), false) => needs_key(),
            (Some(key), true) => match proof::verify(socket, key, |to| self.is_here(socket, to)).await {
                Ok(()) => return read_start().await,
                Err(why) if why.kind() == ErrorKind::Denied => why,
                Err(why) => return Err(why),
            },
        };
        self.report(visitor.origin, &why);
        within(REFUSAL_LIMIT, tell(socket, &start, &why)).await;
        Err(why)
    }

    /// Whether a caller that dialled `to` meant this engine.
    async fn is_here(&self, socket: &Socket, to: String) -> bool {
        match socket.own_address() {
            Ok(None) => to == self.same_host,
            Ok(Some(address)) if to == proof::spell(address) => true,
            // Behind address translation. On the caller's host, a loopback address is somebody else.
            _ => {
                let advertised = self.directory.resolve(&self.address).await.unwrap_or_default();
                advertised.into_iter().any(|address| {
                    let host = address.ip().to_canonical();
                    !host.is_loopback() && !host.is_unspecified() && to == proof::spell(address)
                })
            }
        }
    }
}

/// Refuses in the protocol that the caller began with `start`.
async fn tell(socket: &Socket, start: &[u8], why: &Error) -> Result<()> {
    let refusal = Refusal { reason: why.to_string(), passing: why.kind() == ErrorKind::Limit };
    let answer = if start == wire::proof::MAGIC {
        Step::Refusal(refusal).encode()
    } else if start != wire::stream::MAGIC {
        let kind = receive(socket, 1).await.map_err(socket_error)?;
        rpc::encode_refusal(rpc::decode_kind(&kind)?.0, &refusal)
    } else if refusal.passing {
        // The stream's refusal is final, and a hang-up is tried again.
        return Ok(());
    } else {
        encode_greeting(&Answer::Refusal { reason: refusal.reason })
    };
    send_all(socket, &answer).await.map_err(socket_error)?;
    sys::finish_sending(socket.as_raw_fd());
    // Closing with the request unread would reset the connection, and the answer could be lost.
    receive_until_closed(socket).await;
    Ok(())
}

async fn receive_until_closed(socket: &Socket) {
    // As much as a request has by default, so that a fast sender cannot keep the control thread here.
    for _ in 0..256 {
        if receive(socket, 4096).await.is_err() {
            return;
        }
    }
}
