//! Asking a peer what it lends, and whether it is there.

use std::sync::Arc;

use serde_json::{Value, json};

use super::describing::{Reader, introduction, metadata};
use super::description::{Description, Validity};
use super::dial::find;
use super::driver::Peer;
use crate::base::error::{ErrorKind, Result};
use crate::base::sync::lock;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;

/// Asks the peer only the first time, after a lost connection or a refresh, or if `afresh`. Unless
/// `afresh`, the last description stands for a peer that does not answer.
pub fn describe(peer: Arc<Peer>, afresh: bool) -> Result<Arc<Description>> {
    let (context, name) = (peer.context.clone(), peer.name.clone());
    let is_own = *name == context.own.name;
    let now = match is_own {
        true => {
            Validity::Own { region_changes: context.regions.changes(), has_rdma: context.rdma().is_some() }
        }
        false => Validity::Peer(peer.look(|router| router.incarnation().clone())),
    };
    let may_reuse = is_own || (!afresh && context.settings.keep_descriptions);
    let mut described = lock(&peer.described);
    if let Some(current) = described.current(&now).filter(|_| may_reuse) {
        return Ok(current);
    }
    let (last, turn) = (described.last.clone(), described.take_turn());
    drop(described);
    if is_own {
        let metadata = metadata(&context, Reader::Own);
        return Ok(lock(&peer.described).remember(turn, metadata, now));
    }
    context.runtime.block_on(fetch_description(peer, turn)).or_else(|why| {
        last.filter(|_| !afresh).ok_or_else(|| why.context(format_args!("cannot describe {name}")))
    })
}

async fn fetch_description(peer: Arc<Peer>, turn: u64) -> Result<Arc<Description>> {
    // Only a connection shows when the peer restarts, and so when its addresses turn wrong.
    peer.reach().get().await?;
    let incarnation = peer.look(|router| router.incarnation().clone());
    // A Weir peer leaves its buffers out for a caller that it knows to be Weir.
    let caller = SegmentMetadata { weir: None, ..introduction(&peer.context) };
    let found = peer.context.directory.find(&peer.name, &caller).await?;
    Ok(lock(&peer.described).remember(turn, found.metadata, Validity::Peer(incarnation)))
}

/// Succeeds if the engine answers now.
pub async fn probe(peer: Arc<Peer>) -> Result<()> {
    let (found, directory) = (find(&peer.context, &peer.name).await?, &peer.context.directory);
    // Such metadata came from the store, which also has that of the dead.
    if found.metadata.weir.is_none() && directory.registry.is_some() {
        match directory.call::<Value>(found.address, Kind::Probe, &json!({})).await {
            // A release that has no probe takes the call and hangs up.
            Err(why) if !matches!(why.kind(), ErrorKind::PeerLost | ErrorKind::Protocol) => return Err(why),
            _ => {}
        }
    }
    Ok(())
}
