//! Who this engine is to its peers.

use std::sync::Mutex;

use super::epochs::Epochs;
use super::key_epochs::KeyEpochs;
use crate::base::sync::lock;
use crate::base::sys::random;
use crate::wire::Identity;

pub struct Own {
    pub name: String,
    pub identity: Identity,
    /// Read an epoch under the lock of the link that admits the peer, so that a fence misses no path.
    pub epochs: Mutex<Epochs>,
    pub keys: KeyEpochs,
}

impl Own {
    pub fn new_identity() -> Identity {
        Identity(u128::from(random()) << 64 | u128::from(random()))
    }

    pub fn new(name: String, identity: Identity) -> Self {
        Self { name, identity, epochs: Mutex::default(), keys: KeyEpochs::default() }
    }

    pub fn epoch_of(&self, peer: &str) -> u64 {
        lock(&self.epochs).of(peer).number
    }
}
