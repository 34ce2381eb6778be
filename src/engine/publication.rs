//! Keeping this engine's metadata in a metadata store, if it has one.

use std::sync::{Arc, OnceLock};

use super::context::Context;
use super::describing::listing;
use crate::base::error::Result;
use crate::directory::owner::Claim;
use crate::directory::publisher::{Listing, Publisher};
use crate::wire::record;

#[derive(Default)]
pub struct Publication(OnceLock<Publisher>);

impl Publication {
    pub(super) fn start(&self, context: Arc<Context>, claim: Claim) -> Result<()> {
        let meta = record::RpcMeta {
            ip_or_host_name: context.address.host.clone(),
            rpc_port: context.rpc_port(),
            weir: Some(record::Extension {
                identity: context.own.identity,
                tcp_data_port: context.data_port,
            }),
        };
        let describe = move || context.has_transport().then(|| listing(&context));
        let _ = self.0.set(Publisher::start(claim, meta, Box::new(describe))?);
        Ok(())
    }

    pub(super) fn note_change(&self) {
        self.0.get().into_iter().for_each(Publisher::changed);
    }

    /// Returns once the store has both of this engine's records.
    pub fn publish_now(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |publisher| publisher.flush(Listing::Shown))
    }

    /// Takes the metadata out of the store. `None` if there is no store.
    pub(super) fn hide(&self) -> Option<Result<()>> {
        self.0.get().map(|publisher| publisher.flush(Listing::Hidden))
    }

    /// Gives the store a moment to take the latest changes, for stock peers that read them there.
    pub fn await_publication(&self) {
        self.0.get().into_iter().for_each(Publisher::hurry);
    }

    pub(super) fn stop(&self) {
        self.0.get().into_iter().for_each(Publisher::stop);
    }
}
