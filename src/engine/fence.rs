//! Fencing a peer off, and finding out whom a user's name for it means.
//!
//! Epochs go by the name that a peer gives itself. The user may know it by another, and a stock peer
//! has no epoch at all. So a fence succeeds only if the name is known to lead to a Weir peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::peer::Nature;
use super::segments::trimmed;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::runtime::within;
use crate::base::sync::lock;

/// For a peer that has no connection, to say who it is. With the rest, the call stays under 1 s.
const ASKING_LIMIT: Duration = Duration::from_millis(500);

impl Engine {
    /// Closes every path from a Weir peer and raises its epoch, with no help from it. On success, no
    /// write that it submitted before the call lands afterwards.
    pub fn fence(self: &Arc<Self>, name: &str) -> Result<()> {
        let name = trimmed(name);
        self.directory.check_name(name)?;
        self.fence_named(name).map_err(|why| why.context(format_args!("cannot fence {name} off")))
    }

    fn fence_named(self: &Arc<Self>, name: &str) -> Result<()> {
        let opened = self.known(name).and_then(|(peer, _)| peer.nature());
        let has_called = lock(&self.own.epochs).knows(name).then(|| Nature::Weir(name.into()));
        let mut is_connected = false;
        // What is known goes first, so that no write lands while a silent peer is being asked.
        for nature in
            has_called.iter().chain(opened.iter().filter(|&opened| Some(opened) != has_called.as_ref()))
        {
            if let Nature::Weir(own_name) = nature {
                is_connected |= self.cut_off(own_name)?;
            }
        }
        if is_connected && opened != Some(Nature::Stock) {
            return Ok(());
        }
        // The name may have gone to another engine since it was last heard of.
        let remembered = opened.or(has_called);
        let nature = match self.ask_who(name) {
            Ok(Nature::Weir(own_name)) if remembered != Some(Nature::Weir(own_name.clone())) => {
                return self.cut_off(&own_name).map(drop);
            }
            Ok(nature) => nature,
            Err(why) if why.kind() == ErrorKind::Cancelled => return Err(why),
            Err(why) => remembered.ok_or_else(|| {
                error!(
                    Unreachable,
                    "no Weir peer has connected under that name, and it cannot be asked who it is ({why}); \
                     use the name that the peer has for itself, or open its segment while it runs"
                )
            })?,
        };
        match nature {
            Nature::Weir(_) => Ok(()),
            Nature::Own => {
                Err(error!(Invalid, "it is this engine; stop its own writes with weir_cancel_peer"))
            }
            Nature::Stock => Err(error!(
                Unsupported,
                "it is stock Mooncake or another version of Weir, which would send its writes again; unregister the memory instead"
            )),
        }
    }

    fn ask_who(self: &Arc<Self>, name: &str) -> Result<Nature> {
        if name == self.own.name {
            return Ok(Nature::Own);
        }
        let (engine, name, began) = (self.clone(), name.to_owned(), Instant::now());
        self.runtime.block_on(async move {
            let found = within(ASKING_LIMIT, engine.directory.find(&name, &engine.introduction())).await;
            let silent = || Err(error!(Timeout, "it did not answer within {ASKING_LIMIT:?}"));
            found.unwrap_or_else(silent).map(|found| Nature::of(&found, &engine)).or_else(|why| {
                // A store answers for a peer that is frozen or dead, and there a name has one spelling.
                let record = engine.directory.registry.as_ref().and_then(|registry| registry.recall(&name));
                let record = record.filter(|record| record.asked_at >= began).ok_or(why)?;
                Ok(if record.metadata.is_some() { Nature::Stock } else { Nature::Weir(name.as_str().into()) })
            })
        })
    }

    /// Gives whether the peer had a stream.
    fn cut_off(&self, own_name: &str) -> Result<bool> {
        lock(&self.own.epochs).raise(own_name, Instant::now());
        let mut closed = 0;
        for target in self.links.targets.each() {
            // A worker that has stopped has no connections.
            closed += target.with(|target| target.close_where(|hello| hello.name == own_name)).unwrap_or(0);
        }
        self.links.rdma.get().map_or(Ok(()), |rdma| rdma.cut_off(own_name))?;
        Ok(closed > 0)
    }
}
