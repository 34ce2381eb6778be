//! The kinds of link, and the figures of one link or NIC.

use std::fmt;
use std::sync::Mutex;
use std::time::Instant;

use super::meter::Meter;
use super::rate::Rate;
use crate::base::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    Rdma,
    Tcp,
    Shm,
    Local,
    MooncakeTcp,
}

impl LinkKind {
    pub const ALL: [Self; 5] = [Self::Rdma, Self::Tcp, Self::Shm, Self::Local, Self::MooncakeTcp];

    pub fn name(self) -> &'static str {
        ["rdma", "tcp", "shm", "local", "mooncake_tcp"][self as usize]
    }
}

/// What carries work: a link, or one NIC of it.
#[derive(Default)]
pub struct LinkMetrics {
    /// `None` for work that has found no link yet.
    pub link: Option<LinkKind>,
    pub nic: Option<String>,
    pub meter: Meter,
    rate: Mutex<Rate>,
}

impl fmt::Display for LinkMetrics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.link.map_or("no link", LinkKind::name))?;
        self.nic.iter().try_for_each(|nic| write!(out, " on {nic}"))
    }
}

impl LinkMetrics {
    pub(super) fn new(link: Option<LinkKind>, nic: Option<String>) -> Self {
        Self { link, nic, ..Self::default() }
    }

    /// Before a burst takes its credits.
    pub fn note_start(&self, now: Instant) {
        if self.nic.is_some() && self.meter.bytes_in_flight() == 0 {
            lock(&self.rate).resume(now);
        }
    }

    pub fn note_end(&self, now: Instant, moved_bytes: u64) {
        if self.nic.is_some()
            && let Some(rate) = lock(&self.rate).count(now, moved_bytes)
        {
            // 0 would read as not yet measured, and so as the port's full speed.
            self.meter.set_bytes_per_second(rate.max(1));
        }
    }
}
