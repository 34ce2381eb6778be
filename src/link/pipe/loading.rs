//! Bursts that are cut but not yet sent, because their bytes are on the way from a device.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Instant;

use super::STAGED_AHEAD;
use super::channel::Channel;
use crate::flow::{Burst, Flow, Outcome};
use crate::link::job::{Job, Selection};
use crate::memory::Chunk;

#[derive(Default)]
pub struct Loading {
    /// In the order in which they were cut, which is that of their claims on staging.
    queue: VecDeque<(Burst, Chunk)>,
    /// Where the next burst's payload goes.
    pub next: Chunk,
    /// The last burst had device memory, so the next one probably has too.
    staging: bool,
}

impl Loading {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.queue.iter().map(|(burst, _)| burst.bytes()).sum()
    }

    /// Whether another burst should be cut now.
    pub fn takes_bursts(&self, channel: &Channel) -> bool {
        if self.staging { self.queue.len() < STAGED_AHEAD } else { self.is_empty() && channel.takes_frames() }
    }

    /// Takes the burst whose payload is in `next`.
    pub fn push(&mut self, burst: Burst) {
        self.staging = self.next.is_staged();
        self.queue.push_back((burst, std::mem::take(&mut self.next)));
    }

    /// Gives a burst whose payload is now the channel's `outgoing`. Those that a device fails end here.
    pub fn pop(&mut self, now: Instant, flow: &mut Flow<Job>, channel: &mut Channel) -> Option<Burst> {
        loop {
            let mut loads = self.queue.iter_mut().map(|(_, chunk)| chunk.load(&channel.staging_handle));
            let first = loads.next()?;
            loads.for_each(drop);
            let Poll::Ready(result) = first else { return None };
            let (burst, mut chunk) =
                self.queue.pop_front_if(|_| result.is_err() || channel.takes_frames())?;
            let Err(why) = result else {
                std::mem::swap(&mut channel.outgoing, &mut chunk);
                // Its vectors keep their capacity for a later burst.
                self.next = chunk;
                return Some(burst);
            };
            drop(chunk);
            flow.retire(now, burst, |_| Outcome::Failed(why.clone()));
        }
    }

    /// Lets go of the memory of the jobs that `selection` touches, and gives their bursts back to the flow.
    pub fn take_back(&mut self, now: Instant, flow: &mut Flow<Job>, selection: Selection) {
        let mut taken = Vec::new();
        // From the back, so that the copier does not begin the next while one is waited for.
        for (burst, chunk) in std::mem::take(&mut self.queue).into_iter().rev() {
            if selection.touches(&flow.job(&burst).job) {
                drop(chunk);
                taken.push(burst);
            } else {
                self.queue.push_front((burst, chunk));
            }
        }
        taken.into_iter().rev().for_each(|burst| flow.retire(now, burst, |_| Outcome::Again));
    }
}
