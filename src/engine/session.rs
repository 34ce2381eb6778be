//! The task that connects to one peer, chooses the link, and reconnects while there is work.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Engine;
use super::choice::note_choice;
use super::peer::Peer;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::{PeerState, Tie};
use crate::base::name::Name;
use crate::base::panics::surviving_panic;
use crate::base::promise::Promise;
use crate::base::runtime::{back_off, sleep};
use crate::directory::Found;
use crate::link::job::{LinkKind, restarted};
use crate::link::mooncake_tcp::Dialect;
use crate::link::remote::Staged;
use crate::link::stream::greeting::{Welcomed, dial_shm, dial_tcp};
use crate::wire::metadata::SegmentMetadata;
use crate::wire::rpc::Kind;
use crate::wire::stream::{Hello, VERSION};

/// A connection that lasted this long was no part of a storm.
const SETTLED: Duration = Duration::from_secs(1);
/// A port that accepts and then hangs up this many times running has no engine behind it.
const HANG_UPS_MAX: u32 = 4;

pub struct Connected {
    pub found: Found,
    /// `None` for a stock peer, and for this engine under another name.
    pub stream: Option<Welcomed>,
    pub way: Way,
}

/// What carries the peer's transfers.
pub enum Way {
    Local,
    Rdma,
    Stream,
    MooncakeTcp(SocketAddr, Dialect),
    /// Nothing can, though notices still reach it.
    None(Error),
}

pub async fn run(engine: Arc<Engine>, peer: Arc<Peer>, session: u64) {
    if let Err(why) = surviving_panic(keep_connected(engine.clone(), peer.clone(), session)).await {
        peer.lose(&engine, session, &why, false);
    }
}

async fn keep_connected(engine: Arc<Engine>, peer: Arc<Peer>, session: u64) {
    let (mut failures, mut hang_ups, mut was_up) = (0, 0, false);
    // One that was ended during its pause must not dial: its hello would close its successor's connection.
    while peer.has_session(session) {
        let connected = engine.directory.in_time(connect(&engine, &peer)).await;
        let has_stream = connected.as_ref().is_ok_and(|connected| connected.stream.is_some());
        let mut why: Error = match connected.and_then(|connected| peer.connect(&engine, session, connected)) {
            Ok(None) => return,
            Ok(Some(alarm)) => {
                let began = Instant::now();
                let tie = if has_stream { Tie::Connection } else { Tie::Descriptor };
                let contact = peer.meters(&engine.counters).contact(tie);
                let why = stay_connected(&engine, &peer, session, alarm).await;
                if why.kind() == ErrorKind::Timeout {
                    contact.meters.life().end_as(PeerState::Lost);
                }
                (was_up, hang_ups) = (true, 0);
                failures *= u32::from(began.elapsed() < SETTLED);
                why
            }
            Err(why) => {
                hang_ups = if why.kind() == ErrorKind::PeerLost { hang_ups + 1 } else { 0 };
                if peer.rank == 0 {
                    let ending = if was_up { PeerState::Lost } else { PeerState::Unreachable };
                    peer.meters(&engine.counters).life().end_as(ending);
                }
                why
            }
        };
        let may_pass = matches!(why.kind(), ErrorKind::Timeout | ErrorKind::PeerLost | ErrorKind::Stale)
            && hang_ups < HANG_UPS_MAX;
        if was_up && why.kind() == ErrorKind::Unreachable {
            why = why.context("the peer has gone").with_kind(ErrorKind::PeerLost);
        }
        if why.kind() == ErrorKind::Stale {
            let _ = engine.directory.in_time(hang_up_between_notices(&engine, &peer, session, &why)).await;
        }
        if !peer.lose(&engine, session, &why, may_pass) {
            return;
        }
        if why.kind() != ErrorKind::Stale {
            log::info!("reconnecting to {}: {why}", peer.name);
            sleep(back_off(failures)).await;
            failures += 1;
        }
    }
}

/// Gives why the connection has to end.
async fn stay_connected(
    engine: &Arc<Engine>,
    peer: &Arc<Peer>,
    session: u64,
    mut alarm: Promise<Error>,
) -> Error {
    loop {
        let why = alarm.get().await;
        if why.kind() != ErrorKind::Stale || !peer.has_staged_memory() {
            return why;
        }
        let found = engine.directory.in_time(engine.directory.find(&peer.name, &engine.introduction())).await;
        let Some(next) = found.ok().and_then(|found| peer.restage(engine, session, &found)) else {
            return why;
        };
        alarm = next;
    }
}

