//! The messages by which two engines prove that they hold one key, before they say anything else.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::stream::encode_greeting_with;

/// As the stream's, it is far above any limit when it is read as an RPC length.
pub const MAGIC: [u8; 8] = *b"WEIRAUTH";
pub const METHOD: &str = "hmac-sha256";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    /// `to` is what the caller dialled.
    Offer {
        methods: Vec<String>,
        nonce: Bytes,
        to: String,
    },
    Challenge {
        method: String,
        nonce: Bytes,
    },
    Proof {
        proof: Bytes,
    },
    Refusal(Refusal),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    /// A limit was reached, so trying again may help.
    #[serde(default)]
    pub passing: bool,
}

/// Base64 on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Bytes(pub [u8; 32]);

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        BASE64_STANDARD.encode(bytes.0)
    }
}

impl TryFrom<String> for Bytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("expected 32 bytes in base64")
    }
}

impl Step {
    pub fn encode(&self) -> Vec<u8> {
        encode_greeting_with(MAGIC, self)
    }
}

/// What both proofs of one connection are made over.
pub struct Transcript<'a> {
    pub callers: Bytes,
    pub called: Bytes,
    pub to: &'a str,
}

impl Transcript<'_> {
    pub fn of_caller(&self) -> Vec<u8> {
        self.under(b"weir caller 1")
    }

    pub fn of_called(&self) -> Vec<u8> {
        self.under(b"weir called 1")
    }

    fn under(&self, role: &[u8]) -> Vec<u8> {
        [role, &self.callers.0, &self.called.0, self.to.as_bytes()].concat()
    }
}
