//! What two engines say to set up a GPU ring, as `docs/stream-protocol.md` describes it.

use serde::{Deserialize, Serialize};

use super::encode_json;
use crate::base::error::{Result, error};

pub const SLOTS: u8 = 4;
pub const RING_MIN_BYTES: usize = 4 << 20;
/// A slot of this ring holds 512 pages of 16 KiB, beside which a launch and a wait count for little.
pub const RING_MAX_BYTES: usize = 32 << 20;
pub const SLOT_MAX_BYTES: u64 = RING_MAX_BYTES as u64 / SLOTS as u64;
pub const MESSAGE_MAX_BYTES: usize = 4096;

/// One packet. The initiator speaks first, and each of its messages gets one answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Message {
    /// Whether this address of the target's lies on a GPU.
    Ask {
        address: u64,
    },
    /// It comes with the memory's fd.
    Ring {
        bytes: usize,
    },
    /// The initiator has put the next round's pages into the ring.
    Trial,
    Ready,
    /// The target has found those pages, and put its own there.
    Times {
        ring_ns: u64,
        staging_ns: u64,
    },
    /// The target has found wrong bytes.
    Mismatch,
    /// `passing` if another address may fare better.
    Refusal {
        reason: String,
        passing: bool,
    },
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        encode_json(self)
    }

    pub fn decode(packet: &[u8]) -> Result<Self> {
        match serde_json::from_slice(packet) {
            Ok(Self::Ring { bytes })
                if !bytes.is_power_of_two() || !(RING_MIN_BYTES..=RING_MAX_BYTES).contains(&bytes) =>
            {
                Err(error!(Protocol, "it offered a GPU ring of {bytes} bytes"))
            }
            Ok(message) => Ok(message),
            Err(why) => Err(error!(Protocol, "it sent a broken message about a GPU ring: {why}")),
        }
    }
}
