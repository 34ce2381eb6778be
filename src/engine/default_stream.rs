//! Which default streams a job waits for before it starts: those of the GPUs here whose memory it may stage.

use super::driver::Peer;
use crate::base::error::Result;
use crate::link::job::Job;
use crate::memory::{Bindings, Mark, Stream, default_streams};
use crate::peer::Nature;

/// Those of the GPUs here whose memory the job touches, and whether NICs do all of that.
fn streams_of(peer: &Peer, job: &Job) -> (Vec<Stream>, bool) {
    let mut remote = Bindings::default();
    // Until the first connection, any name may turn out to be this engine's.
    if peer.look(|router| router.nature().is_none_or(|nature| *nature == Nature::Own)) {
        for descriptors in job.descriptors.chunks(4096) {
            let binder = peer.context.regions.binder();
            descriptors.iter().for_each(|own| _ = binder.bind(&mut remote, own.remote, own.length));
        }
    }
    let regions =
        || job.bindings.regions().iter().chain(remote.regions()).filter(|own| own.spec.device.is_some());
    let streams = default_streams(regions().filter_map(|region| region.spec.device.as_ref()));
    let is_direct =
        streams.is_empty() || regions().all(|region| !region.is_staged()) && peer.sends_by_nic(job);
    (streams, is_direct)
}

/// Marks those that are busy. What a NIC reads or writes directly waits for nothing, as with stock.
pub fn marks_for(peer: &Peer, job: &Job) -> Result<Vec<Mark>> {
    let (streams, false) = streams_of(peer, job) else { return Ok(Vec::new()) };
    streams.iter().filter_map(|stream| peer.context.staging.marks.of_default(stream).transpose()).collect()
}

/// Whether CUDA is likely to copy the job's bytes here.
pub fn may_copy(peer: &Peer, job: &Job) -> bool {
    let (streams, is_direct) = streams_of(peer, job);
    let is_copied_anyway = || peer.context.settings.verify || peer.look(|router| router.may_pack(job));
    !is_direct || !streams.is_empty() && is_copied_anyway()
}
