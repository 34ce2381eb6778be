//! The thread that makes a rail's slow calls. A command takes effect as it begins, and is reported when it is over.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::world::World;
use crate::link::rdma::rail::{Done, Firmware};

pub struct FirmwareThread {
    firmware: Arc<Firmware>,
    running: RefCell<Option<Done>>,
    busy_until: Cell<Instant>,
}

impl FirmwareThread {
    pub fn new(now: Instant, firmware: Arc<Firmware>) -> Self {
        Self { firmware, running: None.into(), busy_until: now.into() }
    }

    pub fn step_if_due(&self, world: &World, now: Instant) -> bool {
        if now < self.busy_until.get() {
            return false;
        } else if let Some(done) = self.running.take() {
            self.firmware.finish(Ok(done));
            return true;
        }
        let Some(call) = self.firmware.begin() else { return false };
        world.fabric().spent = Duration::ZERO;
        self.running.replace(Some(call()));
        let fabric = world.fabric();
        let is_slow = !fabric.is_hollow && fabric.dice.one_in(16);
        let delay = if is_slow { fabric.dice.delay(Duration::from_millis(10)) } else { Duration::ZERO };
        self.busy_until.set(now + fabric.spent + delay);
        true
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        Some(self.busy_until.get()).filter(|&until| until > now)
    }
}
