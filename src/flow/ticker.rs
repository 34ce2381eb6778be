//! When to look at deadlines.

use std::time::{Duration, Instant};

use super::DEADLINE_TICK;

/// Half the shortest `MC_TRANSFER_TIMEOUT`.
const CATCH_UP: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Ticker {
    next: Option<Instant>,
    catching_up: bool,
}

impl Ticker {
    /// A tick that comes very late shows that this process was stopped. Answers may be waiting unread,
    /// so the look is put off, but never twice running.
    pub fn is_due(&mut self, now: Instant) -> bool {
        if self.next.is_some_and(|next| now < next) {
            return false;
        }
        self.catching_up = !self.catching_up && self.next.is_some_and(|next| now > next + CATCH_UP);
        self.next = Some(now + if self.catching_up { CATCH_UP } else { DEADLINE_TICK });
        !self.catching_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_puts_the_look_off_once() {
        let (mut ticker, start) = (Ticker::default(), Instant::now());
        let due = [0, 49, 50, 9000, 9499, 20_000].map(|ms| ticker.is_due(start + Duration::from_millis(ms)));
        assert_eq!(due, [true, false, true, false, false, true]);
    }
}
