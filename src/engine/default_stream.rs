//! Which default streams a job waits for before it starts: those of the GPUs here whose memory it may stage.

use super::driver::Peer;
use crate::base::error::Result;
use crate::link::job::Job;
use crate::memory::{Bindings, Mark, default_streams};
use crate::peer::Nature;

/// Marks those that are busy.
pub fn marks_for(peer: &Peer, job: &Job) -> Result<Vec<Mark>> {
    let (context, mut remote) = (&peer.context, Bindings::default());
    // Until the first connection, any name may turn out to be this engine's.
    if peer.look(|router| router.nature().is_none_or(|nature| *nature == Nature::Own)) {
        for descriptors in job.descriptors.chunks(4096) {
            let binder = context.regions.binder();
            descriptors.iter().for_each(|own| _ = binder.bind(&mut remote, own.remote, own.length));
        }
    }
    let regions =
        || job.bindings.regions().iter().chain(remote.regions()).filter(|own| own.spec.device.is_some());
    // What a NIC reads or writes directly waits for nothing, as with stock.
    if regions().next().is_none() || regions().all(|region| !region.is_staged()) && peer.sends_by_nic(job) {
        return Ok(Vec::new());
    }
    let streams = default_streams(regions().filter_map(|region| region.spec.device.as_ref()));
    streams.iter().filter_map(|stream| context.staging.marks.of_default(stream).transpose()).collect()
}
