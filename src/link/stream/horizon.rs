//! What a target's newest generation was when each recent request arrived.
//!
//! A submit sends many requests before it hears its horizon, so they name their first one instead.

use std::collections::VecDeque;

use crate::wire::stream::{HORIZON_OF_REQUEST, UNANSWERED_MAX};

#[derive(Default)]
pub struct Horizons {
    requests: u64,
    /// From which request on each generation was the newest.
    changes: VecDeque<(u64, u64)>,
}

impl Horizons {
    /// Counts a request that asks for `asked`, and gives the horizon that applies to it.
    pub fn next(&mut self, asked: u64, generation: u64) -> u64 {
        if self.changes.back().is_none_or(|&(_, newest)| newest != generation) {
            self.changes.push_back((self.requests, generation));
        }
        while self.changes.get(1).is_some_and(|&(from, _)| from + UNANSWERED_MAX <= self.requests) {
            self.changes.pop_front();
        }
        self.requests += 1;
        let Some(request) = asked.checked_sub(HORIZON_OF_REQUEST) else { return asked.min(generation) };
        self.changes[self.changes.partition_point(|&(from, _)| from <= request).saturating_sub(1)].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::stream::NO_HORIZON;

    #[test]
    fn a_request_gets_the_horizon_of_the_one_that_it_names() {
        let mut horizons = Horizons::default();
        let steps = [
            (HORIZON_OF_REQUEST, 5),
            (HORIZON_OF_REQUEST, 6),
            (HORIZON_OF_REQUEST + 2, 6),
            (4, 7),
            (NO_HORIZON, 7),
        ];
        assert_eq!(steps.map(|(asked, generation)| horizons.next(asked, generation)), [5, 5, 6, 4, 7]);
        for request in 5..3 * UNANSWERED_MAX {
            let named = request.saturating_sub(UNANSWERED_MAX).max(5);
            assert_eq!(horizons.next(HORIZON_OF_REQUEST + named, 10 + request), 10 + named);
        }
        assert!(horizons.changes.len() as u64 <= UNANSWERED_MAX + 1);
    }
}
