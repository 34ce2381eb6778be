//! Encoding and decoding only. Every decoder takes any bytes without panicking.

pub mod gpu_ring;
pub mod handshake;
pub mod metadata;
pub mod mooncake_tcp;
pub mod pairing;
#[cfg(test)]
mod properties;
pub mod record;
pub mod refusal;
pub mod rpc;
pub mod steering;
pub mod stream;
pub mod topology;

use std::fmt;

use serde::{Deserialize, Serialize};

/// Names one start of one engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Identity(pub u128);

impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", self.0)
    }
}

impl From<Identity> for String {
    fn from(identity: Identity) -> Self {
        identity.to_string()
    }
}

impl TryFrom<String> for Identity {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    Read,
    Write,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notice {
    pub name: Vec<u8>,
    pub text: Vec<u8>,
}

impl Notice {
    /// Name and text together. Mooncake's own limit is a little under this.
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn bytes(&self) -> usize {
        self.name.len() + self.text.len()
    }
}

pub fn encode_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("wire structs have only string keys")
}

/// Reads `null` as the empty value, which is how Mooncake's JSON library writes an untouched list.
fn or_default<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
