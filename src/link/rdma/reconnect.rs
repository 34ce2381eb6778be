//! Runs a rail's errands on the control thread, one task for each.

use std::sync::{Arc, OnceLock, Weak};

use super::lookup::Lookup;
use super::rail::{Answer, DRAIN_TIME, Errand, Rail, Runner};
use crate::base::error::{Result, error};
use crate::base::panics::surviving_panic;
use crate::base::runtime::{Runtime, back_off, sleep};
use crate::directory::Directory;
use crate::link::worker::Worker;
use crate::wire::handshake::Handshake;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;

pub struct Reconnector {
    /// Set as soon as the rail has been made.
    pub rail: OnceLock<Weak<Worker<Rail>>>,
    pub lookup: Lookup,
    pub directory: Arc<Directory>,
    /// How this engine describes itself when it asks for metadata.
    pub caller: Arc<SegmentMetadata>,
}

impl Reconnector {
    pub fn runner(self: Arc<Self>, runtime: Runtime) -> Runner {
        Box::new(move |path, errand| {
            let this = self.clone();
            runtime.spawn(async move {
                let answer = surviving_panic(this.run(errand)).await.flatten().unwrap_or_else(Answer::Failed);
                if let Some(rail) = this.rail.get().and_then(Weak::upgrade) {
                    rail.ask(move |rail| rail.handle_answer(path, answer));
                }
            });
        })
    }

    async fn run(&self, errand: Errand) -> Result<Answer> {
        match errand {
            Errand::Pause { failures } => sleep(back_off(failures.saturating_sub(1))).await,
            Errand::Fetch { name, address, is_stock } => {
                return self
                    .directory
                    .find_again(&name, address, is_stock, &self.caller)
                    .await
                    .map(Answer::Fetched);
            }
            Errand::Shake { address, attempt, request } => {
                // Stock 0.3.9 refuses with `null`.
                let reply: Option<Handshake> =
                    self.directory.call(address, Kind::Handshake, &request).await?;
                let reply = reply.ok_or_else(|| error!(Device, "it refused the RDMA handshake; check its log, and that MC_NUM_QP_PER_EP is the same on both sides"))?;
                return Ok(if request.closes() {
                    Answer::Closed { attempt, reply }
                } else {
                    Answer::Replied { attempt, route: self.lookup.find_sender_of(&reply).await, reply }
                });
            }
            Errand::Drain { attempt } => {
                sleep(DRAIN_TIME).await;
                return Ok(Answer::Drained { attempt });
            }
            Errand::Confirm { address, request } => {
                let _ = self.directory.call::<Option<Handshake>>(address, Kind::Handshake, &request).await;
            }
        }
        Ok(Answer::Done)
    }
}
