//! What a segment lends, kept for callers that take their remote addresses from its metadata.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::peer::Incarnation;
use crate::wire::metadata::SegmentMetadata;

pub struct Description {
    /// Never 0, and never the same for two descriptions.
    pub version: u64,
    pub metadata: SegmentMetadata,
}

/// A peer's last description.
#[derive(Default)]
pub struct Described {
    pub last: Option<Arc<Description>>,
    /// `None` once it is known to be out of date.
    holds_for: Option<Validity>,
    /// Each fetch and each refresh takes a turn as it begins. A slow fetch must not undo a later one of either.
    turns: u64,
    newest_turn: u64,
}

#[derive(Clone)]
pub enum Validity {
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
    pub fn take_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    pub fn current(&self, now: &Validity) -> Option<Arc<Description>> {
        self.last.clone().filter(|_| self.holds_for.as_ref().is_some_and(|then| then.is(now)))
    }

    pub fn outdate(&mut self) {
        (self.holds_for, self.newest_turn) = (None, self.take_turn());
    }

    pub fn remember(
        &mut self,
        turn: u64,
        metadata: SegmentMetadata,
        holds_for: Validity,
    ) -> Arc<Description> {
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
