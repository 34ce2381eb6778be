//! Why a command failed: a sentence for the user, and an exit code for a script.

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Failure>;

/// Each value is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failed = 1,
    /// Clap's code too.
    Usage = 2,
    /// This machine lacks the link or the memory.
    Unavailable = 3,
    WrongBytes = 4,
    /// The peer did not answer, or refused.
    Unreachable = 5,
    /// What a shell reports for a command that SIGPIPE ended.
    OutputClosed = 141,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
    /// The command's own JSON has said it.
    #[serde(skip)]
    pub is_reported: bool,
}

macro_rules! failure {
    ($kind:ident, $($message:tt)+) => {
        $crate::tool::failure::Failure::new($crate::tool::failure::Kind::$kind, format!($($message)+))
    };
}
pub(crate) use failure;

impl Failure {
    pub fn new(kind: Kind, message: String) -> Self {
        Self { kind, message, is_reported: false }
    }

    pub fn context(self, what: impl std::fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }
}
