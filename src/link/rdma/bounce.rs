//! Registered blocks for local memory that has no key: unregistered buffers and staged device memory.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::nic::{MemoryRegion, Nic};
use crate::base::error::{Error, Result};
use crate::memory::{self, Chunk, Device, Direction, Stage, StagingHandle};

const HOST_BLOCK_BYTES: u32 = 256 << 10;
const HOST_BLOCKS_MAX: usize = 16;
/// So that a few stalled peers leave blocks for the rest.
pub const BLOCKS_PER_PATH: usize = 4;

/// A device that is being removed refuses calls a moment before it says so, and its work can then go another way.
const REFUSAL_TIME: Duration = Duration::from_millis(20);

/// Belongs to one chain at a time. Blocks are pinned at first need, and then kept.
pub struct Block {
    pub address: u64,
    pub key: u32,
    memory: Memory,
}

enum Memory {
    // The memory region comes first, so that the NIC lets go before the memory is freed.
    Host {
        _mr: Box<dyn MemoryRegion>,
        bytes: Vec<u8>,
    },
    /// Pinned for the device too, so its bytes are copied only once. The chunk has it while they are.
    Staging(Option<Stage>),
}

pub struct BouncePool {
    nic: Arc<dyn Nic>,
    /// The NIC's place among the engine's.
    index: usize,
    free: Vec<Block>,
    made: usize,
    /// Since when the NIC has pinned nothing that it was given.
    refused_at: Option<Instant>,
    staging_handle: StagingHandle,
    /// By direction: this NIC's place in the line for a staging block.
    claims: [Option<Stage>; 2],
}

impl Block {
    pub fn is_staging(&self) -> bool {
        matches!(self.memory, Memory::Staging(_))
    }

    pub fn capacity(&self) -> u32 {
        if self.is_staging() { memory::BLOCK_BYTES as u32 } else { HOST_BLOCK_BYTES }
    }

    /// Only while no work request that names the block is out. The NIC meanwhile works on other chains.
    pub fn poll_copy(&mut self, chunk: &mut Chunk, direction: Direction) -> Poll<Result<()>> {
        match &mut self.memory {
            Memory::Staging(stage) => return chunk.poll_through(stage),
            Memory::Host { bytes, .. } if direction == Direction::ToDevice => chunk.fill(bytes),
            Memory::Host { bytes, .. } => chunk.drain(bytes),
        };
        Poll::Ready(Ok(()))
    }
}

impl BouncePool {
    pub fn new(nic: Arc<dyn Nic>, index: usize, staging_handle: StagingHandle) -> Self {
        Self { nic, index, free: Vec::new(), made: 0, refused_at: None, staging_handle, claims: [None, None] }
    }

    /// `None` while all are in use.
    pub fn take_for_host(&mut self) -> Result<Option<Block>> {
        if !self.free.is_empty() || self.made == HOST_BLOCKS_MAX {
            return Ok(self.free.pop());
        }
        let mut bytes = vec![0; HOST_BLOCK_BYTES as usize];
        let address = bytes.as_mut_ptr() as u64;
        // SAFETY: the block owns the bytes for longer than the pin.
        match unsafe { self.nic.pin(address, HOST_BLOCK_BYTES.into(), false) } {
            Ok(pin) => {
                (self.made, self.refused_at) = (self.made + 1, None);
                Ok(Some(Block { address, key: pin.local_key(), memory: Memory::Host { _mr: pin, bytes } }))
            }
            Err(_) if self.made > 0 => Ok(None),
            Err(why) => self.note_refusal(why.context("cannot pin a bounce buffer for unregistered memory")),
        }
    }

    fn note_refusal(&mut self, why: Error) -> Result<Option<Block>> {
        let now = self.nic.now();
        if now < *self.refused_at.get_or_insert(now) + REFUSAL_TIME { Ok(None) } else { Err(why) }
    }

    /// `None` until the staging handle is woken.
    pub fn take_for_device(
        &mut self,
        device: &Arc<dyn Device>,
        direction: Direction,
    ) -> Result<Option<Block>> {
        let claim = &mut self.claims[direction as usize];
        let mut stage = claim.take().unwrap_or_else(|| Stage::new(&self.staging_handle, direction));
        let Poll::Ready(address) = stage.poll_block(device)? else {
            *claim = Some(stage);
            return Ok(None);
        };
        let key = stage.key_on(self.index, Arc::as_ptr(&self.nic).addr(), |address, bytes| {
            // SAFETY: the staging block keeps the pin, and drops it before its memory.
            let pin = unsafe { self.nic.pin(address, bytes, false) };
            let pin = pin.map_err(|why| why.context("cannot pin a staging block"))?;
            // While the block holds the NIC, no other can have its address.
            Ok((pin.local_key(), Box::new((pin, self.nic.clone()))))
        });
        let key = match key {
            Ok(key) => key,
            Err(why) => return self.note_refusal(why),
        };
        self.refused_at = None;
        Ok(Some(Block { address, key, memory: Memory::Staging(Some(stage)) }))
    }

    /// For when no work waits for a block any more.
    pub fn drop_claims(&mut self) {
        self.claims = [None, None];
    }

    pub fn give_back(&mut self, block: Block) {
        self.free.extend(Some(block).filter(|block| !block.is_staging()));
    }
}
