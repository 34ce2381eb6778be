//! The ledger, for threads: a claim that can be waited for, and that gives itself back.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use super::ledger::{Ledger, Ticket};
use crate::base::sync::{lock, wait_while};

pub struct Credits {
    ledger: Mutex<Ledger>,
    changed: Condvar,
}

/// The right to have some descriptors inside the vendor's library, or a place in the queue for it.
pub struct Claim(Arc<Credits>, Ticket);

impl Credits {
    pub fn new(pool: u32) -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::new(Ledger::new(pool)), changed: Condvar::new() })
    }

    pub fn ask(self: &Arc<Self>, peer: &Arc<str>, descriptors: usize) -> Claim {
        Claim(self.clone(), lock(&self.ledger).ask(peer, descriptors))
    }

    pub fn free(&self) -> u32 {
        lock(&self.ledger).free()
    }

    /// Has every waiter look at its `gives_up` again.
    pub fn wake(&self) {
        let _ledger = lock(&self.ledger);
        self.changed.notify_all();
    }
}

impl Claim {
    pub fn granted(&self) -> Option<usize> {
        lock(&self.0.ledger).granted(self.1).map(|credits| credits as usize)
    }

    /// Gives its credits back, and joins the end of the queue.
    pub fn renew(&mut self, peer: &Arc<str>, descriptors: usize) {
        let mut ledger = lock(&self.0.ledger);
        ledger.release(self.1);
        self.1 = ledger.ask(peer, descriptors);
        self.0.changed.notify_all();
    }

    pub fn wait(&self, deadline: Instant, gives_up: impl Fn() -> bool) -> Option<usize> {
        let waits = |ledger: &mut Ledger| ledger.granted(self.1).is_none() && !gives_up();
        drop(wait_while(&self.0.changed, lock(&self.0.ledger), Some(deadline), waits));
        self.granted()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.0.ledger).release(self.1);
        self.0.changed.notify_all();
    }
}
