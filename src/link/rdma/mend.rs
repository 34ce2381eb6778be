//! Makes the RPCs that a rail asks for, on the control thread: one task for each path in need.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Context;
use super::lookup::Lookup;
use super::rail::{Rail, Step};
use crate::base::error::{Result, error};
use crate::base::panics::surviving_panic;
use crate::base::runtime::{back_off, sleep};
use crate::directory::Directory;
use crate::flow::PathId;
use crate::link::worker::Worker;
use crate::wire::handshake::Handshake;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;

struct Mender {
    rail: Arc<Worker<Rail>>,
    lane: PathId,
    lookup: Lookup,
    directory: Arc<Directory>,
    caller: Arc<SegmentMetadata>,
}

/// `caller` is how this engine describes itself when it asks for a descriptor.
pub fn serve(rail: &Arc<Worker<Rail>>, lookup: Lookup, context: &Context, caller: &Arc<SegmentMetadata>) {
    let (weak, runtime, directory, caller) =
        (Arc::downgrade(rail), context.runtime.clone(), context.directory.clone(), caller.clone());
    let call_mender = move |lane| {
        if let Some(rail) = weak.upgrade() {
            runtime.spawn(
                Mender {
                    rail,
                    lane,
                    lookup: lookup.clone(),
                    directory: directory.clone(),
                    caller: caller.clone(),
                }
                .run(),
            );
        }
    };
    let _ = rail.with(|rail| rail.call_mender = Box::new(call_mender));
}

impl Mender {
    async fn run(self) {
        let mut waited_for = 0;
        while let Ok(failures) = self.rail.with(|rail| rail.failures(self.lane)) {
            if failures > std::mem::replace(&mut waited_for, failures) {
                sleep(back_off(failures - 1)).await;
            }
            let Ok(Some((address, step))) = self.rail.with(|rail| rail.next_step(self.lane)) else { return };
            if let Err(why) = surviving_panic(self.take(address, step)).await.flatten() {
                let _ = self.rail.with(|rail| rail.handle_failure(self.lane, &why));
            }
        }
    }

    async fn take(&self, address: SocketAddr, step: Step) -> Result<()> {
        let (attempt, request) = match step {
            Step::Handshake { attempt, request } => (attempt, request),
            Step::Refresh { name, is_stock } => {
                let found = self.directory.find_again(&name, address, is_stock, &self.caller).await?;
                return self.rail.with(|rail| rail.handle_descriptor(self.lane, &found))?;
            }
        };
        // Stock 0.3.9 refuses with `null`.
        let reply: Option<Handshake> = self.directory.call(address, Kind::Handshake, &request).await?;
        let reply = reply.ok_or_else(|| error!(Device, "it refused the RDMA handshake; check its log, and that MC_NUM_QP_PER_EP is the same on both sides"))?;
        if request.closes() {
            return self.rail.with(|rail| rail.handle_closed(self.lane, attempt, &reply))?;
        } else if let Err(why) = self.lookup.find_sender_of(&reply).await {
            return self.rail.with(|rail| rail.handle_no_route(self.lane, attempt, &reply, why))?;
        } else if let Some(ready) = self.rail.with(|rail| rail.handle_reply(self.lane, attempt, &reply))?? {
            // Only the peer's own transfers wait for this, and it dials by itself if it never comes.
            let _ = self.directory.call::<Option<Handshake>>(address, Kind::Handshake, &ready).await;
        }
        Ok(())
    }
}
