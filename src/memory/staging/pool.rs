//! Blocks of pinned memory, and the credits that bound them. Credits go out in the order of asking.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::base::counters::{Counter, Counters};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::{Device, PinnedMemory};

/// One device call moves at most this much: 64 descriptors of 16 KiB.
pub const BLOCK_BYTES: usize = 1 << 20;

/// A key, and what keeps it valid.
pub type HeldKey = (u32, Box<dyn Send>);

pub struct Block {
    /// By place: the NIC that was there, and its key. Before `memory`, so that the NICs let go first.
    pub keys: BTreeMap<usize, (usize, HeldKey)>,
    memory: Box<dyn PinnedMemory>,
    counters: Counters,
}

/// A credit, or a place in the line for one. It goes back through `Pool::give_back`.
#[must_use]
pub struct Ticket(u64);

pub struct Pool {
    state: Mutex<State>,
    counters: Counters,
}

struct State {
    credits: usize,
    last_ticket: u64,
    waiting: BTreeMap<u64, Waker>,
    /// Made at first need and then kept, because pinning is slow.
    free: Vec<Block>,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.memory.address()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.counters.subtract(Counter::StagingBytes, BLOCK_BYTES as u64);
    }
}

impl Pool {
    pub fn new(credits: usize, counters: Counters) -> Self {
        let state = State { credits, last_ticket: 0, waiting: BTreeMap::new(), free: Vec::new() };
        Self { state: Mutex::new(state), counters }
    }

    /// If the ticket has to wait, `waker` hears when its turn has come.
    pub fn ask(&self, waker: &Waker) -> Ticket {
        let state = &mut *lock(&self.state);
        state.last_ticket += 1;
        if state.credits > 0 {
            state.credits -= 1;
            self.counters.add(Counter::StagingCreditsInUse, 1);
        } else {
            state.waiting.insert(state.last_ticket, waker.clone());
        }
        Ticket(state.last_ticket)
    }

    /// `None` while the ticket waits. A ticket takes one block.
    pub fn take(&self, ticket: &Ticket, device: &Arc<dyn Device>) -> Option<Result<Block>> {
        let mut state = lock(&self.state);
        if state.waiting.contains_key(&ticket.0) {
            return None;
        } else if let Some(block) = state.free.pop() {
            return Some(Ok(block));
        }
        drop(state);
        let memory = device.clone().allocate_pinned(BLOCK_BYTES);
        Some(memory.map_err(|why| why.context("cannot pin a staging block")).map(|memory| {
            self.counters.add(Counter::StagingBytes, BLOCK_BYTES as u64);
            Block { keys: BTreeMap::new(), memory, counters: self.counters.clone() }
        }))
    }

    pub fn give_back(&self, ticket: &Ticket, block: Option<Block>) {
        let state = &mut *lock(&self.state);
        state.free.extend(block);
        if state.waiting.remove(&ticket.0).is_some() {
        } else if let Some((_, next)) = state.waiting.pop_first() {
            next.wake();
        } else {
            state.credits += 1;
            self.counters.subtract(Counter::StagingCreditsInUse, 1);
        }
    }

    pub fn is_short(&self) -> bool {
        !lock(&self.state).waiting.is_empty()
    }

    pub fn forget_keys(&self, place: usize) {
        // Outside the lock, as the NIC may hang. Each block goes too, because its memory must outlive its keys.
        let held =
            Vec::from_iter(lock(&self.state).free.extract_if(.., |block| block.keys.contains_key(&place)));
        drop(held);
    }

    pub fn free_blocks(&self) {
        drop(std::mem::take(&mut lock(&self.state).free));
    }
}
