//! Whose a name in a metadata store is. Nothing there expires, so a record's owner is asked whether it lives.

use std::sync::Arc;
use std::time::Duration;

use super::Directory;
use super::registry::{Registry, address_of};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::{Runtime, within};
use crate::wire::Identity;
use crate::wire::descriptor::{Descriptor, Extension};
use crate::wire::record::RpcMeta;
use crate::wire::rpc::Kind;

/// An engine that accepts a connection and then says nothing for this long is frozen, not dead.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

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
    fn record(&self) -> Result<Option<Option<RpcMeta>>> {
        let value = self.registry.store.get(&self.registry.keys.rpc_meta(&self.name))?;
        Ok(value.map(|value| serde_json::from_slice(&value).ok()))
    }

    fn is_this(&self, meta: &RpcMeta) -> bool {
        meta.weir.is_some_and(|weir| weir.identity == self.identity)
    }

    pub fn is_held(&self) -> Result<bool> {
        Ok(self.record()?.flatten().is_some_and(|meta| self.is_this(&meta)))
    }

    /// Fails if another engine lives under the name. Blocks. `own` is this engine's record, once it has a port.
    pub fn owner(&self, own: Option<&RpcMeta>) -> Result<Owner> {
        match self.record()? {
            None => Ok(Owner::Nobody),
            Some(Some(meta)) if self.is_this(&meta) => Ok(Owner::This),
            // This engine has the port now, and its own WEIR_ALLOW may keep it from asking there.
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
    let addresses = match directory.patiently(directory.resolve(&host)).await {
        Err(why) if why.kind() == ErrorKind::Unreachable => Vec::new(),
        addresses => addresses.map_err(unknown)?,
    };
    for address in addresses {
        let socket = match directory.dial(address).await {
            Err(why) if matches!(why.kind(), ErrorKind::Unreachable | ErrorKind::Timeout) => continue,
            socket => socket.map_err(unknown)?,
        };
        let question = Descriptor {
            protocol: "tcp".into(),
            weir: Some(Extension { identity: own, host: None }),
            ..Descriptor::default()
        };
        let ask = async {
            // Stock has no key, and neither the question nor the answer gives access to anything.
            if meta.weir.is_some() {
                directory.prove_key(&socket, &super::proof::spell(address)).await?;
            }
            super::converse::<Option<Descriptor>>(&socket, Kind::Descriptor, &question).await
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
