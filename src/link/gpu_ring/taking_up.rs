//! The target's side: it maps the caller's ring, takes part in its trial, and keeps it until the caller lets go.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::conversation::{Conversation, out_of_turn};
use crate::base::error::{ErrorKind, Result, error};
use crate::base::sync::lock;
use crate::link::admit::bind_remote;
use crate::memory::ring_trial::{ROUNDS, Times};
use crate::memory::{Bindings, Device};
use crate::wire::Op;
use crate::wire::gpu_ring::Message;
use crate::wire::stream::NO_HORIZON;

impl Conversation {
    pub async fn take_up(self) {
        match self.map_and_try().await {
            Ok(()) => self.await_end().await,
            Err(why) if why.kind() == ErrorKind::Mismatch => {
                log::warn!("taking no GPU ring from {}: {why}", self.peer);
                let _ = self.say(&Message::Mismatch, None);
            }
            Err(why) => {
                log::debug!("taking no GPU ring from {}: {why}", self.peer);
                let (reason, passing) = (format!("{:.512}", why.message()), why.kind() == ErrorKind::Limit);
                let _ = self.say(&Message::Refusal { reason, passing }, None);
            }
        }
        self.holder.retire();
    }

    /// Tells a caller no more than a read of the address would.
    fn gpu_at(&self, address: u64) -> Option<Arc<dyn Device>> {
        let mut bindings = Bindings::default();
        bind_remote(&self.rings.regions.binder(), &mut bindings, Op::Read, address, 1, NO_HORIZON).ok()?;
        bindings.only_gpu().cloned()
    }

    async fn map_and_try(&self) -> Result<()> {
        let (Message::Ask { address }, _) = self.hear().await? else { return Err(out_of_turn()) };
        let device =
            self.gpu_at(address).ok_or_else(|| error!(Limit, "its memory at {address:#x} is on no GPU"))?;
        self.say(&Message::Ready, None)?;
        let (Message::Ring { bytes }, Some(fd)) = self.hear().await? else { return Err(out_of_turn()) };
        let ring = self.ring_of(&device, device.map_shared(bytes, Some(fd.as_fd()))?, |_| ());
        drop(fd);
        let (trial, mut answer) = (self.rings.trial(&device)?, Message::Ready);
        for round in 0..ROUNDS {
            self.say(&answer, None)?;
            let (Message::Trial, _) = self.hear().await? else { return Err(out_of_turn()) };
            let taken = lock(&trial).take(ring.memory(), 2 * round)?;
            let Times { ring, staging } = lock(&trial).put(ring.memory(), 2 * round + 1)?.slower(taken);
            answer =
                Message::Times { ring_ns: ring.as_nanos() as u64, staging_ns: staging.as_nanos() as u64 };
        }
        drop(trial);
        // Before the last answer, which the first request may follow at once.
        self.holder.install(ring);
        self.say(&answer, None)
    }
}
