//! Finding a peer, choosing its link, and opening one lane to it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde_json::{Value, json};

use super::choice::explain;
use super::context::Context;
use super::describing::introduction;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::{Choice, LinkKind};
use crate::base::name::Name;
use crate::directory::Found;
use crate::directory::pairing::pair;
use crate::link::failures::restarted;
use crate::link::gpu_ring::RingEnd;
use crate::link::mooncake_tcp::Dialect;
use crate::link::rdma::Rdma;
use crate::link::stream::greeting::{Welcomed, dial_shm, dial_tcp, offer_memory};
use crate::peer::{Connected, Staged, Way};
use crate::wire::Identity;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;
use crate::wire::stream::{Hello, VERSION};

/// As in `Action::Dial`.
#[derive(Clone, Copy)]
pub struct Dial {
    pub lane: usize,
    /// For the target, which keeps the later of two connections.
    pub attempt: u64,
    pub only: Option<Identity>,
    pub is_spare: bool,
    pub is_for_packing: bool,
    /// The peer is on RDMA and must stay there, because only a connection for RDMA renews its rails.
    pub has_nics: bool,
}

pub async fn find(context: &Context, name: &str) -> Result<Found> {
    context.directory.find(name, &introduction(context)).await
}

/// `ring_paths` gives the rails and the peer's NICs that may work for a stream over RDMA, best first.
pub async fn connect(
    context: &Context,
    peer: u64,
    name: &str,
    Dial { lane, attempt, only, is_spare, is_for_packing, has_nics }: Dial,
    ring_paths: impl FnOnce(&Rdma, &Found) -> Vec<(usize, String)>,
) -> Result<(Connected, Option<Choice>)> {
    if is_spare && !context.has_room_for_lanes() {
        return Err(error!(Limit, "this engine has too many streams for an extra lane"));
    }
    let _counted = (lane > 0).then(|| context.notes.lane_dials.clone());
    // Work waits there, and needs its deadline kept, whichever link it gets.
    context.links.stream(peer, lane).start()?;

    let found = Arc::new(find(context, name).await?);
    context.check_version(&found.metadata)?;
    if lane > 0 && (only.is_none() || found.metadata.identity() != only) {
        return Err(restarted().with_kind(ErrorKind::Unreachable));
    }
    let rdma = context.rdma().filter(|_| (lane == 0 || is_for_packing) && found.metadata.offers_rdma());
    let way_over = |rdma: &Rdma| {
        // The topology first, so that it names no NIC that the list lacks.
        let topology = rdma.regions.topology();
        rdma.start_threads().map(|()| Way::Rdma(rdma.names(), topology))
    };
    let Some(weir) = found.metadata.weir.as_ref().filter(|weir| weir.identity != context.own.identity) else {
        let way = match (&found.metadata.weir, rdma) {
            (Some(_), _) => Way::Local,
            (None, Some(rdma)) => way_over(rdma)?,
            (None, None) => way_to_stock(context, &found).await?,
        };
        let link = match way {
            Way::Local => Some(LinkKind::Local),
            Way::Rdma(..) => Some(LinkKind::Rdma),
            Way::MooncakeTcp(..) => {
                context.links.stock_initiators.of(peer).start().map(|()| Some(LinkKind::MooncakeTcp))?
            }
            Way::Stream | Way::None(_) => None,
        };
        let choice = link.map(|link| explain(context, &found, link, None));
        return Ok((Connected { found, stream: None, way }, choice));
    };
    // By name, so that a peer that was forgotten and opened again still closes its old connection.
    let mut channel = DefaultHasher::new();
    name.hash(&mut channel);
    let mut hello = Hello {
        versions: vec![VERSION],
        name: context.own.name.clone(),
        identity: context.own.identity,
        channel: channel.finish().wrapping_add(lane as u64),
        attempt,
        extra: is_spare,
        ring: None,
    };

    let (mut stream, mut shm_failure) = (None, None);
    let comes_before_rdma = lane == 0 && !has_nics && context.prefers_shm_to(&found.metadata);
    if comes_before_rdma || rdma.is_none() && context.shares_host_with(&found.metadata) {
        let is_asked_for = comes_before_rdma || context.settings.named_socket_directory.is_some();
        let level = if is_asked_for { log::Level::Warn } else { log::Level::Info };
        let unusable = |why: &Error| log::log!(level, "cannot share memory with {name}: {why}");
        match share_memory(context, &found, weir.identity, &hello).await.inspect_err(unusable) {
            Ok(shared) => stream = Some(shared),
            Err(why) => shm_failure = Some(why),
        }
    }
    let rdma = rdma.filter(|_| stream.is_none());
    let way = rdma.map_or(Ok(Way::Stream), way_over)?;
    let for_ring = rdma.filter(|_| is_for_packing || !Staged::of(&found.metadata).is_empty());
    // Without a ring, tiny pieces are still moved by RDMA.
    let level = if is_for_packing { log::Level::Info } else { log::Level::Warn };
    let no_ring = |why: &Error| log::log!(level, "cannot offer {name} a ring: {why}");
    let offered = match for_ring {
        Some(rdma) => rdma.offer_ring(ring_paths(rdma, &found), is_for_packing).await,
        None => Ok(None),
    };
    let (rings, ring) = offered.inspect_err(no_ring).unwrap_or_default().unzip();
    if is_for_packing && ring.is_none() {
        return Err(error!(Unsupported, "this engine could not offer it a ring"));
    }
    hello.ring = ring;
    let mut stream = match stream {
        Some(stream) => stream,
        None => dial_tcp(&context.directory, found.address, &hello, rings).await?,
    };
    if stream.identity != weir.identity {
        return Err(error!(PeerLost, "it restarted while it was being opened"));
    }
    if lane == 0 && for_ring.is_some() && stream.pipe.kind() != LinkKind::Rdma {
        log::warn!("using TCP for the device memory of {name}: one side could not set up an RDMA ring");
    }
    if let (0, Some(rings)) = (lane, &context.gpu_rings) {
        stream.pipe.add_gpu_ring(RingEnd::initiator(rings, name));
    }
    let link = if rdma.is_some() { LinkKind::Rdma } else { stream.pipe.kind() };
    let choice = (lane == 0).then(|| explain(context, &found, link, shm_failure));
    Ok((Connected { found, stream: Some(stream), way }, choice))
}

