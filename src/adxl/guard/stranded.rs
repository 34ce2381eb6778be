//! Pieces that the vendor may still be working on, and the `Disconnect` that frees them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::credits::Claim;
use super::vendor::NOT_CONNECTED;
use super::{Core, DISCONNECT_TIMEOUT};
use crate::adxl::{Outcome, next_handle};
use crate::base::sync::{lock, read};
use crate::memory::{Lease, Region};

pub struct Stranded {
    /// Rises with time.
    number: u64,
    peer: Arc<str>,
    leases: Arc<[Lease]>,
    _claim: Claim,
}

impl Core {
    pub(super) fn strand(&self, peer: &Arc<str>, claim: Claim, leases: &Arc<[Lease]>) {
        let piece =
            Stranded { number: next_handle(), peer: peer.clone(), leases: leases.clone(), _claim: claim };
        // Finalizing the vendor has ended its work, and nothing would free this afterwards.
        if let Some(_vendor) = &*read(&self.vendor) {
            lock(&self.stranded).push(piece);
        }
    }

    pub(super) fn stranded_peers(&self, chosen: impl Fn(&Stranded) -> bool) -> BTreeSet<Arc<str>> {
        lock(&self.stranded).iter().filter(|piece| chosen(piece)).map(|piece| piece.peer.clone()).collect()
    }

    /// Frees what was stranded before it began, if the vendor confirms that the link is gone.
    pub(super) fn disconnect(&self, peer: &str, deadline: Instant) -> Outcome {
        // The vendor may forget their handles with the link.
        self.background.cancel_posted(peer);
        let newest = next_handle();
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.call("Disconnect", |vendor| match vendor.disconnect(peer, timeout) {
            Err(NOT_CONNECTED) => Ok(()),
            answer => answer,
        })?;
        lock(&self.stranded).retain(|piece| *piece.peer != *peer || piece.number > newest);
        Ok(())
    }

    /// Sends the `Disconnect` that the caller will not. Other peers' are tried again once credits run short.
    pub(super) fn mend(&self, peer: &str, deadline: Instant) {
        let mut peers = Vec::from_iter(self.stranded_peers(|_| true));
        peers.retain(|other| self.auto_connects || !lock(&self.connected).contains(other));
        // This peer's goes first and whatever the time, because its caller is about to reuse the memory.
        peers.sort_by_key(|other| **other != *peer);
        let is_short = || self.credits.free() <= self.pool / 8;
        for other in peers {
            if (*other == *peer || is_short() && Instant::now() < deadline)
                && let Err(failure) = self.disconnect(&other, deadline)
            {
                log::info!("credits for {other} stay held: {}", failure.why);
            }
        }
    }

    /// The caller may be another engine's thread.
    pub(super) fn free_stranded_on(&self, region: &Arc<Region>) -> Outcome {
        let uses = |lease: &Lease| Arc::ptr_eq(lease.region(), region);
        for peer in self.stranded_peers(|piece| piece.leases.iter().any(uses)) {
            self.context.run(|| self.disconnect(&peer, Instant::now() + DISCONNECT_TIMEOUT))?.map_err(
                |failure| {
                    failure.context(format_args!(
                        "a transfer to {peer} may still use the region, so keep it mapped"
                    ))
                },
            )?;
        }
        Ok(())
    }
}
