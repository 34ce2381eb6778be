//! What a GPU's trials have chosen, for the log and for `weir doctor`.

use std::fmt;

use crate::base::error::{ErrorKind, Result};

#[derive(Clone)]
pub struct Choice {
    /// Such as `copy kernel`.
    pub subject: &'static str,
    pub outcome: Outcome,
    pub why: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Used,
    /// It is turned off, slower, or more than the driver can do.
    Unused,
    /// It gave wrong bytes, or failed after its trial.
    Faulty,
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = if self.outcome == Outcome::Used { "" } else { "not " };
        write!(out, "the {} is {not}used: {}", self.subject, self.why)
    }
}

impl Choice {
    /// From what a trial has said for its subject, or against it.
    pub(super) fn after(subject: &'static str, tried: Result<String>) -> Self {
        let outcome = match &tried {
            Ok(_) => Outcome::Used,
            Err(why) if why.kind() == ErrorKind::Mismatch => Outcome::Faulty,
            Err(_) => Outcome::Unused,
        };
        Self { subject, outcome, why: tried.unwrap_or_else(|why| why.to_string()) }
    }

    pub(super) fn logged(self, gpu: &str) -> Self {
        let level = if self.outcome == Outcome::Faulty { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{gpu}: {self}");
        self
    }
}
