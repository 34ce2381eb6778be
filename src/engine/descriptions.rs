//! What a segment lends, for callers that take their remote addresses from its descriptor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};

use super::Engine;
use super::peer::{Era, Peer};
use crate::base::error::{ErrorKind, Result};
use crate::base::sync::lock;
use crate::wire::descriptor::Descriptor;
use crate::wire::rpc::Kind;

pub struct Description {
    /// Never 0, and never the same for two descriptions.
    pub version: u64,
    pub descriptor: Descriptor,
}

/// A peer's last description.
pub struct Described {
    description: Arc<Description>,
    /// `None` once it is known to be out of date.
    holds_for: Option<Validity>,
}

#[derive(Clone)]
enum Validity {
    Own { region_changes: u64, has_rdma: bool },
    Peer(Era),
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

impl Peer {
    pub(super) fn outdate_description(&self) {
        lock(&self.described).iter_mut().for_each(|described| described.holds_for = None);
    }

    fn remember(&self, descriptor: Descriptor, holds_for: Validity) -> Arc<Description> {
        static LAST_VERSION: AtomicU64 = AtomicU64::new(0);
        let mut described = lock(&self.described);
        let same = described.take().map(|last| last.description).filter(|last| last.descriptor == descriptor);
        let description = same.unwrap_or_else(|| {
            Arc::new(Description { version: LAST_VERSION.fetch_add(1, Relaxed) + 1, descriptor })
        });
        *described = Some(Described { description: description.clone(), holds_for: Some(holds_for) });
        description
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
            Validity::Peer(peer.era())
        }
    }

    /// Asks the peer only the first time, after a lost connection or a refresh, or if `afresh`. Unless
    /// `afresh`, the last description stands for a peer that does not answer.
    pub fn describe_segment(self: &Arc<Self>, segment: i32, afresh: bool) -> Result<Arc<Description>> {
        let peer = self.segment(segment)?;
        let now = self.validity_now(&peer);
        let is_own = matches!(now, Validity::Own { .. });
        let may_reuse = is_own || (!afresh && self.settings.keep_descriptions);
        let last = match &*lock(&peer.described) {
            Some(Described { description, holds_for: Some(then) }) if may_reuse && then.is(&now) => {
                return Ok(description.clone());
            }
            last => last.as_ref().map(|last| last.description.clone()),
        };
        if is_own {
            return Ok(peer.remember(self.descriptor(true), now));
        }
        let (engine, name) = (self.clone(), peer.name.clone());
        let fetched = self.runtime.block_on(async move { engine.fetch_description(&peer).await });
        fetched.or_else(|why| {
            last.filter(|_| !afresh).ok_or_else(|| why.context(format_args!("cannot describe {name}")))
        })
    }

    async fn fetch_description(self: &Arc<Self>, peer: &Arc<Peer>) -> Result<Arc<Description>> {
        // Only a connection shows when the peer restarts, and so when its addresses turn wrong.
        peer.reach(self).get().await?;
        let era = peer.era();
        // A Weir peer leaves its buffers out for a caller that it knows to be Weir.
        let caller = Descriptor { weir: None, ..self.introduction() };
        let found = self.directory.find(&peer.name, &caller).await?;
        Ok(peer.remember(found.descriptor, Validity::Peer(era)))
    }

    /// Succeeds if the engine of that name answers now. It opens no segment.
    pub fn probe(self: &Arc<Self>, name: &str) -> Result<()> {
        let (engine, peer) = (self.clone(), self.peer_named(name)?);
        let answered = self.runtime.block_on(async move {
            let found = engine.directory.find(&peer.name, &engine.introduction()).await?;
            // Such a descriptor came from the store, which also has those of the dead.
            if found.descriptor.weir.is_none() && engine.directory.registry.is_some() {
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
