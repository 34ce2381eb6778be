//! Pinned blocks for local memory that has no key: unregistered buffers and device memory.

use std::sync::Arc;

use super::nic::{Nic, Pin};
use crate::base::error::Result;

pub const BLOCK_BYTES: u32 = 256 << 10;
const BLOCKS_MAX: usize = 16;
/// So that a few stalled peers leave blocks for the rest.
pub const BLOCKS_PER_PATH: usize = 4;

/// Belongs to one chain at a time. Blocks are pinned at first need, and then kept.
pub struct Block {
    // Before `bytes`, so that the NIC lets go before the memory is freed.
    pin: Box<dyn Pin>,
    bytes: Vec<u8>,
    address: u64,
}

pub struct BouncePool {
    nic: Arc<dyn Nic>,
    free: Vec<Block>,
    made: usize,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn key(&self) -> u32 {
        self.pin.local_key()
    }

    /// Only while no work request that names the block is out.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl BouncePool {
    pub fn new(nic: Arc<dyn Nic>) -> Self {
        Self { nic, free: Vec::new(), made: 0 }
    }

    /// `None` while all are in use.
    pub fn take(&mut self) -> Result<Option<Block>> {
        if !self.free.is_empty() || self.made == BLOCKS_MAX {
            return Ok(self.free.pop());
        }
        let mut bytes = vec![0; BLOCK_BYTES as usize];
        let address = bytes.as_mut_ptr() as u64;
        // SAFETY: the block owns the bytes for longer than the pin.
        match unsafe { self.nic.pin(address, BLOCK_BYTES.into(), false) } {
            Ok(pin) => {
                self.made += 1;
                Ok(Some(Block { pin, bytes, address }))
            }
            Err(_) if self.made > 0 => Ok(None),
            Err(why) => Err(why.context("cannot pin a bounce buffer for unregistered memory")),
        }
    }

    pub fn give_back(&mut self, block: Block) {
        self.free.push(block);
    }
}
