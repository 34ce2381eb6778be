//! Who may have how many descriptors inside the vendor's library. No I/O and no clock.
//!
//! A claim is asked for, granted when its turn comes, and released. One peer's claims are granted in
//! order; a peer that is at its share does not hold up the others.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::flow::fair_share;

pub type Ticket = u64;

pub struct Ledger {
    pool: u32,
    free: u32,
    last_ticket: Ticket,
    /// By ticket: the peer, and the credits wanted or held.
    waiting: BTreeMap<Ticket, (Arc<str>, u32)>,
    granted: HashMap<Ticket, (Arc<str>, u32)>,
    held: HashMap<Arc<str>, u32>,
}

impl Ledger {
    pub fn new(pool: u32) -> Self {
        let (waiting, granted, held) = Default::default();
        Self { pool, free: pool, last_ticket: 0, waiting, granted, held }
    }

    /// The most that one claim gets. A peer's share is two of these, so that its calls overlap.
    fn piece(&self) -> u32 {
        self.pool.div_ceil(4)
    }

    pub fn free(&self) -> u32 {
        self.free
    }

    /// For as many of `descriptors` as can be had, and at least one.
    pub fn ask(&mut self, peer: &Arc<str>, descriptors: usize) -> Ticket {
        self.last_ticket += 1;
        let wanted = descriptors.clamp(1, self.piece() as usize) as u32;
        self.waiting.insert(self.last_ticket, (peer.clone(), wanted));
        self.grant();
        self.last_ticket
    }

    pub fn granted(&self, ticket: Ticket) -> Option<u32> {
        self.granted.get(&ticket).map(|claim| claim.1)
    }

    /// Gives back the claim's credits, or its place in the queue.
    pub fn release(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        if let Some((peer, credits)) = self.granted.remove(&ticket) {
            self.free += credits;
            let held = self.held.get_mut(&peer).expect("a granted claim is counted");
            *held -= credits;
            if *held == 0 {
                self.held.remove(&peer);
            }
        }
        self.grant();
    }

    fn grant(&mut self) {
        let (mut blocked, mut served) = (HashSet::new(), Vec::new());
        for (&ticket, (peer, wanted)) in &self.waiting {
            if self.free == 0 {
                break;
            } else if blocked.contains(&**peer) {
                continue;
            }
            let held = self.held.get(peer).copied().unwrap_or(0);
            let room = fair_share(self.free, held);
            // Crumbs would cut calls ever smaller, so a peer with work out waits for a whole piece.
            if room < *wanted && held > 0 {
                blocked.insert(&**peer);
                continue;
            }
            let credits = room.min(*wanted);
            self.free -= credits;
            self.held.insert(peer.clone(), held + credits);
            self.granted.insert(ticket, (peer.clone(), credits));
            served.push(ticket);
        }
        served.iter().for_each(|ticket| _ = self.waiting.remove(ticket));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_stalled_peer_leaves_room_and_its_claims_keep_their_order() {
        let mut ledger = Ledger::new(1024);
        let (stalled, other) = ("a".into(), "b".into());
        let tickets = [9999, 9999, 9999, 1].map(|descriptors| ledger.ask(&stalled, descriptors));
        assert_eq!(tickets.map(|ticket| ledger.granted(ticket)), [Some(256), Some(256), None, None]);
        let late = ledger.ask(&other, 100);
        assert_eq!(ledger.granted(late), Some(100));
        [tickets[0], late].into_iter().for_each(|ticket| ledger.release(ticket));
        assert_eq!(ledger.granted(tickets[2]), Some(256));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn credits_stay_within_the_pool_and_every_claim_is_served(
            pool in 1u32..40,
            steps in prop::collection::vec((any::<bool>(), 0usize..4, 1usize..60), 1..200),
        ) {
            let (mut ledger, mut open) = (Ledger::new(pool), Vec::new());
            for (is_release, peer, number) in steps {
                if is_release && !open.is_empty() {
                    let (ticket, _) = open.remove(number % open.len());
                    ledger.release(ticket);
                } else {
                    open.push((ledger.ask(&peer.to_string().into(), number), number as u32));
                }
                let mut out = 0;
                for (credits, wanted) in open.iter().filter_map(|claim| Some((ledger.granted(claim.0)?, claim.1))) {
                    prop_assert!((1..=wanted).contains(&credits));
                    out += credits;
                }
                prop_assert_eq!(out + ledger.free(), pool);
            }
            while !open.is_empty() {
                let served = open.iter().position(|claim| ledger.granted(claim.0).is_some());
                ledger.release(open.remove(served.expect("claims wait though nothing is out")).0);
            }
            prop_assert!(ledger.free() == pool && ledger.held.is_empty());
        }
    }
}
