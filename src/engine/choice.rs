//! Why a peer got its link, in words for the log and the metrics.

use super::Engine;
use super::peer::Peer;
use crate::base::error::{Error, ErrorKind};
use crate::base::metrics::{Choice, LinkKind};
use crate::directory::Found;

/// `shm_failure` is why shared memory was tried in vain.
pub fn note_choice(engine: &Engine, peer: &Peer, found: &Found, link: LinkKind, shm_failure: Option<Error>) {
    let has_rdma = engine.links.rdma.get().is_some();
    let no_rdma = match (has_rdma, found.metadata.offers_rdma()) {
        (false, _) => {
            let obstacle = engine.rdma_obstacle.get().map(|why| format!(" ({why})"));
            &format!("this engine has not installed \"rdma\"{}", obstacle.unwrap_or_default())
        }
        (true, false) => "the peer has not installed \"rdma\"",
        (true, true) => "no NIC reaches the peer",
    };
    let why = match link {
        LinkKind::Local => "the name leads to this engine".into(),
        LinkKind::Rdma => "both sides have installed \"rdma\"".into(),
        LinkKind::Shm => format!("both are Weir on one host, and {no_rdma}"),
        LinkKind::MooncakeTcp => match found.metadata.other_version() {
            Some(version) => format!("the peer has version {version} of the Weir stream, and {no_rdma}"),
            None => format!("the peer is stock Mooncake, and {no_rdma}"),
        },
        LinkKind::Tcp => format!("{no_rdma}, and {}", no_shm(engine, found, shm_failure)),
    };
    let is_setback = has_rdma && !matches!(link, LinkKind::Rdma | LinkKind::Local);
    let level = if is_setback { log::Level::Warn } else { log::Level::Info };
    log::log!(level, "using {} to {}, because {why}", link.name(), found.name);
    peer.meters(&engine.counters).note_choice(Choice { link, is_stock: found.metadata.weir.is_none(), why });
}

fn no_shm(engine: &Engine, found: &Found, failure: Option<Error>) -> String {
    let host = found.metadata.weir.as_ref().and_then(|weir| weir.host.as_ref());
    match (failure, &engine.host, host) {
        (Some(why), ..) if why.kind() == ErrorKind::Unreachable => {
            "the peer is on this host, but in another network namespace".into()
        }
        (Some(why), ..) => format!("shared memory failed: {why}"),
        (_, None, _) => "this engine shares no memory (WEIR_SAME_HOST, WEIR_ALLOW)".into(),
        (_, _, None) => "the peer shares no memory (its WEIR_SAME_HOST, WEIR_ALLOW)".into(),
        _ => "the peer is on another host".into(),
    }
}
