//! etcd v3, through the JSON gateway that it serves beside gRPC on its client port.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use ureq::http::Method;

use super::Store;
use super::address::{host_and_port, malformed, split_scheme};
use super::web::{Reply, Server};
use crate::base::error::{Result, error};

pub const DEFAULT_PORT: u16 = 2379;

pub struct Etcd {
    members: Vec<Server>,
    /// Where calls start: the member that last took over.
    preferred: AtomicUsize,
}

#[derive(Deserialize)]
struct Answer {
    /// Tells etcd from any other server of JSON, whose reply would read as an absent key.
    #[serde(rename = "header")]
    _header: Map<String, Value>,
    #[serde(default)]
    kvs: Vec<Pair>,
    /// Whether a transaction's comparison held. Left out when false.
    #[serde(default)]
    succeeded: bool,
}

#[derive(Deserialize)]
struct Pair {
    /// Left out when empty.
    #[serde(default, deserialize_with = "from_base64")]
    value: Vec<u8>,
}

fn from_base64<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)
}

fn key_only(key: &str) -> Value {
    json!({ "key": BASE64_STANDARD.encode(key) })
}

fn pair(key: &str, value: &[u8]) -> Value {
    json!({ "key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value) })
}

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

impl Etcd {
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self> {
        if text.contains('@') {
            return Err(malformed("has a login for etcd, which is not supported", "give only host:port"));
        }
        let member = |text: &str| {
            let (scheme, rest) = split_scheme(text);
            if !matches!(scheme.as_deref(), None | Some("etcd" | "http" | "https")) {
                return Err(malformed(
                    "lists another kind of store among etcd's endpoints",
                    "give only host:port",
                ));
            }
            let name = host_and_port(rest.trim_end_matches('/'), default_port)?;
            Server::new(name, scheme.as_deref() == Some("https"), None)
        };
        let listed = text.split([',', ';']).map(str::trim).filter(|text| !text.is_empty());
        let members = listed.map(member).collect::<Result<Vec<_>>>()?;
        if members.is_empty() {
            return Err(malformed("lists no endpoint", "write etcd://host:port"));
        }
        Ok(Self { members, preferred: AtomicUsize::new(0) })
    }

    fn call(&self, verb: &str, key: &str, request: Value) -> Result<Answer> {
        let (target, request) = (format!("/v3/kv/{verb}"), request.to_string());
        let first = self.preferred.load(Relaxed);
        let mut failures = Vec::new();
        for index in (first..self.members.len()).chain(0..first) {
            let member = &self.members[index];
            match member.call(Method::POST, &target, Some(request.as_bytes())).and_then(decode) {
                Ok(value) => {
                    // A slow call must not undo the choice of a later one.
                    let _ = self.preferred.compare_exchange(first, index, Relaxed, Relaxed);
                    return Ok(value);
                }
                Err(why) => failures.push(format!("At {}, {why}", member.origin)),
            }
        }
        Err(error!(Store, "the metadata store etcd failed a {verb} of {key:?}. {}", failures.join(". ")))
    }
}

fn decode(Reply { status, body }: Reply) -> std::result::Result<Answer, String> {
    let foreign =
        || format!("the reply (status {status}) is not etcd's; check that this is etcd's client port");
    match status {
        200 => serde_json::from_slice(&body).map_err(|_| foreign()),
        404 => Err("there is no JSON gateway (status 404); set `enable-grpc-gateway: true` in etcd's \
                    configuration file, and name a member of etcd 3.4 or later, not a gRPC proxy"
            .into()),
        _ => {
            let Refusal { message } = serde_json::from_slice(&body).map_err(|_| foreign())?;
            let cure = if message.contains("too large") || message.contains("larger than max") {
                "register fewer regions, or raise etcd's --max-request-bytes"
            } else if message.contains("database space exceeded") {
                "its history has filled its quota: run `etcdctl compact --physical REVISION`, \
                 `etcdctl defrag --cluster` and `etcdctl alarm disarm`, and start etcd with \
                 --auto-compaction-retention=1h"
            } else {
                "check etcd's health and its log"
            };
            Err(format!("it answered \"{message:.200}\"; {cure}"))
        }
    }
}

impl Store for Etcd {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.call("range", key, key_only(key))?.kvs.pop().map(|pair| pair.value))
    }

    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call("put", key, pair(key, value)).map(drop)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.call("deleterange", key, key_only(key)).map(drop)
    }

    fn create(&self, key: &str, value: &[u8]) -> Result<bool> {
        let is_absent =
            json!({ "key": BASE64_STANDARD.encode(key), "target": "CREATE", "create_revision": 0 });
        let request = json!({ "compare": [is_absent], "success": [{ "request_put": pair(key, value) }] });
        Ok(self.call("txn", key, request)?.succeeded)
    }

    fn delete_if(&self, key: &str, value: &[u8], companion: &str) -> Result<()> {
        let mut is_unchanged = pair(key, value);
        is_unchanged["target"] = "VALUE".into();
        let deletions = [key, companion].map(|key| json!({ "request_delete_range": key_only(key) }));
        self.call("txn", key, json!({ "compare": [is_unchanged], "success": deletions })).map(drop)
    }
}
