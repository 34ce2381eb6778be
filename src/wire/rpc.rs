//! Mooncake's RPC framing: a length, a type byte and JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::refusal::Refusal;
use crate::base::error::{Result, error};

pub const LENGTH_BYTES: usize = 8;

/// Mooncake owns these numbers, so Weir adds none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Handshake = 0,
    Metadata = 1,
    Notify = 2,
    Probe = 3,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notify {
    pub name: String,
    /// In a reply, empty means refused.
    pub notify_msg: String,
}

pub fn encode(kind: Kind, body: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; LENGTH_BYTES];
    frame.push(kind as u8);
    serde_json::to_writer(&mut frame, body).expect("wire structs have only string keys");
    let length = (frame.len() - LENGTH_BYTES) as u64;
    frame[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    frame
}

/// Reads as a failure in each kind of reply. Stock logs the `protocol` of metadata that it cannot use.
#[derive(Serialize, Deserialize)]
struct Refused {
    /// First, so that the start of a reply shows it.
    weir_refusal: Refusal,
    protocol: String,
    reply_msg: String,
}

pub fn encode_refusal(kind: Kind, refusal: &Refusal) -> Vec<u8> {
    let reason = || refusal.reason.clone();
    encode(kind, &Refused { weir_refusal: refusal.clone(), protocol: reason(), reply_msg: reason() })
}

pub fn decode_refusal(json: &[u8]) -> Option<Refusal> {
    let json = Some(json).filter(|json| json.starts_with(br#"{"weir_refusal":"#))?;
    decode_json(json).ok().map(|refused: Refused| refused.weir_refusal)
}

/// How many bytes follow `prefix`.
pub fn decode_length(prefix: &[u8], max_bytes: usize) -> Result<usize> {
    match prefix.try_into().map(u64::from_le_bytes) {
        Ok(length) if (1..=max_bytes as u64).contains(&length) => Ok(length as usize),
        _ => Err(error!(Protocol, "it sent no Mooncake RPC frame of 1 to {max_bytes} bytes; check the port")),
    }
}

/// Splits what follows the length into the type and the JSON.
pub fn decode_kind(frame: &[u8]) -> Result<(Kind, &[u8])> {
    let kinds = [Kind::Handshake, Kind::Metadata, Kind::Notify, Kind::Probe];
    let known = frame.split_first().and_then(|(&kind, json)| Some((*kinds.get(usize::from(kind))?, json)));
    known.ok_or_else(|| error!(Protocol, "it sent an RPC of an unknown type"))
}

pub fn decode_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|why| error!(Protocol, "it sent JSON that does not fit the protocol: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_length_type_json() {
        let frame = encode(Kind::Notify, &Notify { name: "a".into(), notify_msg: "b\"".into() });
        assert_eq!(
            frame,
            [&[32, 0, 0, 0, 0, 0, 0, 0, 2][..], br#"{"name":"a","notify_msg":"b\""}"#].concat()
        );
        assert_eq!(decode_length(&frame[..8], 32), Ok(32));
        assert!(decode_length(&frame[..8], 31).is_err());
        assert!(decode_length(&[0; 8], 32).is_err());
        assert!(decode_kind(&[4, b'{']).is_err());
    }
}
