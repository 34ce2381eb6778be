//! The driver calls in this process that a stream may hold up while it waits for a transfer.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::base::sync::{lock, wait_while};
use crate::base::sys::PerProcess;

/// For waits and synchronising calls to make way for each other. After it they overlap.
const PATIENCE: Duration = Duration::from_secs(1);

/// Those that a transfer needs: when each began, oldest first. There is at most one for each thread.
static CALLS: PerProcess<Mutex<BTreeMap<u64, Instant>>> = PerProcess::new(Mutex::default);

static TURNS: PerProcess<(Mutex<[usize; 2]>, Condvar)> = PerProcess::new(Default::default);

/// Stands for a call that a transfer needs.
pub struct Call(u64);

impl Call {
    pub fn begin() -> Self {
        let mut calls = lock(&CALLS);
        let number = calls.last_key_value().map_or(0, |(last, _)| last + 1);
        calls.insert(number, Instant::now());
        Self(number)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        lock(&CALLS).remove(&self.0);
    }
}

/// When the oldest began.
pub fn oldest_call() -> Option<Instant> {
    lock(&CALLS).values().next().copied()
}

/// Keeps streams' waits apart from Weir's own calls that may wait for every stream, and block the driver meanwhile.
pub struct Turn(usize);

impl Turn {
    const WAITING: usize = 0;
    const SYNCHRONISING: usize = 1;

    /// For as long as a stream has a wait that has yet to be ended.
    pub fn to_wait() -> Self {
        Self::take(Self::WAITING, Self::SYNCHRONISING)
    }

    /// For calls that pin, map, unmap or load.
    pub fn to_synchronise() -> Self {
        Self::take(Self::SYNCHRONISING, Self::WAITING)
    }

    fn take(own: usize, other: usize) -> Self {
        let ((counts, changed), deadline) = (&*TURNS, Instant::now() + PATIENCE);
        wait_while(changed, lock(counts), Some(deadline), |counts| counts[other] > 0)[own] += 1;
        Self(own)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (counts, changed) = &*TURNS;
        lock(counts)[self.0] -= 1;
        changed.notify_all();
    }
}

/// Whether a driver call could now be stuck until a transfer has ended.
pub fn does_a_stream_wait() -> bool {
    lock(&TURNS.0)[Turn::WAITING] > 0
}
