//! Whose a name in a metadata store is. Nothing there expires, so a record's owner is asked whether it lives.

use std::sync::Arc;
use std::time::Duration;

use super::Directory;
use super::conversation::converse;
use super::registry::{Registry, address_of};
use super::tls::Venue;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::{Runtime, within};
use crate::wire::metadata::{Extension, SegmentMetadata};
use crate::wire::record::RpcMeta;
use crate::wire::rpc::Kind;
use crate::wire::{Identity, encode_json};

/// An engine that accepts a connection and then says nothing for this long is frozen, not dead.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// A round is lost only to an engine that takes the name, and the next one only if that engine has gone again.
const ROUNDS_MAX: usize = 8;

/// This engine's claim to a name.
pub struct Claim {
    pub directory: Arc<Directory>,
    pub registry: Arc<Registry>,
    pub runtime: Runtime,
    pub name: String,
    pub identity: Identity,
}

pub enum Owner {
    Nobody,
    This,
    /// A crash left a record, which may be unreadable.
    Dead(Option<RpcMeta>),
}

impl Claim {
    fn key(&self) -> String {
        self.registry.keys.rpc_meta(&self.name)
    }

    fn record(&self) -> Result<Option<Vec<u8>>> {
        self.registry.store.get(&self.key())
    }

    fn is_this(&self, meta: &RpcMeta) -> bool {
        meta.weir.is_some_and(|weir| weir.identity == self.identity)
    }

    /// Deletes both keys, unless `record` has been replaced.
    fn remove(&self, record: &[u8]) -> Result<()> {
        self.registry.store.delete_if(&self.key(), record, &self.registry.keys.metadata(&self.name))
    }

    /// Makes `own` the name's record, and gives whether it was not before. Fails if another engine lives under the name.
    pub fn take(&self, own: &RpcMeta) -> Result<bool> {
        for round in 0..ROUNDS_MAX {
            let record = self.record()?;
            if let Owner::This = self.owner_of(record.as_deref(), Some(own))? {
                return Ok(round > 0);
            }
            record.map(|dead| self.remove(&dead)).transpose()?;
            if self.registry.store.create(&self.key(), &encode_json(own))? {
                return Ok(true);
            }
        }
        Err(error!(
            Store,
            "the metadata store refused {ROUNDS_MAX} times to create {:?}; check its log, and that no other engine \
             has this name",
            self.key()
        ))
    }

    /// Deletes the keys, if they are still this engine's.
    pub fn give_up(&self) -> Result<()> {
        let is_own = |record: &Vec<u8>| serde_json::from_slice(record).is_ok_and(|meta| self.is_this(&meta));
        self.record()?.filter(is_own).map_or(Ok(()), |record| self.remove(&record))
    }

    /// Fails if another engine lives under the name. Blocks. `own` is this engine's record, once it has a port.
    pub fn owner(&self, own: Option<&RpcMeta>) -> Result<Owner> {
        self.owner_of(self.record()?.as_deref(), own)
    }

    fn owner_of(&self, record: Option<&[u8]>, own: Option<&RpcMeta>) -> Result<Owner> {
        match record.map(|record| serde_json::from_slice::<RpcMeta>(record).ok()) {
            None => Ok(Owner::Nobody),
            Some(Some(meta)) if self.is_this(&meta) => Ok(Owner::This),
            // This engine has the port now.
            Some(Some(meta)) if own.is_some_and(|own| address_of(own) == address_of(&meta)) => {
                Ok(Owner::Dead(Some(meta)))
            }
            Some(Some(meta))
                if self.runtime.block_on(lives(
                    self.directory.clone(),
                    meta.clone(),
                    self.name.clone(),
                    self.identity,
                ))? =>
            {
                let (name, address) = (&self.name, address_of(&meta)?);
                Err(error!(
                    Invalid,
                    "the name {name:?} belongs to a live engine at {address}; choose another, or stop that engine"
                ))
            }
            Some(meta) => Ok(Owner::Dead(meta)),
        }
    }
}

/// A host that cannot be reached at all counts as dead: that is how an engine that has moved finds its old one.
async fn lives(directory: Arc<Directory>, meta: RpcMeta, name: String, own: Identity) -> Result<bool> {
    let unknown = |why: Error| why.context(format_args!("cannot tell whether the owner of {name:?} lives"));
    let Ok(host) = address_of(&meta) else { return Ok(false) };
    let addresses = match directory.in_time(directory.resolve(&host)).await {
        Err(why) if why.kind() == ErrorKind::Unreachable => Vec::new(),
        addresses => addresses.map_err(unknown)?,
    };
    for address in addresses {
        let mut peer = match directory.dial(address).await {
            Err(why) if matches!(why.kind(), ErrorKind::Unreachable | ErrorKind::Timeout) => continue,
            socket => socket.map_err(unknown)?.into(),
        };
        let question = SegmentMetadata {
            protocol: "tcp".into(),
            weir: Some(Extension { identity: own, host: None }),
            ..SegmentMetadata::default()
        };
        let ask = async {
            // Stock has no key, and neither the question nor the answer gives access to anything.
            if meta.weir.is_some() {
                directory.prove_key(&mut peer, Venue::Tcp).await?;
            }
            converse::<Option<SegmentMetadata>>(&mut peer, Kind::Metadata, &question).await
        };
        // The port may have gone to another engine since. With a store, stock answers `null`.
        match within(ANSWER_LIMIT, ask).await {
            None => return Ok(true),
            Some(Ok(Some(other))) if other.name == name && other.identity() != Some(own) => return Ok(true),
            Some(Ok(None)) if meta.weir.is_none() => return Ok(true),
            // An engine that is overloaded hangs up too.
            Some(Err(why)) if why.kind() != ErrorKind::Protocol => return Err(unknown(why)),
            Some(_) => {}
        }
    }
    Ok(false)
}
