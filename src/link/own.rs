//! Who this engine is to its peers.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::base::sync::lock;
use crate::base::sys::random;
use crate::wire::Identity;

pub struct Own {
    pub name: String,
    pub identity: Identity,
    /// By peer name. A peer that was never fenced is at 0 and has no entry.
    epochs: Mutex<HashMap<String, u64>>,
}

impl Own {
    pub fn new_identity() -> Identity {
        Identity(u128::from(random()) << 64 | u128::from(random()))
    }

    pub fn new(name: String, identity: Identity) -> Self {
        Self { name, identity, epochs: Mutex::default() }
    }

    /// Read this under the lock of the link that admits the peer, so that a fence misses no path.
    pub fn epoch_of(&self, peer: &str) -> u64 {
        lock(&self.epochs).get(peer).copied().unwrap_or(0)
    }

    pub fn raise_epoch(&self, peer: &str) {
        *lock(&self.epochs).entry(peer.to_owned()).or_default() += 1;
    }
}
