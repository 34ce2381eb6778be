//! This engine's descriptor, and keeping it in a metadata store.

use std::sync::Arc;

use super::Engine;
use crate::base::error::Result;
use crate::directory::gate::NEEDS_KEY;
use crate::directory::owner::Claim;
use crate::directory::publisher::{Listing, Publisher};
use crate::memory::Region;
use crate::wire::metadata::{Buffer, Extension, SegmentMetadata};
use crate::wire::{mooncake_tcp, record, stream};

/// Who a descriptor is for. An engine without RDMA gives each reader a TCP descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reader {
    StockTcp,
    StockRdma,
    /// The only one that gets Weir's fields for each region, because stock reads no more than 1 MiB.
    WeirRdma,
}

/// `nics` is 0 for a descriptor without RDMA. With it, each part of the region is an entry.
fn buffers_of(region: &Region, nics: usize, reader: Reader) -> impl Iterator<Item = Buffer> {
    let (keys, length) = (region.keys.get().filter(|_| nics > 0), region.spec.length);
    let is_for_weir = reader == Reader::WeirRdma;
    let part_bytes = keys.map_or(length, |keys| keys.part_bytes);
    let location = match region.spec.location.as_str() {
        // Stock voids a descriptor with an unnamed buffer.
        "" => "*",
        // These are shares of the whole region.
        location if location.starts_with("segments:") && part_bytes < length => "*",
        location => location,
    };
    (0..length).step_by(part_bytes as usize).map(move |offset| Buffer {
        name: location.into(),
        addr: region.start() + offset,
        length: part_bytes.min(length - offset),
        lkey: vec![0; nics],
        // Stock voids a descriptor with a buffer that lacks keys.
        rkey: (0..nics).map(|nic| keys.map_or(0, |keys| keys.at(offset).0[nic].remote)).collect(),
        weir_generation: is_for_weir.then_some(region.generation),
        weir_staged: is_for_weir && nics > 0 && keys.is_none(),
    })
}

impl Engine {
    fn without_buffers(&self, may_use_rdma: bool) -> SegmentMetadata {
        let common = SegmentMetadata {
            name: self.own.name.clone(),
            tcp_data_port: self.data_port,
            tcp_data_host: self.address.host.clone(),
            tcp_proto_version: mooncake_tcp::VERSION,
            weir: Some(Extension { identity: self.own.identity, host: self.host.clone() }),
            weir_version: Some(stream::VERSION),
            ..SegmentMetadata::default()
        };
        match self.links.rdma.get().filter(|_| may_use_rdma) {
            Some(rdma) => SegmentMetadata {
                protocol: "rdma".into(),
                devices: rdma.devices(),
                priority_matrix: (*rdma.topology()).clone(),
                ..common
            },
            None => SegmentMetadata { protocol: "tcp".into(), ..common },
        }
    }

    /// All that a peer needs to know of a caller.
    pub(super) fn introduction(&self) -> SegmentMetadata {
        self.without_buffers(true)
    }

    pub(super) fn descriptor(&self, reader: Reader) -> SegmentMetadata {
        // The protocol is read before the keys, so that an RDMA descriptor never lacks them.
        let metadata = self.without_buffers(reader != Reader::StockTcp);
        let regions = self.regions.snapshot();
        let open = regions.iter().filter(|region| region.spec.remote_accessible);
        SegmentMetadata {
            buffers: open.flat_map(|region| buffers_of(region, metadata.devices.len(), reader)).collect(),
            ..metadata
        }
    }

    /// What a metadata store shows. Only stock peers read it, so with a key it has no address and no RDMA key.
    fn listing(&self) -> SegmentMetadata {
        if self.settings.key.is_none() {
            return self.descriptor(Reader::StockRdma);
        }
        // Stock logs a protocol that it does not know.
        SegmentMetadata {
            name: self.own.name.clone(),
            protocol: NEEDS_KEY.into(),
            ..SegmentMetadata::default()
        }
    }

    pub(super) fn publish(self: &Arc<Self>, claim: Claim) -> Result<()> {
        let meta = record::RpcMeta {
            ip_or_host_name: self.address.host.clone(),
            rpc_port: self.address.port.expect("the port is bound"),
            weir: Some(record::Extension { identity: self.own.identity, tcp_data_port: self.data_port }),
        };
        let engine = self.clone();
        let describe = move || engine.has_transport().then(|| engine.listing());
        let _ = self.publisher.set(Publisher::start(claim, meta, Box::new(describe))?);
        Ok(())
    }

    /// These regions have come or gone.
    pub(super) fn note_regions(&self, regions: &[Arc<Region>]) {
        if self.settings.key.is_none() && regions.iter().any(|region| region.spec.remote_accessible) {
            self.publisher.get().into_iter().for_each(Publisher::changed);
        }
    }

    pub(super) fn republish(&self) {
        self.publisher.get().into_iter().for_each(Publisher::changed);
        self.await_publication();
    }

    /// Returns once the store, if there is one, has both of this engine's records.
    pub fn publish_now(&self) -> Result<()> {
        self.publisher.get().map_or(Ok(()), |publisher| publisher.flush(Listing::Shown))
    }

    /// Gives a metadata store a moment to take the latest changes, for stock peers that read them there.
    pub fn await_publication(&self) {
        self.publisher.get().into_iter().for_each(Publisher::hurry);
    }
}
