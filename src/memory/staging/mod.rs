//! The bounded pinned memory through which device bytes reach a link, and the threads that copy them.
//!
//! Each direction has half of the blocks. Outgoing ones wait for a peer to read, which it can do only
//! into an incoming block of its own, so one pool for both could leave two engines waiting for each other.

mod copier;
mod direct;
mod pool;
mod stage;
#[cfg(test)]
mod tests;
mod work;

use std::sync::Arc;
use std::task::Waker;

use copier::Copier;
pub use direct::DirectCopy;
pub use pool::BLOCK_BYTES;
use pool::Pool;
pub use stage::Stage;
pub use work::Work;

use super::{Direction, Marks};
use crate::base::counters::Counters;

/// An engine's. It holds no memory and no thread until device memory first moves.
pub struct Staging {
    /// By direction.
    halves: [(Pool, Copier); 2],
    pub marks: Marks,
}

/// A link's way to the staging. The waker tells it that a block or a copy that it waits for is ready.
#[derive(Clone)]
pub struct StagingHandle {
    staging: Arc<Staging>,
    pub waker: Waker,
    /// Each stage holds a copy of its handle.
    copies: Arc<()>,
}

impl StagingHandle {
    pub fn new(staging: Arc<Staging>, waker: Waker) -> Self {
        Self { staging, waker, copies: Arc::default() }
    }

    pub fn marks(&self) -> &Marks {
        &self.staging.marks
    }

    /// Whether any block is held or asked for through it.
    pub fn has_stages(&self) -> bool {
        Arc::strong_count(&self.copies) > 1
    }
}

impl Staging {
    pub fn new(bytes_max: usize, counters: &Counters) -> Arc<Self> {
        let half = |direction| {
            (
                Pool::new(bytes_max / BLOCK_BYTES / 2, counters.clone()),
                Copier::new(direction, counters.clone()),
            )
        };
        let marks = Marks::new(counters.clone());
        Arc::new(Self { halves: [Direction::FromDevice, Direction::ToDevice].map(half), marks })
    }

    fn pool(&self, direction: Direction) -> &Pool {
        &self.halves[direction as usize].0
    }

    fn copier(&self, direction: Direction) -> &Copier {
        &self.halves[direction as usize].1
    }

    /// Whether anyone waits for a block.
    pub fn is_short(&self) -> bool {
        self.halves.iter().any(|(pool, _)| pool.is_short())
    }

    /// Drops the free blocks that the NIC at a place has pinned.
    pub fn forget_keys(&self, place: usize) {
        self.halves.iter().for_each(|(pool, _)| pool.forget_keys(place));
    }

    /// Joins the threads and frees the blocks. The links have stopped, so nothing is under way.
    pub fn stop(&self) {
        self.marks.stop();
        for (pool, copier) in &self.halves {
            copier.stop();
            pool.free_blocks();
        }
    }
}
