//! Proving the key, on both sides of a new connection.
//!
//! Each proof covers a fresh nonce from both sides, so none can be replayed; the prover's role, so none
//! can be reflected; and what the caller dialled, so that whoever it dialled cannot pass it on to another
//! engine. The caller goes first, so a stranger gets nothing to guess the key from.

use std::net::SocketAddr;

use super::conversation::{check_not_http, read_greeting, refused_by_peer, socket_error};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::key::Key;
use crate::base::runtime::{receive, send_all};
use crate::base::sys::{self, Socket};
use crate::wire::proof::{Bytes, MAGIC, METHOD, Step, Transcript};

/// One spelling for both ends: IPv4 is not mapped, and a zone means nothing on another host.
pub fn spell(address: SocketAddr) -> String {
    SocketAddr::new(address.ip().to_canonical(), address.port()).to_string()
}

fn nonce() -> Result<Bytes> {
    sys::secret_random().map(Bytes).map_err(|why| error!(Internal, "the kernel gives no random bytes: {why}"))
}

fn out_of_turn() -> Error {
    error!(Protocol, "it broke the protocol for proving WEIR_KEY_FILE; check the port")
}

async fn exchange(socket: &Socket, step: Step) -> Result<Step> {
    send_all(socket, &step.encode()).await.map_err(socket_error)?;
    let start = receive(socket, MAGIC.len()).await.map_err(socket_error)?;
    check_not_http(&start)?;
    if start != MAGIC {
        return Err(out_of_turn());
    }
    read_greeting(socket).await
}

/// The caller's side. On success the peer has proved the key too.
pub async fn prove(socket: &Socket, key: &Key, to: &str) -> Result<()> {
    let callers = nonce()?;
    let offer = Step::Offer { methods: vec![METHOD.into()], nonce: callers, to: to.into() };
    let called = match exchange(socket, offer).await {
        Ok(Step::Challenge { method, nonce }) if method == METHOD => nonce,
        Ok(Step::Refusal(refusal)) => return Err(refused_by_peer(&refusal)),
        Ok(_) => return Err(out_of_turn()),
        Err(why) if why.kind() == ErrorKind::PeerLost => {
            return Err(error!(
                PeerLost,
                "it hung up when it was asked to prove WEIR_KEY_FILE ({why}), as stock Mooncake does; \
                 run Weir there with the same key"
            ));
        }
        Err(why) => return Err(why),
    };
    let transcript = Transcript { callers, called, to };
    match exchange(socket, Step::Proof { proof: Bytes(key.sign(&transcript.of_caller())) }).await? {
        Step::Proof { proof } if key.has_signed(&transcript.of_called(), &proof.0) => Ok(()),
        Step::Proof { .. } => Err(error!(
            Denied,
            "it does not hold the key in this engine's WEIR_KEY_FILE; check the name, and who listens there"
        )),
        Step::Refusal(refusal) => Err(refused_by_peer(&refusal)),
        _ => Err(out_of_turn()),
    }
}

/// The called side, after the magic. A `Denied` error is yet to be told to the caller.
pub async fn verify(socket: &Socket, key: &Key, is_here: impl AsyncFnOnce(String) -> bool) -> Result<()> {
    let Step::Offer { methods, nonce: callers, to } = read_greeting(socket).await? else {
        return Err(out_of_turn());
    };
    if !methods.iter().any(|method| method == METHOD) {
        return Err(error!(Denied, "the called engine proves WEIR_KEY_FILE only by {METHOD}; upgrade it"));
    }
    let transcript = Transcript { callers, called: nonce()?, to: &to };
    let challenge = Step::Challenge { method: METHOD.into(), nonce: transcript.called };
    let Step::Proof { proof } = exchange(socket, challenge).await? else { return Err(out_of_turn()) };
    if !key.has_signed(&transcript.of_caller(), &proof.0) {
        return Err(error!(
            Denied,
            "the caller's key is not the called engine's; give both the same WEIR_KEY_FILE"
        ));
    } else if !is_here(to.clone()).await {
        return Err(error!(
            Denied,
            "the caller dialled {to}, which passed the connection on to another address; with WEIR_KEY_FILE, \
             dial an engine at its own address or at the one that it advertises"
        ));
    }
    let proof = Step::Proof { proof: Bytes(key.sign(&transcript.of_called())) };
    send_all(socket, &proof.encode()).await.map_err(socket_error)
}
