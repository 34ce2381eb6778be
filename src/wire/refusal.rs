//! Why an engine will not talk to a caller.

use serde::{Deserialize, Serialize};

use super::stream::encode_greeting_with;

/// Starts the refusal that stands in place of a TLS handshake. It is no start of a TLS record.
pub const MAGIC: [u8; 8] = *b"WEIRAUTH";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    /// A limit was reached, so trying again may help.
    #[serde(default)]
    pub passing: bool,
}

/// Every release reads this form, so a caller of any version learns why it is refused.
#[derive(Serialize)]
#[serde(tag = "step", rename_all = "snake_case")]
enum Tagged<'a> {
    Refusal(&'a Refusal),
}

impl Refusal {
    /// For a caller that has a key.
    pub fn encode(&self) -> Vec<u8> {
        encode_greeting_with(MAGIC, &Tagged::Refusal(self))
    }
}

/// Whether a caller's first eight bytes begin a TLS ClientHello. As an RPC length they are far above any limit.
pub fn is_client_hello(start: &[u8]) -> bool {
    matches!(start, [22, 3, _, _, _, 1, ..])
}
