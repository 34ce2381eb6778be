//! Decides whether a burst's payload takes the connection's GPU ring.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::link::job::Job;
use crate::link::pipe::channel::Channel;
use crate::memory::{GpuRing, Slot};

#[derive(Default)]
pub struct RingUse {
    /// The one that the last slot was taken from.
    ring: Weak<GpuRing>,
    /// The remote address for which a ring is being set up.
    asked_for: Option<u64>,
    was_refused: bool,
}

pub enum Route {
    Stream,
    Slot(Arc<Slot>),
    /// Until there is a `result`.
    Wait,
}

impl RingUse {
    /// A connection whose slots are all out takes no turns, as if it had no credit. So its batches keep their order.
    pub fn is_full(&self) -> bool {
        self.ring.upgrade().is_some_and(|ring| ring.is_full())
    }

    /// Gives once whether the ring that was asked for has come.
    pub fn result(&mut self, channel: &Channel) -> Option<bool> {
        self.asked_for?;
        channel
            .pipe
            .gpu_ring()?
            .result()
            .inspect(|has_ring| (self.asked_for, self.was_refused) = (None, !has_ring))
    }

    pub fn route(&mut self, now: Instant, job: &Job, channel: &Channel) -> Route {
        let Some((end, gpu)) = channel.pipe.gpu_ring().and_then(|end| Some((end, job.gpu_for_ring()?)))
        else {
            return Route::Stream;
        };
        if let Some(ring) = end.ring() {
            self.ring = Arc::downgrade(&ring);
            return ring
                .is_reached_by(gpu)
                .then(|| ring.take_slot())
                .flatten()
                .inspect(|_| end.note_use())
                .map_or(Route::Stream, Route::Slot);
        }
        let (address, has_asked) = (job.descriptor(0).remote, &job.routing.has_asked_for_ring);
        // A forced ring is tried with no pause, so each job may be refused only once.
        let may_ask = !(end.is_forced() && self.was_refused && has_asked.load(Relaxed));
        if may_ask
            && self.asked_for.is_none()
            && end.ask(now, channel.pipe.fd(), gpu, address, &channel.staging_handle.waker)
        {
            self.asked_for = Some(address);
            has_asked.store(true, Relaxed);
        }
        let is_awaited = self.asked_for.is_some_and(|asked_for| may_ask || asked_for == address);
        // Its stream may wait for it, which puts the ring off.
        let may_wait = end.is_forced() && !job.routing.is_stream_ordered;
        if may_wait && is_awaited { Route::Wait } else { Route::Stream }
    }
}
