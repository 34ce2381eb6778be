//! The initiator's side: it makes a ring, has it tried, and keeps it while it is used.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::Grant;
use super::conversation::{Conversation, PATIENCE, out_of_turn};
use super::holder::Holder;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::within;
use crate::base::sync::lock;
use crate::base::sys;
use crate::memory::Device;
use crate::memory::ring_trial::{ROUNDS, Times};
use crate::wire::gpu_ring::Message;

/// A ring is given back after a whole period without work.
const IDLE_PERIOD: Duration = Duration::from_secs(60);
/// Before the next try, if the budget was spent or the peer's memory was the host's.
const SHORT_PAUSE: Duration = Duration::from_secs(1);
/// After any other failure. A busy GPU can spoil a trial, and a full one can get room.
const LONG_PAUSE: Duration = Duration::from_secs(60);

/// Ends the wait for a result, and logs a new kind of failure.
pub fn conclude(holder: &Holder, is_forced: bool, peer: &str, failure: Option<Error>) {
    let state = &mut *lock(&holder.0);
    let kind = failure.as_ref().map(Error::kind);
    if let Some(why) = failure.filter(|_| kind != state.failure && !state.is_closed) {
        let is_setback = kind == Some(ErrorKind::Mismatch) || is_forced && kind != Some(ErrorKind::Limit);
        let level = if is_setback { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "staging GPU memory for {peer}, and using no GPU ring: {why}");
    }
    let pause = match kind {
        Some(ErrorKind::Limit) | None if is_forced => Duration::ZERO,
        Some(ErrorKind::Limit) | None => SHORT_PAUSE,
        Some(_) => LONG_PAUSE,
    };
    (state.failure, state.retry_at, state.is_pending) = (kind, Some(Instant::now() + pause), false);
    state.waker.iter().for_each(std::task::Waker::wake_by_ref);
}

impl Conversation {
    /// For work between `device` and the GPU that has the peer's `address`.
    pub async fn offer(self, device: Arc<dyn Device>, address: u64) {
        let mut grant = None;
        let failure = self.set_up(&device, address, &mut grant).await.err();
        let (Self { holder, rings, peer, .. }, has_failed) = (&self, failure.is_some());
        let (holder, is_forced, peer) = (holder.clone(), rings.is_forced, peer.clone());
        if grant.is_none() {
            if failure.as_ref().is_some_and(|why| why.kind() == ErrorKind::Limit) {
                // The next offer may follow at once, and a target drops one that comes before it has ended the last.
                sys::finish_sending(self.socket.as_raw_fd());
                within(PATIENCE, self.await_end()).await;
            }
            // First, so that the next try finds this one over.
            drop(self);
            return conclude(&holder, is_forced, &peer, failure);
        }
        conclude(&holder, is_forced, &peer, failure);
        while !has_failed && lock(&holder.0).ring.is_some() {
            if within(IDLE_PERIOD, self.await_end()).await.is_some()
                || !std::mem::take(&mut lock(&holder.0).was_used)
            {
                holder.retire();
            }
        }
        // A frozen peer keeps the memory alive, so the grant must wait for it.
        self.await_end().await;
    }

    async fn call(&self, message: Message, fd: Option<OwnedFd>) -> Result<Message> {
        self.say(&message, fd)?;
        match self.hear().await?.0 {
            Message::Refusal { reason, passing: true } => Err(error!(Limit, "the peer says: {reason}")),
            Message::Refusal { reason, .. } => Err(error!(Refused, "the peer says: {reason}")),
            Message::Mismatch => Err(error!(Mismatch, "wrong bytes came out of it at the peer")),
            answer => Ok(answer),
        }
    }

    /// Leaves the ring's grant in `grant` once the peer may have the memory.
    async fn set_up(
        &self,
        device: &Arc<dyn Device>,
        address: u64,
        grant: &mut Option<Arc<Grant>>,
    ) -> Result<()> {
        let Message::Ready = self.call(Message::Ask { address }, None).await? else {
            return Err(out_of_turn());
        };
        let granted = lock(&self.rings.budget).grant(device.name(), &self.holder, &self.rings.counters)?;
        let (bytes, trial, kept) = (granted.bytes, self.rings.trial(device)?, granted.clone());
        let ring = self.ring_of(device, device.map_shared(bytes, None)?, move |socket| {
            sys::finish_sending(socket.as_raw_fd());
            drop(kept);
        });
        let fd = ring.memory().export()?;
        *grant = Some(granted);
        let Message::Ready = self.call(Message::Ring { bytes }, Some(fd)).await? else {
            return Err(out_of_turn());
        };
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            let put = lock(&trial).put(ring.memory(), 2 * round)?;
            let Message::Times { ring_ns, staging_ns } = self.call(Message::Trial, None).await? else {
                return Err(out_of_turn());
            };
            let theirs =
                Times { ring: Duration::from_nanos(ring_ns), staging: Duration::from_nanos(staging_ns) };
            rounds.push(lock(&trial).take(ring.memory(), 2 * round + 1)?.slower(put).slower(theirs));
        }
        let why = Times::judge(&rounds, self.rings.is_forced)?;
        log::info!(
            "using a GPU ring of {} MiB on {} to {}, because {why}",
            bytes >> 20,
            device.name(),
            self.peer
        );
        self.holder.install(ring);
        Ok(())
    }
}
