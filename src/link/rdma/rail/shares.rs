//! How many of a NIC's queue pairs one peer, and one address, may ask for.

use super::Rail;
use crate::base::error::{Result, error};
use crate::directory::shares::Origin;
use crate::link::rdma::path::{Path, PathKey};

const PEER_PAIRS_MAX: usize = 1024;
/// A quarter of the paths that a NIC keeps.
const ADDRESS_PAIRS_MAX: usize = 4096;

impl Rail {
    /// Succeeds if the path of `key` may have this many QPs, in place of those that it has.
    pub(super) fn make_room(&mut self, key: &PathKey, origin: Origin, qps: usize) -> Result<()> {
        let is_neighbour = |path: &Path| path.caller == Some(origin) && path.key != *key;
        let is_peers = |path: &Path| {
            let is_same = key.identity.is_some() || path.key.split().0 == key.split().0;
            is_neighbour(path) && path.key.identity == key.identity && is_same
        };
        let full = |whom, limit| {
            error!(
                Limit,
                "the called engine allows {whom} {limit} queue pairs on one NIC; lower MC_NUM_QP_PER_EP, or use fewer NICs"
            )
        };
        if self.pairs_of(is_peers) + qps > PEER_PAIRS_MAX {
            return Err(full("one peer", PEER_PAIRS_MAX));
        }
        // Each restart of a stock engine there has left its paths behind.
        while self.pairs_of(is_neighbour) + qps > ADDRESS_PAIRS_MAX {
            if !self.evict(is_neighbour) {
                return Err(full("one address", ADDRESS_PAIRS_MAX));
            }
        }
        Ok(())
    }

    /// A path with no QPs still takes a place in the table.
    fn pairs_of(&self, chosen: impl Fn(&Path) -> bool) -> usize {
        let qps = |path: &Path| path.endpoint.as_ref().map_or(1, |endpoint| endpoint.qps.len());
        self.paths.values().filter(|path| chosen(path)).map(qps).sum()
    }
}
