//! One connection's end of its ring, whether or not it has one yet.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::conversation::Conversation;
use super::holder::Holder;
use super::offering::conclude;
use super::rings::GpuRings;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, Socket};
use crate::memory::{Device, GpuRing};

/// No call waits for the peer or for the driver.
pub struct RingEnd {
    rings: Arc<GpuRings>,
    holder: Arc<Holder>,
    peer: Arc<str>,
    is_target: bool,
}

impl RingEnd {
    pub fn initiator(rings: &Arc<GpuRings>, peer: &str) -> Self {
        Self { rings: rings.clone(), holder: Arc::default(), peer: peer.into(), is_target: false }
    }

    pub fn target(rings: &Arc<GpuRings>, peer: &str) -> Self {
        Self { rings: rings.clone(), holder: Arc::default(), peer: peer.into(), is_target: true }
    }

    pub fn is_forced(&self) -> bool {
        self.rings.is_forced
    }

    pub fn ring(&self) -> Option<Arc<GpuRing>> {
        lock(&self.holder.0).ring.clone()
    }

    /// Keeps the ring from being given back as idle.
    pub fn note_use(&self) {
        lock(&self.holder.0).was_used = true;
    }

    /// Whether the last `ask` has brought a ring, once that is known.
    pub fn result(&self) -> Option<bool> {
        let state = lock(&self.holder.0);
        (!state.is_pending).then_some(state.failure.is_none())
    }

    fn converse(&self, socket: Socket) -> Result<Conversation> {
        let (runtime, socket) = (self.rings.runtime()?, Arc::new(socket));
        lock(&self.holder.0).socket = Arc::downgrade(&socket);
        let Self { rings, holder, peer, .. } = self;
        Ok(Conversation { rings: rings.clone(), runtime, holder: holder.clone(), socket, peer: peer.clone() })
    }

    /// Begins to set up a ring between `device` and the GPU that has the peer's `address`, and gives `true`, unless
    /// it is too soon. `stream` is the connection's socket. `waker` hears of the result.
    pub fn ask(
        &self,
        now: Instant,
        stream: RawFd,
        device: &Arc<dyn Device>,
        address: u64,
        waker: &Waker,
    ) -> bool {
        let mut state = lock(&self.holder.0);
        let is_pausing =
            state.retry_at.is_some_and(|at| now < at) || state.failure == Some(ErrorKind::Mismatch);
        if is_pausing || state.is_pending || state.socket.strong_count() > 0 {
            return false;
        }
        (state.is_pending, state.waker) = (true, Some(waker.clone()));
        drop(state);
        let call = |(ours, theirs): (Socket, OwnedFd)| {
            sys::send(stream, &[0], Some(theirs.as_raw_fd())).map(|_| ours)
        };
        // A child that kept the peer's end would hide that the peer has let go.
        let socket = sys::between_forks(|| Socket::pair().and_then(call))
            .map_err(|why| error!(Internal, "cannot pass a socket: {why}"));
        match socket.and_then(|socket| self.converse(socket)) {
            Ok(conversation) => {
                conversation.runtime.clone().spawn(conversation.offer(device.clone(), address))
            }
            Err(why) => conclude(&self.holder, self.is_forced(), &self.peer, Some(why)),
        }
        true
    }

    /// Takes an fd that the peer has passed on the connection's socket. A caller gets one conversation at a time.
    pub fn take_up(&self, passed: OwnedFd) {
        let socket = Socket::new(passed);
        let is_free = self.is_target && lock(&self.holder.0).socket.strong_count() == 0;
        if is_free
            && matches!(socket.own_address(), Ok(None))
            && let Ok(conversation) = self.converse(socket)
        {
            conversation.runtime.clone().spawn(conversation.take_up());
        }
    }
}

impl Drop for RingEnd {
    fn drop(&mut self) {
        let mut state = lock(&self.holder.0);
        state.is_closed = true;
        // A target does not wait for a caller that may be frozen.
        state.socket.upgrade().filter(|_| self.is_target).inspect(|socket| socket.finish_receiving());
        drop(state);
        self.holder.retire();
    }
}
