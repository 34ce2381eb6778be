//! Fencing a peer off, and finding out whom a user's name for it means.
//!
//! Epochs go by the name that a peer gives itself. The user may know it by another, and a stock peer
//! has no epoch at all. So a fence succeeds only if the name is known to lead to a Weir peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::dial::find;
use super::peers::{Peers, trimmed};
use crate::base::error::{ErrorKind, Result, error};
use crate::base::runtime::within;
use crate::base::sync::lock;
use crate::peer::Nature;

/// For a peer that has no connection, to say who it is. With the rest, the call stays under 1 s.
const ASKING_LIMIT: Duration = Duration::from_millis(500);

/// Closes every path from a Weir peer and raises its epoch, with no help from it. On success, no
/// write that it submitted before the call lands afterwards.
pub fn fence(context: &Arc<Context>, peers: &Peers, name: &str) -> Result<()> {
    let name = trimmed(name);
    context.directory.check_name(name)?;
    fence_named(context, peers, name).map_err(|why| why.context(format_args!("cannot fence {name} off")))
}

fn fence_named(context: &Arc<Context>, peers: &Peers, name: &str) -> Result<()> {
    let opened = peers.known(name).and_then(|peer| peer.look(|router| router.nature().cloned()));
    let has_called = lock(&context.own.epochs).knows(name).then(|| Nature::Weir(name.into()));
    let mut is_connected = false;
    // What is known goes first, so that no write lands while a silent peer is being asked.
    for nature in has_called.iter().chain(opened.iter().filter(|&opened| Some(opened) != has_called.as_ref()))
    {
        if let Nature::Weir(own_name) = nature {
            is_connected |= cut_off(context, own_name)?;
        }
    }
    if is_connected && opened != Some(Nature::Stock) {
        return Ok(());
    }
    // The name may have gone to another engine since it was last heard of.
    let remembered = opened.or(has_called);
    let nature = match ask_who(context, name) {
        Ok(Nature::Weir(own_name)) if remembered != Some(Nature::Weir(own_name.clone())) => {
            return cut_off(context, &own_name).map(drop);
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
        Nature::Own => Err(error!(Invalid, "it is this engine; stop its own writes with weir_cancel_peer")),
        Nature::Stock => Err(error!(
            Unsupported,
            "it is stock Mooncake or another version of Weir, which would send its writes again; unregister the memory instead"
        )),
    }
}

fn ask_who(context: &Arc<Context>, name: &str) -> Result<Nature> {
    if name == context.own.name {
        return Ok(Nature::Own);
    }
    let (shared, name, began) = (context.clone(), name.to_owned(), Instant::now());
    context.runtime.block_on(async move {
        let found = within(ASKING_LIMIT, find(&shared, &name)).await;
        let silent = || Err(error!(Timeout, "it did not answer within {ASKING_LIMIT:?}"));
        found.unwrap_or_else(silent).map(|found| Nature::of(&found, shared.own.identity)).or_else(|why| {
            // A store answers for a peer that is frozen or dead, and there a name has one spelling.
            let record = shared.directory.registry.as_ref().and_then(|registry| registry.recall(&name));
            let record = record.filter(|record| record.asked_at >= began).ok_or(why)?;
            Ok(if record.metadata.is_some() { Nature::Stock } else { Nature::Weir(name.as_str().into()) })
        })
    })
}

/// Gives whether the peer had a stream.
fn cut_off(context: &Context, own_name: &str) -> Result<bool> {
    lock(&context.own.epochs).raise(own_name, Instant::now());
    let mut closed = 0;
    for target in context.links.targets.each() {
        // A worker that has stopped has no connections.
        closed += target.with(|target| target.close_where(|hello| hello.name == own_name)).unwrap_or(0);
    }
    context.rdma().map_or(Ok(()), |rdma| rdma.cut_off(own_name))?;
    Ok(closed > 0)
}
