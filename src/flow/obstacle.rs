//! What a flow says of a job that ran out of time.

use std::fmt;

/// What stands between a job and its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Connection,
    Answers { slices: u64 },
    Credit,
    EarlierWork,
    Held,
    Stream,
    TargetStream,
    TooLate,
    Turn,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection => out.write_str("a connection to the peer"),
            Self::Answers { slices: 1 } => out.write_str("the answer to 1 slice in flight"),
            Self::Answers { slices } => write!(out, "answers to {slices} slices in flight"),
            Self::Credit => out.write_str("credit, which earlier work holds"),
            Self::EarlierWork => out.write_str("room on the connection, behind earlier work"),
            Self::Held => {
                out.write_str("the peer's list of regions, a bounce buffer, or room on a slow link")
            }
            Self::Stream => out.write_str("earlier work on a CUDA stream"),
            Self::TargetStream => out.write_str("earlier work on the target's default CUDA stream"),
            Self::TooLate => out
                .write_str("nothing: a write stops just before its timeout, so that none of it lands later"),
            Self::Turn => out.write_str("its turn"),
        }
    }
}