async fn share_memory(context: &Context, found: &Found, target: Identity, hello: &Hello) -> Result<Welcomed> {
    // The abstract name is then free in this namespace, for anybody to listen under.
    if context.is_apart_from(&found.metadata) {
        offer_memory(pair(&context.directory, found.address).await?.into(), hello).await
    } else {
        dial_shm(&context.directory, target, hello).await
    }
}

async fn way_to_stock(context: &Context, found: &Found) -> Result<Way> {
    let SegmentMetadata { protocol, tcp_data_host, tcp_data_port, tcp_proto_version, .. } = &found.metadata;
    if protocol != "tcp" || *tcp_data_port == 0 {
        let cure = match protocol.as_str() {
            "rdma" => "install that transport here, or start the peer with MC_FORCE_TCP=1",
            "shm" => "Weir cannot use Mooncake's shared memory, so start the peer without MC_FORCE_SHM",
            _ => "Weir lacks that transport, so start the peer on \"rdma\", or with MC_FORCE_TCP=1",
        };
        return Ok(Way::None(error!(
            Unsupported,
            "it is a stock Mooncake engine that speaks only {protocol:?}; {cure}"
        )));
    }
    let mut address = found.address;
    if !tcp_data_host.is_empty() {
        let hosts = context.directory.resolve(&Name::parse_host(tcp_data_host)?).await?;
        address = if hosts.iter().any(|host| host.ip() == address.ip()) { address } else { hosts[0] };
    }
    address.set_port(*tcp_data_port);
    context.directory.admission.note_dialled(address.ip());
    let dialect = match *tcp_proto_version {
        2.. if !context.settings.stock_v1 => Dialect::V2,
        2.. => Dialect::V1,
        // Their metadata looks alike, but a release that answers a probe also keeps connections.
        _ => match context.directory.call::<Value>(found.address, Kind::Probe, &json!({})).await {
            Ok(answer) if answer["status"] == "success" => Dialect::V1,
            Err(why) if !matches!(why.kind(), ErrorKind::PeerLost | ErrorKind::Protocol) => return Err(why),
            _ => Dialect::V1Once,
        },
    };
    Ok(Way::MooncakeTcp(address, dialect))
}
