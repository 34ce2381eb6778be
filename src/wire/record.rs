//! The keys that an engine has in a metadata store, and the record that says where it listens.

use serde::{Deserialize, Serialize};

use super::Identity;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RpcMeta {
    pub ip_or_host_name: String,
    pub rpc_port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weir: Option<Extension>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    /// Tells an engine its own record from another's.
    pub identity: Identity,
    /// So that a restart can take the same port again.
    pub tcp_data_port: u16,
}

#[derive(Clone, Debug)]
pub struct Keys {
    prefix: String,
}

impl Keys {
    pub fn new(cluster: Option<&str>) -> Self {
        let cluster = cluster.map(|id| format!("{}/", id.strip_suffix('/').unwrap_or(id)));
        Self { prefix: format!("mooncake/{}", cluster.unwrap_or_default()) }
    }

    pub fn rpc_meta(&self, name: &str) -> String {
        format!("{}rpc_meta/{name}", self.prefix)
    }

    pub fn metadata(&self, name: &str) -> String {
        format!("{}{}{name}", self.prefix, if name.contains('/') { "" } else { "ram/" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_stocks() {
        assert_eq!(Keys::new(None).metadata("n:1"), "mooncake/ram/n:1");
        assert_eq!(Keys::new(Some("c")).metadata("a/b"), "mooncake/c/a/b");
        assert_eq!(Keys::new(Some("c/")).rpc_meta("a/b"), "mooncake/c/rpc_meta/a/b");
    }
}
