//! The task that connects to one peer, chooses the link, and reconnects while there is work.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::peer::Peer;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::runtime::{back_off, sleep};
use crate::directory::Found;
use crate::link::stream::greeting::{Welcomed, dial_shm, dial_tcp};
use crate::wire::stream::{Hello, VERSION};

/// A connection that lasted this long was no part of a storm.
const SETTLED: Duration = Duration::from_secs(1);
/// A port that accepts and then hangs up this many times running has no engine behind it.
const HANG_UPS_MAX: u32 = 4;

pub struct Connected {
    pub found: Found,
    /// `None` for a stock peer, and for this engine under another name.
    pub stream: Option<Welcomed>,
    pub over_rdma: bool,
}

pub async fn run(engine: Arc<Engine>, peer: Arc<Peer>, session: u64) {
    let (mut failures, mut hang_ups, mut was_up) = (0, 0, false);
    loop {
        let connected = engine.directory.patiently(connect(&engine, &peer)).await;
        let mut why: Error = match connected.and_then(|connected| peer.connect(&engine, session, connected)) {
            Ok(None) => return,
            Ok(Some(alarm)) => {
                let began = Instant::now();
                let why = alarm.get().await;
                (was_up, hang_ups) = (true, 0);
                failures *= u32::from(began.elapsed() < SETTLED);
                why
            }
            Err(why) => {
                hang_ups = if why.kind() == ErrorKind::PeerLost { hang_ups + 1 } else { 0 };
                why
            }
        };
        let may_pass =
            matches!(why.kind(), ErrorKind::Timeout | ErrorKind::PeerLost) && hang_ups < HANG_UPS_MAX;
        if was_up && why.kind() == ErrorKind::Unreachable {
            why = why.context("the peer has gone").with_kind(ErrorKind::PeerLost);
        }
        if !peer.lose(&engine, session, &why, may_pass) {
            return;
        }
        log::info!("reconnecting to {}: {why}", peer.name);
        sleep(back_off(failures)).await;
        failures += 1;
    }
}

async fn connect(engine: &Engine, peer: &Peer) -> Result<Connected> {
    let attempt = engine.last_attempt.fetch_add(1, Relaxed) + 1;
    let found = engine.directory.find(&peer.name, &engine.introduction()).await?;
    let over_rdma = engine.links.rdma.get().is_some() && found.descriptor.offers_rdma();
    let Some(weir) = found.descriptor.weir.clone().filter(|weir| weir.identity != engine.own.identity) else {
        return Ok(Connected { found, stream: None, over_rdma });
    };
    // By name, so that a peer that was forgotten and opened again still closes its old connection.
    let mut channel = DefaultHasher::new();
    peer.name.hash(&mut channel);
    let (name, identity) = (engine.own.name.clone(), engine.own.identity);
    let hello = Hello {
        versions: vec![VERSION],
        name,
        identity,
        channel: channel.finish(),
        attempt,
        auth: Vec::new(),
    };

    let mut stream = None;
    if !over_rdma && engine.host.is_some() && engine.host == weir.host {
        let unusable = |why: &Error| log::info!("cannot share memory with {}: {why}", peer.name);
        stream = dial_shm(weir.identity, &hello).await.inspect_err(unusable).ok();
    }
    let stream = match stream {
        Some(stream) => stream,
        None => dial_tcp(&engine.directory, found.address, &hello).await?,
    };
    if stream.identity != weir.identity {
        return Err(error!(PeerLost, "it restarted while it was being opened"));
    }
    let link = if over_rdma { "rdma" } else { stream.pipe.kind().name() };
    if !over_rdma && engine.links.rdma.get().is_some() {
        log::warn!("using {link} to {}, because it has not installed \"rdma\"", peer.name);
    } else {
        log::info!("using {link} to {}", peer.name);
    }
    Ok(Connected { found, stream: Some(stream), over_rdma })
}
