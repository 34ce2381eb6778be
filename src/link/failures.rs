//! The ways in which work fails on any link, in words for its submitter.

use std::time::Duration;

use crate::base::error::{Error, error};
use crate::base::metrics::LinkKind;
use crate::wire::stream::Verdict;

pub fn locally_unregistered() -> Error {
    error!(NotRegistered, "its local region was unregistered before it ended")
}

pub fn locally_protected() -> Error {
    error!(
        Invalid,
        "its local range is mapped read-only, or with no access; check its address and the transfer's direction"
    )
}

pub fn unmapped() -> Error {
    error!(
        Invalid,
        "its local buffer, or one that travelled with it, is not mapped for that access; pass host memory"
    )
}

pub fn no_progress(link: Option<LinkKind>, timeout: Duration) -> Error {
    let link = link.map_or("while connecting".into(), |link| format!("over {}", link.name()));
    error!(
        Timeout,
        "the peer made no progress {link} for {timeout:?} (MC_TRANSFER_TIMEOUT); is it frozen or cut off?"
    )
}

pub fn restarted() -> Error {
    error!(
        PeerLost,
        "the peer has restarted, so addresses from before mean nothing; get new ones and submit again"
    )
}

pub fn fenced() -> Error {
    error!(
        PeerLost,
        "the peer fenced this engine off after the write was submitted; submit it again if it is still wanted"
    )
}

#[cold]
pub fn mismatch(local: u64, remote: u64, bytes: u32) -> Error {
    error!(
        Mismatch,
        "the {bytes} local bytes at {local:#x} differ from the remote ones at {remote:#x}; they were damaged on \
         the way, or something wrote to either range before the transfer had ended"
    )
}

/// Those releases have peers read a private buffer, and their users never chose the flag.
const OFFLOAD_HINT: &str =
    "Mooncake Store's disk offload before 0.3.13 needs the peer built with -DWEIR_BRIDGE_OPEN_ALL_MEMORY=ON";

/// What the target's verdict means to the initiator.
pub fn refusal(verdict: Verdict) -> Error {
    match verdict {
        Verdict::NotRegistered => {
            error!(
                Refused,
                "the remote range is not inside memory that the peer has registered; check its address and length"
            )
        }
        Verdict::NotAccessible => {
            error!(Refused, "the peer registered the remote range without remote_accessible; {OFFLOAD_HINT}")
        }
        Verdict::Unregistered => {
            error!(NotRegistered, "the peer unregistered the remote region before it ended")
        }
        Verdict::Protected => error!(
            Refused,
            "the peer has mapped the remote range read-only, or with no access; check its address and the \
             transfer's direction"
        ),
        Verdict::InboxFull => {
            error!(Limit, "its inbox is full; the peer must collect notices with getNotifsFromEngine")
        }
        Verdict::Done | Verdict::Expired | Verdict::Deferred | Verdict::OutOfReach | Verdict::Failed => {
            error!(Device, "the peer could not reach its own memory; see its log")
        }
    }
}

#[cold]
pub fn not_listed() -> Error {
    error!(
        Refused,
        "the remote range is not, or no longer, inside memory that the peer has registered as \
         remote_accessible; check its address and length. {OFFLOAD_HINT}"
    )
}
