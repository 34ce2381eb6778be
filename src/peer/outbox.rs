//! The actions that a router has yet to give out, and when it next looks at its paths.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::messages::{Action, Config, Place, Report};
use crate::base::runtime::jittered_back_off;
use crate::flow::PathId;
use crate::link::machine::Command;

pub struct Outbox {
    pub config: Config,
    actions: VecDeque<Action>,
    serial: u64,
    pub rebalance_at: Option<Instant>,
    /// The earliest `WakeAt` that is still to come.
    timer: Option<Instant>,
}

impl Outbox {
    pub fn new(config: Config) -> Self {
        Self { config, actions: VecDeque::new(), serial: 0, rebalance_at: None, timer: None }
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn pop(&mut self) -> Option<Action> {
        let action = self.actions.pop_front();
        if action.is_none() {
            // A job of a thousand pieces must not leave each peer with room for them.
            self.actions.shrink_to(4);
        }
        action
    }

    pub fn command(&mut self, place: Place, command: Command) {
        self.push(Action::Command(place, command));
    }

    pub fn report(&mut self, report: Report) {
        self.push(Action::Report(report));
    }

    /// Never 0.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// No other peer has it.
    pub fn path_id(&self, number: u64) -> PathId {
        self.config.peer << 32 | u64::from(number as u32)
    }

    /// Any number that differs between pairs of engines, so that they do not all take the same NIC, or pause alike.
    pub fn turn(&self) -> usize {
        usize::from((self.config.own.0 as u16).wrapping_add(self.config.peer as u16))
    }

    pub fn back_off(&mut self, failures: u32) -> Duration {
        let seed = (self.config.own.0 as u64 ^ self.path_id(self.serial)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        jittered_back_off(failures, seed >> 32)
    }

    pub fn rebalance_by(&mut self, time: Instant) {
        self.rebalance_at = Some(self.rebalance_at.map_or(time, |at| at.min(time)));
    }

    pub fn note_timer(&mut self, now: Instant) {
        self.timer.take_if(|timer| *timer <= now);
    }

    pub fn wake_by(&mut self, time: Instant) {
        if self.timer.is_none_or(|timer| time < timer) {
            self.timer = Some(time);
            self.push(Action::WakeAt(time));
        }
    }
}
