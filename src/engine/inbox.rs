//! Notices that have arrived and wait to be collected.

use std::sync::Mutex;

use crate::base::counters::{Counter, Counters};
use crate::base::sync::lock;
use crate::link::stream::target;
use crate::wire::Notice;

/// Past either limit the sender is refused, so that no notice is dropped unseen.
const NOTICES_MAX: usize = 1 << 18;
const BYTES_MAX: usize = 64 << 20;

pub struct Inbox {
    /// In order of arrival, with their bytes in all.
    notices: Mutex<(Vec<Notice>, usize)>,
    counters: Counters,
}

impl Inbox {
    pub fn new(counters: Counters) -> Self {
        Self { notices: Mutex::default(), counters }
    }

    pub fn take_all(&self) -> Vec<Notice> {
        std::mem::take(&mut *lock(&self.notices)).0
    }
}

impl target::Inbox for Inbox {
    fn deliver(&self, notice: Notice, acknowledge: &mut dyn FnMut(bool)) {
        let (notices, bytes) = &mut *lock(&self.notices);
        let taken = notices.len() < NOTICES_MAX && *bytes + notice.bytes() <= BYTES_MAX;
        if taken {
            *bytes += notice.bytes();
            notices.push(notice);
            self.counters.add(Counter::NoticesReceived, 1);
        }
        acknowledge(taken);
    }
}
