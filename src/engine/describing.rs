//! This engine's metadata, for each kind of reader.

use std::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use crate::directory::gate::NEEDS_KEY;
use crate::memory::{Region, only_nic};
use crate::wire::metadata::{Buffer, Device, Extension, SegmentMetadata, encode_gid};
use crate::wire::{mooncake_tcp, steering, stream};

/// Who metadata is for. An engine without RDMA gives each reader that for TCP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    StockTcp,
    StockRdma,
    /// The only one that gets Weir's fields for each region, because stock reads no more than 1 MiB.
    WeirRdma,
    /// The engine's own program, which needs no steering.
    Own,
}

/// `places` are those of the listed NICs, and none for metadata without RDMA. With it, each MR of the region is an entry.
fn buffers_of(region: &Region, places: &[usize], reader: Reader) -> impl Iterator<Item = Buffer> {
    let nics = places.len();
    let (keys, length) = (region.keys.get().filter(|_| nics > 0), region.spec.length);
    let refuses = |&(_, &place): &(usize, &usize)| region.refusers() & only_nic(place) != 0;
    let refusers = places.iter().enumerate().filter(refuses).map(|(listed, _)| only_nic(listed)).sum();
    let is_for_weir = reader == Reader::WeirRdma;
    let part_bytes = keys.map_or(length, |keys| keys.part_bytes);
    let location = match region.location() {
        // Stock voids metadata with an unnamed buffer.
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
        // Stock voids metadata with a buffer that lacks keys.
        rkey: places.iter().map(|&nic| region.remote_key(offset, nic)).collect(),
        weir_generation: is_for_weir.then_some(region.generation),
        weir_staged: is_for_weir && nics > 0 && region.is_staged(),
        weir_packs: is_for_weir
            && nics > 0
            && region.spec.device.as_ref().is_some_and(|device| device.has_kernel()),
        weir_refusers: Some(refusers).filter(|&refusers| is_for_weir && nics > 0 && refusers != 0),
    })
}

/// Also gives the place of each listed NIC.
fn without_buffers(context: &Context, may_use_rdma: bool) -> (SegmentMetadata, Vec<usize>) {
    let common = SegmentMetadata {
        name: context.own.name.clone(),
        tcp_data_port: context.data_port,
        tcp_data_host: context.address.host.clone(),
        tcp_proto_version: mooncake_tcp::VERSION,
        weir: Some(Extension { identity: context.own.identity, host: context.host.clone() }),
        weir_version: Some(stream::VERSION),
        weir_verify: context.settings.verify,
        ..SegmentMetadata::default()
    };
    let Some((topology, nics)) = context.rdma().filter(|_| may_use_rdma).map(|rdma| rdma.listing()) else {
        return (SegmentMetadata { protocol: "tcp".into(), ..common }, Vec::new());
    };
    let (places, devices) = nics
        .into_iter()
        .map(|(place, nic)| {
            (place, Device { name: nic.name, lid: nic.lid.into(), gid: encode_gid(&nic.gid) })
        })
        .unzip();
    (
        SegmentMetadata { protocol: "rdma".into(), devices, priority_matrix: (*topology).clone(), ..common },
        places,
    )
}

/// All that a peer needs to know of a caller.
pub fn introduction(context: &Context) -> SegmentMetadata {
    SegmentMetadata { weir_network: context.network.clone(), ..without_buffers(context, true).0 }
}

pub fn metadata(context: &Context, reader: Reader) -> SegmentMetadata {
    // The protocol is read before the keys, so that RDMA metadata never lacks them.
    let (mut common, places) = without_buffers(context, reader != Reader::StockTcp);
    common.weir_key_epoch = (reader == Reader::WeirRdma).then(|| context.own.keys.epoch());
    let (SegmentMetadata { devices, priority_matrix: matrix, .. }, mut buffers) = (&mut common, Vec::new());
    for region in context.regions.snapshot().iter().filter(|region| region.spec.remote_accessible) {
        let first = buffers.len();
        buffers.extend(buffers_of(region, &places, reader));
        let Some(keys) = region.keys.get().filter(|_| reader == Reader::StockRdma) else { continue };
        let has_key = Vec::from_iter(places.iter().map(|&nic| keys.at(0, nic).is_some()));
        if has_key.contains(&true) && has_key.contains(&false) {
            let name = steering::restrict(matrix, devices, region.location(), &has_key);
            buffers[first..].iter_mut().for_each(|buffer| buffer.name.clone_from(&name));
        }
    }
    if reader == Reader::StockRdma {
        steering::fix_numbers(matrix, devices);
    }
    SegmentMetadata {
        buffers,
        // A lane beside RDMA may share memory too.
        weir_network: context.network.clone().filter(|_| reader == Reader::WeirRdma),
        ..common
    }
}

/// What a metadata store shows. Only stock peers read it, so with a key it has no address and no RDMA key.
pub fn listing(context: &Context) -> SegmentMetadata {
    if context.settings.key.is_none() {
        // A store has one record, and stock peers that are on TCP could not read the other.
        let began_on_tcp = context.notes.began_on_tcp.load(Relaxed);
        return metadata(context, if began_on_tcp { Reader::StockTcp } else { Reader::StockRdma });
    }
    // Stock logs a protocol that it does not know.
    SegmentMetadata {
        name: context.own.name.clone(),
        protocol: NEEDS_KEY.into(),
        ..SegmentMetadata::default()
    }
}
