//! The driver calls in this process that block until the GPU has done something for Weir.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::sync::lock;
use crate::base::sys::PerProcess;

/// When each began, oldest first. There is at most one for each thread.
static CALLS: PerProcess<Mutex<BTreeMap<u64, Instant>>> = PerProcess::new(Mutex::default);

/// Stands for a call that a waiting stream may hold up.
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

/// How long the oldest has lasted.
pub fn longest_call() -> Duration {
    lock(&CALLS).first_key_value().map_or(Duration::ZERO, |(_, began)| began.elapsed())
}
