//! Making and joining a path's queue pairs, for either role in Mooncake's handshake.

use super::endpoint::Endpoint;
use super::handshake::psn_share;
use super::path::Path;
use super::shared::Shared;
use crate::base::counters::Counter;
use crate::base::error::{Result, error};
use crate::link::failures::fenced;
use crate::link::path::PathEvent;
use crate::wire::handshake::{Extension, Handshake, nic_path};
use crate::wire::metadata::{decode_gid, encode_gid};

/// Gives the path's endpoint, which is begun with `qps` queue pairs if there is none.
pub fn ensure_endpoint<'a>(path: &'a mut Path, rail: &mut Shared, qps: usize) -> Result<&'a mut Endpoint> {
    rail.cq.dead.clone().map_or(Ok(()), Err)?;
    Ok(path.endpoint.get_or_insert_with(|| {
        let (attempt, key_epoch) = (rail.next_serial(), rail.own.keys.epoch());
        rail.books.attempts.insert(attempt, path.id);
        Endpoint::create(&rail.cq, (path.id, attempt), key_epoch, qps, !path.key.is_stock(), &rail.counters)
    }))
}

/// This side's request or reply.
pub fn introduce(path: &Path, rail: &Shared, ready_ack: Option<bool>) -> Handshake {
    let endpoint = path.endpoint.as_ref().expect("the caller made the endpoint");
    let message = message(path, rail, endpoint.attempt(), false);
    let weir = message.weir.map(|weir| Extension { key_epoch: endpoint.key_epoch, ..weir });
    Handshake { qp_num: endpoint.numbers().collect(), ready_ack, weir, ..message }
}

pub fn message(path: &Path, rail: &Shared, attempt: u64, closes: bool) -> Handshake {
    let (nic, identity) = (rail.cq.nic.info(), rail.own.identity);
    let (epoch, psn) = (rail.own.epoch_of(path.key.split().0), psn_share(identity, attempt));
    Handshake {
        local_nic_path: nic_path(&rail.own.name, &nic.name),
        peer_nic_path: path.key.nic_path.clone(),
        local_gid: encode_gid(&nic.gid),
        local_lid: nic.lid.into(),
        weir: Some(Extension { identity, attempt, mtu: nic.mtu_bytes, epoch, key_epoch: 0, psn, closes }),
        ..Handshake::default()
    }
}

/// Has the path's unconnected queue pairs connected to those in the peer's message.
pub fn join(path: &mut Path, rail: &mut Shared, message: &Handshake) -> Result<()> {
    let endpoint = path.endpoint.as_mut().expect("the caller made the endpoint");
    // Before 0.3.11, stock gives its address only in its metadata.
    let listed =
        path.route.as_ref().and_then(|route| Some((decode_gid(&route.device.gid)?, route.device.lid)));
    let address = decode_gid(&message.local_gid).map(|gid| (gid, message.local_lid)).or(listed);
    let joined = address
        .ok_or_else(|| error!(Unsupported, "the handshake carries no GID"))
        .and_then(|address| endpoint.connect(&rail.cq, rail.own.identity, message, address));
    let far = match joined {
        Ok(far) => far,
        Err(why) => {
            path.close(rail);
            return Err(path.cannot_connect(rail, &why));
        }
    };
    path.peer_attempt = path.peer_attempt.max(far.attempt);
    if let Some(route) = &mut path.route {
        // Two Weir engines that dial at once with different counts would otherwise swap them for ever.
        route.qps = if path.key.is_stock() { far.qps.len() } else { route.qps.max(far.qps.len()) };
        route.owes_handshake = false;
        if far.epoch > route.epoch {
            route.tell(|| PathEvent::Closed(fenced()));
        }
    }
    rail.counters.add(Counter::RdmaHandshakes, 1);
    Ok(())
}
