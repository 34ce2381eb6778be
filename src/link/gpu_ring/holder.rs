//! Where a connection finds its ring, and where the conversation about it leaves its result.

use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::Instant;

use crate::base::error::ErrorKind;
use crate::base::sync::lock;
use crate::base::sys::Socket;
use crate::memory::GpuRing;

#[derive(Default)]
pub struct Holder(pub Mutex<State>);

#[derive(Default)]
pub struct State {
    pub ring: Option<Arc<GpuRing>>,
    /// It lives until this side has unmapped the ring, and the other has let go.
    pub socket: Weak<Socket>,
    /// A slot has been taken since this was last cleared.
    pub was_used: bool,
    /// The connection has ended.
    pub is_closed: bool,
    /// The initiator's conversation has no result yet. The waker hears when it has.
    pub is_pending: bool,
    pub waker: Option<Waker>,
    pub retry_at: Option<Instant>,
    /// Of the last conversation, if that failed.
    pub failure: Option<ErrorKind>,
}

impl Holder {
    pub fn install(&self, ring: Arc<GpuRing>) {
        let mut state = lock(&self.0);
        state.ring = Some(ring).filter(|_| !state.is_closed);
    }

    /// No new request gets the ring, so it goes with the last of its slots. Gives whether there was one.
    pub fn retire(&self) -> bool {
        let ring = lock(&self.0).ring.take();
        ring.is_some()
    }
}
