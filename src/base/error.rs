//! The one error type: a kind that maps to a C code, and a sentence for a person.

use std::fmt;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A bad argument, setting or handle.
    Invalid,
    /// A stated limit was reached.
    Limit,
    /// The address starts no region, or its region was unregistered under the work.
    NotRegistered,
    /// The range overlaps a region.
    Overlap,
    /// The batch still has unfinished tasks.
    Busy,
    /// The segment id names no peer.
    UnknownSegment,
    /// The metadata store could not be reached, refused, or answered nonsense.
    Store,
    /// The target refused the remote range.
    Refused,
    /// No connection to the peer could be made.
    Unreachable,
    /// `WEIR_ALLOW` or `WEIR_KEY_FILE`, on either side, keeps the two apart.
    Denied,
    /// The peer died, restarted or fenced this engine off with work under way.
    PeerLost,
    /// The peer sent something that breaks the protocol.
    Protocol,
    /// The work ran out of time and was stopped.
    Timeout,
    /// A wait ran out of time, and the work goes on.
    StillRunning,
    /// What is known of a peer may be out of date. Never shown to a caller.
    Stale,
    Cancelled,
    Unsupported,
    /// A NIC or an accelerator failed or refused.
    Device,
    /// The operating system refused, or Weir met a fault of its own.
    Internal,
}

/// Cheap to clone, because one cause often ends thousands of descriptors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: printable(&message.to_string()).into() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Puts `context` in front of the sentence.
    #[must_use]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{context}: {self}"))
    }

    #[must_use]
    pub fn with_kind(&self, kind: ErrorKind) -> Self {
        Self { kind, message: self.message.clone() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// `error!(Kind, "format", ..)` builds an [`Error`].
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::base::error::Error::new($crate::base::error::ErrorKind::$kind, format_args!($($text)+))
    };
}
pub(crate) use error;

/// Sentences quote users and peers, so they are cut here.
const SENTENCE_MAX_BYTES: usize = 2048;

/// Makes `text` one bounded line that cannot forge a log entry, steer a terminal or end a C string.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len().min(SENTENCE_MAX_BYTES));
    for character in text.chars() {
        if line.len() >= SENTENCE_MAX_BYTES {
            line.push_str("...");
            break;
        } else if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_peer_stays_one_bounded_line() {
        assert_eq!(error!(Protocol, "{}", "a\nb\0\x1b[0m é").message(), "a\\nb\\u{0}\\u{1b}[0m é");
        assert_eq!(printable(&"x".repeat(1 << 20)).len(), SENTENCE_MAX_BYTES + 3);
    }
}
