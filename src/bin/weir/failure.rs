//! Why a command failed: a sentence for the user, and an exit code for a script.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Failure>;

/// Each value is the exit code. 2 is clap's, for bad usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Failed = 1,
    /// This machine lacks the link or the memory.
    Unavailable = 3,
    WrongBytes = 4,
    /// What a shell reports for a command that SIGPIPE ended.
    OutputClosed = 141,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
}

macro_rules! failure {
    ($kind:ident, $($message:tt)+) => {
        $crate::failure::Failure { kind: $crate::failure::Kind::$kind, message: format!($($message)+) }
    };
}
pub(crate) use failure;

impl Failure {
    pub fn context(self, what: impl std::fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }

    pub fn report(&self) -> ExitCode {
        // A reader such as `head` leaves on purpose.
        if self.kind != Kind::OutputClosed {
            let _ = writeln!(io::stderr(), "error: {}", self.message);
        }
        ExitCode::from(self.kind as u8)
    }
}
