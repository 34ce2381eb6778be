//! The driver calls in this process that a transfer needs, and that a waiting stream may hold up.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::base::sync::lock;
use crate::base::sys::PerProcess;

/// When each began, oldest first. There is at most one for each thread.
static CALLS: PerProcess<Mutex<BTreeMap<u64, Instant>>> = PerProcess::new(Mutex::default);

/// Stands for one of them.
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
