//! What a segment lends, for callers that take their remote addresses from its descriptor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::Engine;
use super::describing::Reader;
use super::peer::{Incarnation, Peer};
use crate::base::error::{ErrorKind, Result};
use crate::base::sync::lock;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;

pub struct Description {
    /// Never 0, and never the same for two descriptions.
    pub version: u64,
    pub metadata: SegmentMetadata,
}

/// A peer's last description.
#[derive(Default)]
pub struct Described {
    last: Option<Arc<Description>>,
    /// `None` once it is known to be out of date.
    holds_for: Option<Validity>,
    /// Each fetch and each refresh takes a turn as it begins. A slow fetch must not undo a later one of either.
    turns: u64,
    newest_turn: u64,
}

#[derive(Clone)]
enum Validity {
    Own { region_changes: u64, has_rdma: bool },
    Peer(Incarnation),
}

impl Validity {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Peer(one), Self::Peer(other)) => one.is(other),
            (Self::Own { region_changes: a, has_rdma: b }, Self::Own { region_changes: c, has_rdma: d }) => {
                (a, b) == (c, d)
            }
            _ => false,
        }
    }
}

impl Described {
    fn take_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    fn current(&self, now: &Validity) -> Option<Arc<Description>> {
        self.last.clone().filter(|_| self.holds_for.as_ref().is_some_and(|then| then.is(now)))
    }

    fn outdate(&mut self) {
        (self.holds_for, self.newest_turn) = (None, self.take_turn());
    }

    fn remember(&mut self, turn: u64, metadata: SegmentMetadata, holds_for: Validity) -> Arc<Description> {
        static LAST_VERSION: AtomicU64 = AtomicU64::new(0);
        let description = self.last.clone().filter(|last| last.metadata == metadata).unwrap_or_else(|| {
            Arc::new(Description { version: LAST_VERSION.fetch_add(1, Relaxed) + 1, metadata })
        });
        if turn > self.newest_turn {
            (self.last, self.holds_for, self.newest_turn) =
                (Some(description.clone()), Some(holds_for), turn);
        }
        description
    }
}

impl Peer {
    pub(super) fn outdate_description(&self) {
        lock(&self.described).outdate();
    }
}

impl Engine {
    fn validity_now(&self, peer: &Peer) -> Validity {
        if *peer.name == self.own.name {
            Validity::Own {
                region_changes: self.regions.changes(),
                has_rdma: self.links.rdma.get().is_some(),
            }
        } else {
            Validity::Peer(peer.incarnation())
        }
    }

    /// Asks the peer only the first time, after a lost connection or a refresh, or if `afresh`. Unless
    /// `afresh`, the last description stands for a peer that does not answer.
    pub fn describe_segment(self: &Arc<Self>, segment: i32, afresh: bool) -> Result<Arc<Description>> {
        let peer = self.segment(segment)?;
        let now = self.validity_now(&peer);
        let is_own = matches!(now, Validity::Own { .. });
        let may_reuse = is_own || (!afresh && self.settings.keep_descriptions);
        let mut described = lock(&peer.described);
        if let Some(current) = described.current(&now).filter(|_| may_reuse) {
            return Ok(current);
        }
        let (last, turn) = (described.last.clone(), described.take_turn());
        drop(described);
        if is_own {
            let metadata = self.descriptor(Reader::StockRdma);
            return Ok(lock(&peer.described).remember(turn, metadata, now));
        }
        let (engine, name) = (self.clone(), peer.name.clone());
        let fetched = self.runtime.block_on(async move { engine.fetch_description(&peer, turn).await });
        fetched.or_else(|why| {
            last.filter(|_| !afresh).ok_or_else(|| why.context(format_args!("cannot describe {name}")))
        })
    }

    async fn fetch_description(self: &Arc<Self>, peer: &Arc<Peer>, turn: u64) -> Result<Arc<Description>> {
        // Only a connection shows when the peer restarts, and so when its addresses turn wrong.
        peer.reach(self).get().await?;
        let incarnation = peer.incarnation();
        // A Weir peer leaves its buffers out for a caller that it knows to be Weir.
        let caller = SegmentMetadata { weir: None, ..self.introduction() };
        let found = self.directory.find(&peer.name, &caller).await?;
        Ok(lock(&peer.described).remember(turn, found.metadata, Validity::Peer(incarnation)))
    }

    /// Succeeds if the engine of that name answers now. It opens no segment.
    pub fn probe(self: &Arc<Self>, name: &str) -> Result<()> {
        let (engine, peer) = (self.clone(), self.peer_named(name)?);
        let answered = self.runtime.block_on(async move {
            let found = engine.directory.find(&peer.name, &engine.introduction()).await?;
            // Such a descriptor came from the store, which also has those of the dead.
            if found.metadata.weir.is_none() && engine.directory.registry.is_some() {
                match engine.directory.call::<Value>(found.address, Kind::Probe, &json!({})).await {
                    // A release that has no probe takes the call and hangs up.
                    Err(why) if !matches!(why.kind(), ErrorKind::PeerLost | ErrorKind::Protocol) => {
                        return Err(why);
                    }
                    _ => {}
                }
            }
            Ok(())
        });
        answered.map_err(|why| why.context(format_args!("{name} does not answer")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_fetch_undoes_neither_a_refresh_nor_a_later_fetch() {
        let (mut described, now) = (Described::default(), Validity::Peer(Incarnation::default()));
        let named = |name: &str| SegmentMetadata { name: name.into(), ..SegmentMetadata::default() };
        let slow = described.take_turn();
        described.outdate();
        described.remember(slow, named("old"), now.clone());
        assert!(described.current(&now).is_none());

        let (slow, quick) = (described.take_turn(), described.take_turn());
        described.remember(quick, named("new"), now.clone());
        assert_eq!(described.remember(slow, named("old"), now.clone()).metadata.name, "old");
        assert_eq!(described.current(&now).unwrap().metadata.name, "new");
    }
}
