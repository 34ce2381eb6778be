//! Connecting one lane, and reconnecting it for as long as there is work.

use std::time::{Duration, Instant};

use super::outbox::Outbox;
use crate::base::error::{Error, ErrorKind};

/// A connection that lasted this long was no part of a storm.
const SETTLED: Duration = Duration::from_secs(1);
/// A port that accepts and then hangs up this many times running has no engine behind it.
const HANG_UPS_MAX: u32 = 4;

#[derive(Default)]
pub struct Lane {
    pub state: State,
    /// Names its latest dial, and the connection that came of it. Whatever names another is late.
    pub dial: u64,
    pub was_up: bool,
    failures: u32,
    hang_ups: u32,
}

#[derive(Default)]
pub enum State {
    #[default]
    Idle,
    Pausing {
        until: Instant,
    },
    Dialling,
    Up {
        since: Instant,
        renewal: Option<Renewal>,
    },
}

/// How a connection that still works is being brought up to date with its peer's metadata, and why.
pub enum Renewal {
    Fetching(Error),
    HangingUp(Error, Instant),
}

impl Lane {
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up { .. })
    }

    /// When its pause, or its wait for a hang-up, is over.
    pub fn due(&self) -> Option<Instant> {
        match self.state {
            State::Pausing { until } | State::Up { renewal: Some(Renewal::HangingUp(_, until)), .. } => {
                Some(until)
            }
            _ => None,
        }
    }

    /// Takes the end of its connection, or of an attempt. It pauses if it `has_work` and the cause may pass, and is
    /// otherwise idle. Gives the cause, as its users are to hear it.
    pub fn lose(&mut self, now: Instant, why: Error, has_work: bool, out: &mut Outbox) -> Error {
        if let State::Up { since, .. } = self.state {
            (self.was_up, self.hang_ups) = (true, 0);
            self.failures *= u32::from(now < since + SETTLED);
        } else {
            self.hang_ups = if why.kind() == ErrorKind::PeerLost { self.hang_ups + 1 } else { 0 };
        }
        let may_pass = matches!(why.kind(), ErrorKind::Timeout | ErrorKind::PeerLost | ErrorKind::Stale)
            && self.hang_ups < HANG_UPS_MAX;
        let has_gone = self.was_up && why.kind() == ErrorKind::Unreachable;
        if !(may_pass && has_work) {
            *self = Self::default();
        } else if why.kind() == ErrorKind::Stale {
            self.state = State::Pausing { until: now };
        } else {
            self.state = State::Pausing { until: now + out.back_off(self.failures) };
            self.failures += 1;
        }
        if has_gone { why.context("the peer has gone").with_kind(ErrorKind::PeerLost) } else { why }
    }
}
