//! Notices that have arrived and wait to be collected.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::base::allocation;
use crate::base::counters::{Counter, Counters};
use crate::base::sync::lock;
use crate::directory::shares::{Holder, Sender};
use crate::link::stream::target;
use crate::wire::Notice;

/// Notices and their bytes, in the order of `Sender::holders`. Past a limit the sender is refused, so that
/// no notice is dropped unseen.
const LIMITS: [(usize, usize); 3] = [(1 << 18, 64 << 20), (1 << 19, 128 << 20), (1 << 20, 256 << 20)];

/// About what the allocator adds to a notice's two parts.
const NOTICE_OVERHEAD_BYTES: usize = 64;

pub struct Inbox {
    waiting: Mutex<Waiting>,
    counters: Counters,
}

#[derive(Default)]
struct Waiting {
    /// In order of arrival.
    notices: Vec<Notice>,
    held: HashMap<Holder, (usize, usize)>,
}

impl Inbox {
    pub fn new(counters: Counters) -> Self {
        Self { waiting: Mutex::default(), counters }
    }

    pub fn take_all(&self) -> Vec<Notice> {
        std::mem::take(&mut *lock(&self.waiting)).notices
    }
}

impl target::Inbox for Inbox {
    fn deliver(&self, sender: Sender, notice: Notice, acknowledge: &mut dyn FnMut(bool)) {
        let Waiting { notices, held } = &mut *lock(&self.waiting);
        let after = sender.holders().map(|holder| {
            let (count, bytes) = held.get(&holder).copied().unwrap_or_default();
            (holder, (count + 1, bytes + notice.bytes()))
        });
        let (_, (count, bytes)) = after[LIMITS.len() - 1];
        let heap = bytes + count * NOTICE_OVERHEAD_BYTES;
        // The headroom is checked with each further MiB of notices.
        let is_same_mib = heap >> 20 == (heap - notice.bytes() - NOTICE_OVERHEAD_BYTES) >> 20;
        let taken =
            after.iter().zip(LIMITS).all(|((_, after), limit)| after.0 <= limit.0 && after.1 <= limit.1)
                && allocation::reserve(notices, 1).is_ok()
                && (is_same_mib || allocation::check_headroom(allocation::HEADROOM_BYTES).is_ok());
        if taken {
            held.extend(after);
            notices.push(notice);
            self.counters.add(Counter::NoticesReceived, 1);
        }
        acknowledge(taken);
    }
}
