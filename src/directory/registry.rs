//! Looking peers up in a metadata store, and remembering them for when it is down.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::de::DeserializeOwned;

use super::store::{self, RedisLogin, Store};
use crate::base::error::{ErrorKind, Result, error};
use crate::base::name::Name;
use crate::base::settings::StoreSettings;
use crate::base::sync::lock;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::record::{Keys, RpcMeta};

/// As many as an engine has peers.
const REMEMBERED_MAX: usize = 65_536;

pub struct Registry {
    pub store: Box<dyn Store>,
    pub keys: Keys,
    remembered: Mutex<HashMap<String, Arc<Record>>>,
}

/// What the store said of one peer.
pub struct Record {
    pub address: Name,
    /// Only for a stock peer. A Weir peer is asked itself, which is never stale.
    pub metadata: Option<SegmentMetadata>,
    pub asked_at: Instant,
}

pub fn address_of(meta: &RpcMeta) -> Result<Name> {
    Ok(Name { port: Some(meta.rpc_port), ..Name::parse_host(&meta.ip_or_host_name)? })
}

impl Registry {
    pub fn open(connection: &str, settings: &StoreSettings) -> Result<Self> {
        let login = RedisLogin {
            username: settings.redis_username.clone(),
            password: settings.redis_password.as_ref().map(|password| password.0.clone()),
            database: settings.redis_database,
        };
        let keys = Keys::new(settings.cluster.as_deref());
        Ok(Self { store: store::open(connection, login)?, keys, remembered: Mutex::default() })
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let absent = || {
            error!(
                Unreachable,
                "the metadata store has no key {key:?}; check the name, MC_METADATA_CLUSTER_ID and that the peer runs"
            )
        };
        // The value is not quoted: a server that answers nonsense may be echoing credentials.
        serde_json::from_slice(&self.store.get(key)?.ok_or_else(absent)?).map_err(|_| {
            error!(
                Store,
                "the metadata store's value for {key:?} is not a Mooncake record; restart that peer"
            )
        })
    }

    /// Blocks.
    pub fn fetch(&self, name: &str) -> Result<Arc<Record>> {
        let asked_at = Instant::now();
        let meta: RpcMeta = self.get(&self.keys.rpc_meta(name))?;
        let address = address_of(&meta)
            .map_err(|why| why.context("its record in the metadata store").with_kind(ErrorKind::Store))?;
        let metadata = meta.weir.is_none().then(|| self.get(&self.keys.metadata(name))).transpose()?;
        // Weir may have taken the name between the two reads, and its listing lacks what a Weir caller needs.
        let metadata = metadata
            .filter(|listed: &SegmentMetadata| listed.weir.is_none() && listed.other_version().is_none());
        let record = Arc::new(Record { address, metadata, asked_at });
        let mut remembered = lock(&self.remembered);
        if remembered.get(name).map_or(remembered.len() < REMEMBERED_MAX, |old| old.asked_at < asked_at) {
            remembered.insert(name.to_owned(), record.clone());
        }
        Ok(record)
    }

    pub fn recall(&self, name: &str) -> Option<Arc<Record>> {
        lock(&self.remembered).get(name).cloned()
    }

    pub fn forget(&self, name: &str) {
        lock(&self.remembered).remove(name);
    }
}
