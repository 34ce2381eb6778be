//! Lets a withdrawal find the jobs that are on their way from one link to another, and hold up none of them.
//!
//! A withdrawal is announced, visits each link, and then waits for the moves of its jobs that have begun. A job that
//! arrives at a link meanwhile is checked against it there.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sync::{Condvar, Mutex, lock, wait_while};
use crate::base::error::Error;

/// An engine's. `S` selects jobs.
pub struct Withdrawals<S> {
    state: Mutex<State<S>>,
    arrived: Condvar,
}

struct State<S> {
    under_way: BTreeMap<u64, (S, Error)>,
    /// Each with the selections that would take one of its jobs.
    moves: BTreeMap<u64, Vec<S>>,
    last_number: u64,
}

/// In force until it is dropped.
pub struct Withdrawal<S>(Arc<Withdrawals<S>>, u64);

/// Held by jobs from leaving one link, under its lock, until they are in another or have ended.
pub struct Move<S>(Arc<Withdrawals<S>>, u64);

impl<S> Default for Withdrawals<S> {
    fn default() -> Self {
        let state = State { under_way: BTreeMap::new(), moves: BTreeMap::new(), last_number: 0 };
        Self { state: Mutex::new(state), arrived: Condvar::new() }
    }
}

impl<S: PartialEq> State<S> {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn has_move_for(&self, withdrawal: u64, newest: u64) -> bool {
        self.moves.range(..=newest).any(|(_, selections)| selections.contains(&self.under_way[&withdrawal].0))
    }
}

impl<S: PartialEq> Withdrawals<S> {
    pub fn announce(self: &Arc<Self>, selection: S, why: &Error) -> Withdrawal<S> {
        let state = &mut *lock(&self.state);
        let number = state.next_number();
        state.under_way.insert(number, (selection, why.clone()));
        Withdrawal(self.clone(), number)
    }

    pub fn begin_move(self: &Arc<Self>, selections: Vec<S>) -> Move<S> {
        let state = &mut *lock(&self.state);
        let number = state.next_number();
        state.moves.insert(number, selections);
        Move(self.clone(), number)
    }
}

impl<S: PartialEq> Withdrawal<S> {
    /// Comes after the visits. A move that begins later takes no selected job, because no link has one.
    pub fn await_moves(self) {
        let state = lock(&self.0.state);
        let newest = state.last_number;
        drop(wait_while(&self.0.arrived, state, None, |state| state.has_move_for(self.1, newest)));
    }

    /// For a caller that cannot block: gives a test of whether `await_moves`, if it were called now, has returned.
    #[cfg(test)]
    pub fn watch_moves(&self) -> impl Fn() -> bool {
        let newest = lock(&self.0.state).last_number;
        move || !lock(&self.0.state).has_move_for(self.1, newest)
    }
}

impl<S: Clone> Move<S> {
    /// To be asked under the lock of the link that takes the job.
    pub fn withdrawals(&self) -> Vec<(S, Error)> {
        lock(&self.0.state).under_way.values().cloned().collect()
    }
}

impl<S> Drop for Withdrawal<S> {
    fn drop(&mut self) {
        lock(&self.0.state).under_way.remove(&self.1);
    }
}

impl<S> Drop for Move<S> {
    fn drop(&mut self) {
        lock(&self.0.state).moves.remove(&self.1);
        self.0.arrived.notify_all();
    }
}
