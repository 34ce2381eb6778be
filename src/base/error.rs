//! The one error type: a kind that maps to a C code, and a sentence for a person.

use std::borrow::Cow;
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
    /// `WEIR_VERIFY` found different bytes at the two ends.
    Mismatch,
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
    let text = shortened(text);
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    if line.len() > SENTENCE_MAX_BYTES { shortened(&line).into_owned() } else { line }
}

/// Cuts the middle out, because the cause and the cure stand before a long quotation or after it.
fn shortened(text: &str) -> Cow<'_, str> {
    const KEPT_BYTES: usize = (SENTENCE_MAX_BYTES - "...".len()) / 2;
    if text.len() <= SENTENCE_MAX_BYTES {
        return text.into();
    }
    let (head, tail) =
        (text.floor_char_boundary(KEPT_BYTES), text.ceil_char_boundary(text.len() - KEPT_BYTES));
    format!("{}...{}", &text[..head], &text[tail..]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_peer_stays_one_bounded_line() {
        assert_eq!(error!(Protocol, "{}", "a\nb\0\x1b[0m é").message(), "a\\nb\\u{0}\\u{1b}[0m é");
        for filling in ["x", "é", "\0"] {
            let quoted = filling.repeat(1 << 12);
            let why = error!(Invalid, "the name {quoted} is too long").context("call");
            let text = why.message();
            assert!(text.starts_with("call: the name ") && text.ends_with(" is too long"), "{text}");
            assert!(text.len() <= SENTENCE_MAX_BYTES);
        }
    }
}
