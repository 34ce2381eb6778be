//! Changes to a machine that wait for its next turn, so that whoever asks for one never waits for a turn to end.
//!
//! Each stands for a job, which the engine's limit on tasks bounds, or for a conversation with a peer.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::error::{Error, Result};
use crate::base::sync::lock;

pub struct Order<M> {
    /// A caller that polls may run it. Others can take milliseconds, and are left to the worker's thread.
    pub is_quick: bool,
    pub run: Run<M>,
}

/// Is given the machine, or why that has stopped.
pub type Run<M> = Box<dyn FnOnce(Result<&mut M>) + Send>;

pub struct Orders<M> {
    queue: Mutex<Result<VecDeque<Order<M>>>>,
    /// Spares a turn the lock. Whoever must see an order has a lock or a wake-up in common with its giver.
    any: AtomicBool,
}

impl<M> Default for Orders<M> {
    fn default() -> Self {
        Self { queue: Mutex::new(Ok(VecDeque::new())), any: false.into() }
    }
}

impl<M> Orders<M> {
    pub fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// Gives whether it is the only one, so that nobody has been woken yet.
    pub fn push(&self, order: Order<M>) -> bool {
        let why = match &mut *lock(&self.queue) {
            Ok(queue) => {
                queue.push_back(order);
                return !self.any.swap(true, Relaxed);
            }
            Err(why) => why.clone(),
        };
        (order.run)(Err(why));
        false
    }

    /// Only under the machine's lock, which keeps their order.
    pub fn run(&self, machine: &mut M, most: usize, only_quick: bool) {
        std::iter::from_fn(|| self.pop(only_quick)).take(most).for_each(|run| run(Ok(machine)));
    }

    fn pop(&self, only_quick: bool) -> Option<Run<M>> {
        if self.is_empty() {
            return None;
        }
        let mut queue = lock(&self.queue);
        let queue = queue.as_mut().ok()?;
        let order = queue.pop_front_if(|order| order.is_quick || !only_quick)?;
        self.any.store(!queue.is_empty(), Relaxed);
        Some(order.run)
    }

    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { lock(&self.queue).as_ref().map_or(0, VecDeque::len) }
    }

    /// Fails those that wait, and all later ones.
    pub fn close(&self, why: &Error) {
        let mut queue = lock(&self.queue);
        let waiting = std::mem::replace(&mut *queue, Err(why.clone()));
        self.any.store(false, Relaxed);
        drop(queue);
        waiting.into_iter().flatten().for_each(|order| (order.run)(Err(why.clone())));
    }
}
