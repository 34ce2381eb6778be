//! How far Mooncake's handshake has come for one endpoint, in either role.

use std::time::{Duration, Instant};

use crate::wire::Identity;
use crate::wire::handshake::{Extension, Handshake};

/// In one handshake. Stock's default is 2.
pub const QPS_MAX: usize = 256;

/// Once to four times this.
const THIRD_STEP_WAIT: Duration = Duration::from_millis(50);

/// The refusal that a Weir peer answers with new queue pairs. Peers match this text.
pub const QPS_SPENT: &str = "those queue pairs, or later ones, have been connected before";

#[derive(Default)]
pub struct HandshakeState {
    /// Whom the queue pairs are connected to, once they are.
    pub far: Option<Far>,
    /// The peer's queue pairs that already send to these, if its request was answered without connecting.
    pub promised_to: Option<Vec<u32>>,
    /// This side has sent a request with these queue pairs.
    pub is_offered: bool,
    /// A request from the peer has been answered with these queue pairs.
    pub is_answered: bool,
    /// Until then the peer's third step is waited for, and this side does not dial.
    pub confirmed_by: Option<Instant>,
    /// The peer's are known to be connected too.
    pub is_ready: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Far {
    pub qps: Vec<u32>,
    pub attempt: u64,
    /// The epoch that the peer holds this engine to.
    pub epoch: u64,
    /// Metadata of an earlier one may hold keys that the peer has given out again.
    pub key_epoch: u64,
}

/// What the reply to this side's request means for its queue pairs.
pub enum Verdict {
    Join,
    /// Both sides dialled, and the peer's own request has joined them.
    Joined,
    Changed,
}

impl Far {
    pub fn of(message: &Handshake) -> Self {
        let Extension { attempt, epoch, key_epoch, .. } = message.weir.unwrap_or_default();
        Self { qps: message.qp_num.clone(), attempt, epoch, key_epoch }
    }
}

impl HandshakeState {
    /// Two sides that dial in step would replace each other's queue pairs for ever, so `chance` varies the wait.
    pub fn note_answer(&mut self, now: Instant, chance: u32) {
        if !std::mem::replace(&mut self.is_answered, true) && self.far.is_some() {
            self.confirmed_by = Some(now + THIRD_STEP_WAIT * (1 + chance % 4));
        }
    }

    pub fn awaits_third_step(&self, now: impl Fn() -> Instant) -> bool {
        !self.is_ready && self.confirmed_by.is_some_and(|by| now() < by)
    }

    /// Old stock dials again only after it has reset its queue pairs, which may keep their numbers.
    pub fn is_spent_by(&self, request: &Handshake) -> bool {
        self.is_answered && self.far.is_some() && request.ready_ack.is_none()
    }

    pub fn judge(&self, reply: &Handshake) -> Verdict {
        match &self.far {
            None if self.promised_to.as_ref().is_none_or(|qps| *qps == reply.qp_num) => Verdict::Join,
            Some(far) if *far == Far::of(reply) => Verdict::Joined,
            _ => Verdict::Changed,
        }
    }
}

/// A closed queue pair's number can go to a new one while the old far end still sends, say after a fence. The NIC
/// tells the two senders apart only by sequence number, so each start and each attempt begins far from the others.
pub fn psn_share(own: Identity, attempt: u64) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = (own.0 as u64).wrapping_mul(GOLDEN_RATIO).rotate_left(32).wrapping_add(attempt);
    (seed.wrapping_mul(GOLDEN_RATIO) >> 40) as u32
}

/// It comes from both sides, because a late copy of a request can make new queue pairs, under the old numbers, for a
/// peer that has had its answer already.
pub fn first_packet(own_share: u32, far_share: u32) -> u32 {
    own_share.wrapping_add(far_share) % (1 << 24)
}
