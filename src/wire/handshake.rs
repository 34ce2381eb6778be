//! Mooncake's queue-pair handshake. Request and reply have the same shape.

use serde::{Deserialize, Serialize};

use super::{Identity, or_default};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Handshake {
    /// The sender's `<engine name>@<device>`.
    pub local_nic_path: String,
    pub peer_nic_path: String,
    #[serde(deserialize_with = "or_default")]
    pub qp_num: Vec<u32>,
    pub local_gid: String,
    pub local_lid: u32,
    /// Present if the sender knows the third step, and true in that step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_ack: Option<bool>,
    /// Empty on success, else the reason for refusing.
    pub reply_msg: String,
    /// Named as in the metadata.
    #[serde(rename = "weir_v2", skip_serializing_if = "Option::is_none")]
    pub weir: Option<Extension>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    pub identity: Identity,
    /// Rises with each set of queue pairs that the sender makes, so that a late message is known as one.
    pub attempt: u64,
    pub mtu: u32,
    /// The epoch that the sender holds the receiver to.
    pub epoch: u64,
    /// The sender's. The receiver posts only with metadata of this key epoch, or a later one.
    #[serde(default)]
    pub key_epoch: u64,
    /// The sender's share of the first packet sequence number.
    pub psn: u32,
    /// The request offers no pairs. It asks that those of the sender's earlier attempts be closed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub closes: bool,
}

impl Handshake {
    pub fn refusal(reason: impl ToString) -> Self {
        Self { reply_msg: reason.to_string(), ..Self::default() }
    }

    pub fn closes(&self) -> bool {
        self.weir.is_some_and(|weir| weir.closes)
    }

    pub fn identity(&self) -> Option<Identity> {
        self.weir.map(|weir| weir.identity)
    }
}

pub fn nic_path(engine: &str, device: &str) -> String {
    format!("{engine}@{device}")
}

/// The engine's name and the device's.
pub fn split_nic_path(path: &str) -> Option<(&str, &str)> {
    path.rsplit_once('@')
}