/// A healthy stream is replaced when its peer first has staged memory, and that must lose no notice.
async fn hang_up_between_notices(engine: &Engine, peer: &Peer, session: u64, why: &Error) -> Result<()> {
    let initiator = peer.initiator(engine);
    while peer.has_session(session)
        && !initiator.with(|initiator| initiator.disconnect_between_notices(Instant::now(), peer.key, why))?
    {
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

async fn connect(engine: &Engine, peer: &Peer) -> Result<Connected> {
    // Work waits there, and needs its deadline kept, whichever link it gets.
    peer.initiator(engine).start()?;
    let attempt = engine.last_attempt.fetch_add(1, Relaxed) + 1;
    let found = engine.directory.find(&peer.name, &engine.introduction()).await?;
    engine.check_version(&found.metadata)?;
    if peer.rank > 0 && found.metadata.identity().is_none_or(|identity| identity == engine.own.identity) {
        return Err(restarted());
    }
    let over_rdma = peer.rank == 0 && engine.links.rdma.get().is_some() && found.metadata.offers_rdma();
    let Some(weir) = found.metadata.weir.clone() else {
        let way = if over_rdma { Way::Rdma } else { way_to_stock(engine, &found).await? };
        match way {
            Way::Rdma => note_choice(engine, peer, &found, LinkKind::Rdma, None),
            Way::MooncakeTcp(..) => note_choice(engine, peer, &found, LinkKind::MooncakeTcp, None),
            _ => {}
        }
        return Ok(Connected { found, stream: None, way });
    };
    if weir.identity == engine.own.identity {
        note_choice(engine, peer, &found, LinkKind::Local, None);
        return Ok(Connected { found, stream: None, way: Way::Local });
    }
    // By name, so that a peer that was forgotten and opened again still closes its old connection.
    let mut channel = DefaultHasher::new();
    peer.name.hash(&mut channel);
    let (name, identity) = (engine.own.name.clone(), engine.own.identity);
    let staged = Staged::of(&found.metadata);
    let rdma = engine.links.rdma.get().filter(|_| over_rdma && !staged.is_empty());
    let no_ring = |why: &Error| log::warn!("cannot offer {} a ring: {why}", peer.name);
    let (rings, ring) = rdma
        .and_then(|rdma| rdma.offer_ring(peer.ring_path(engine, &found)?).inspect_err(no_ring).ok())
        .unzip();
    let hello = Hello {
        versions: vec![VERSION],
        name,
        identity,
        channel: channel.finish().wrapping_add(peer.rank),
        attempt,
        extra: peer.is_spare(),
        auth: Vec::new(),
        ring,
    };

    let (mut stream, mut shm_failure) = (None, None);
    if !over_rdma && engine.host.is_some() && engine.host == weir.host {
        let unusable = |why: &Error| log::info!("cannot share memory with {}: {why}", peer.name);
        match dial_shm(&engine.directory, weir.identity, &hello).await.inspect_err(unusable) {
            Ok(shared) => stream = Some(shared),
            Err(why) => shm_failure = Some(why),
        }
    }
    let stream = match stream {
        Some(stream) => stream,
        None => dial_tcp(&engine.directory, found.address, &hello, rings).await?,
    };
    if stream.identity != weir.identity {
        return Err(error!(PeerLost, "it restarted while it was being opened"));
    }
    if rdma.is_some() && stream.pipe.kind() != LinkKind::Rdma {
        log::warn!(
            "using TCP for the device memory of {}: one side could not set up an RDMA ring",
            peer.name
        );
    }
    let link = if over_rdma { LinkKind::Rdma } else { stream.pipe.kind() };
    if peer.rank == 0 && !peer.has_fallen_back() {
        note_choice(engine, peer, &found, link, shm_failure);
    }
    Ok(Connected { found, stream: Some(stream), way: if over_rdma { Way::Rdma } else { Way::Stream } })
}

async fn way_to_stock(engine: &Engine, found: &Found) -> Result<Way> {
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
        let hosts = engine.directory.resolve(&Name::parse_host(tcp_data_host)?).await?;
        address = if hosts.iter().any(|host| host.ip() == address.ip()) { address } else { hosts[0] };
    }
    address.set_port(*tcp_data_port);
    engine.directory.check_allowed(address)?;
    let dialect = match *tcp_proto_version {
        2.. if !engine.settings.stock_v1 => Dialect::V2,
        2.. => Dialect::V1,
        // Their descriptors look alike, but a release that answers a probe also keeps connections.
        _ => match engine.directory.call::<Value>(found.address, Kind::Probe, &json!({})).await {
            Ok(answer) if answer["status"] == "success" => Dialect::V1,
            Err(why) if !matches!(why.kind(), ErrorKind::PeerLost | ErrorKind::Protocol) => return Err(why),
            _ => Dialect::V1Once,
        },
    };
    Ok(Way::MooncakeTcp(address, dialect))
}
