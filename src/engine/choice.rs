//! Why a peer got its link, in words for the log and the metrics.

use super::context::Context;
use crate::base::error::Error;
use crate::base::metrics::{Choice, LinkKind};
use crate::directory::Found;

/// `shm_failure` is why shared memory was tried in vain.
pub fn explain(context: &Context, found: &Found, link: LinkKind, shm_failure: Option<Error>) -> Choice {
    let has_rdma = context.rdma().is_some();
    let no_rdma = match (has_rdma, found.metadata.offers_rdma()) {
        (false, _) => {
            let obstacle = context.notes.rdma_obstacle.get().map(|why| format!(" ({why})"));
            &format!("this engine has not installed \"rdma\"{}", obstacle.unwrap_or_default())
        }
        (true, false) => "the peer has not installed \"rdma\"",
        (true, true) if context.prefers_shm_to(&found.metadata) => "this engine was asked for NVLink",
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
        LinkKind::Tcp => format!("{no_rdma}, and {}", no_shm(context, found, shm_failure)),
    };
    Choice { link, is_stock: found.metadata.weir.is_none(), why }
}

pub fn log_choice(context: &Context, name: &str, Choice { link, why, .. }: &Choice) {
    let is_wanted =
        matches!(link, LinkKind::Rdma | LinkKind::Local) || *link == LinkKind::Shm && context.wants_nvlink();
    let is_setback = context.rdma().is_some() && !is_wanted;
    let level = if is_setback { log::Level::Warn } else { log::Level::Info };
    log::log!(level, "using {} to {name}, because {why}", link.name());
}

fn no_shm(context: &Context, found: &Found, failure: Option<Error>) -> String {
    let host = found.metadata.weir.as_ref().and_then(|weir| weir.host.as_ref());
    match (failure, &context.host, host) {
        (Some(why), ..) if context.is_apart_from(&found.metadata) => {
            format!("the peer is in another network namespace of this host, and shared memory failed: {why}")
        }
        (Some(why), ..) => format!("shared memory failed: {why}"),
        (_, None, _) => "this engine shares no memory (WEIR_SAME_HOST)".into(),
        (_, _, None) => "the peer shares no memory (its WEIR_SAME_HOST)".into(),
        _ => "the peer is on another host".into(),
    }
}
