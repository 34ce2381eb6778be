//! Whether the fabric's rails are isolated, so that a NIC reaches only its namesake. All of an engine's peers share this.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A NIC that has died looks like isolation, until the path from its namesake has failed too.
const PROOF_TIME: Duration = Duration::from_secs(2);
/// Only a peer with work probes its paths. If the witness has none, others find out for themselves after this.
const FINDING_LIFE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Isolation {
    origin: OnceLock<Instant>,
    /// In seconds from `origin`.
    holds_until: AtomicU64,
}

/// What one peer's paths show.
#[derive(Default)]
pub struct Witness {
    since: Option<Instant>,
}

impl Isolation {
    pub fn holds(&self, now: Instant) -> bool {
        let age = self.origin.get().map(|&origin| now.saturating_duration_since(origin));
        age.is_some_and(|age| age.as_secs() < self.holds_until.load(Relaxed))
    }
}

impl Witness {
    /// `shows_it` if a path across rails is silent, while the paths along both of those rails are not.
    /// Gives when to ask again.
    pub fn testify(&mut self, now: Instant, shows_it: bool, isolation: &Isolation) -> Option<Instant> {
        let proved_at = self.since.unwrap_or(now) + PROOF_TIME;
        self.since = shows_it.then(|| self.since.unwrap_or(now));
        if now < proved_at {
            return shows_it.then_some(proved_at);
        }
        let age = now.saturating_duration_since(*isolation.origin.get_or_init(|| now));
        isolation.holds_until.store(if shows_it { (age + FINDING_LIFE).as_secs() } else { 0 }, Relaxed);
        None
    }

    /// Whether another peer has found the rails isolated. A witness goes on probing, to find out if that ends.
    pub fn is_warned(&self, now: Instant, isolation: &Isolation) -> bool {
        self.since.is_none() && isolation.holds(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finding_needs_time_and_ends_with_its_cause_or_of_age() {
        let (began, isolation, mut witness) = (Instant::now(), Isolation::default(), Witness::default());
        let at = |seconds| began + Duration::from_secs(seconds);
        let is_warned = |seconds| Witness::default().is_warned(at(seconds), &isolation);
        let mut testify = |seconds, shows_it| {
            let again = witness.testify(at(seconds), shows_it, &isolation);
            assert!(!witness.is_warned(at(seconds), &isolation));
            (again, is_warned(seconds))
        };
        assert_eq!([testify(0, true), testify(1, false)], [(Some(at(2)), false), (None, false)]);
        assert_eq!([testify(3, true), testify(5, true)], [(Some(at(5)), false), (None, true)]);
        assert_eq!([is_warned(304), is_warned(305)], [true, false]);
        assert_eq!([testify(400, true), testify(401, false)], [(None, true), (None, false)]);
    }
}
