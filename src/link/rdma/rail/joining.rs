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

/// Gives the attempt of the path's endpoint, which is made with `qps` queue pairs if there is none.
pub fn ensure_endpoint(path: &mut Path, rail: &mut Shared, qps: usize) -> Result<u64> {
    rail.cq.dead.clone().map_or(Ok(()), Err)?;
    if let Some(endpoint) = &path.endpoint {
        return Ok(endpoint.attempt);
    }
    let attempt = rail.next_serial();
    path.endpoint = Some(Endpoint::create(&mut rail.cq, attempt, qps, &rail.counters)?);
    rail.books.attempts.insert(attempt, path.id);
    Ok(attempt)
}

/// This side's request or reply.
pub fn introduce(path: &Path, rail: &Shared, ready_ack: Option<bool>) -> Handshake {
    let endpoint = path.endpoint.as_ref().expect("the caller made the endpoint");
    Handshake { qp_num: endpoint.qps.clone(), ready_ack, ..message(path, rail, endpoint.attempt, false) }
}

pub fn message(path: &Path, rail: &Shared, attempt: u64, closes: bool) -> Handshake {
    let (nic, identity) = (rail.cq.nic.info(), rail.own.identity);
    let (epoch, psn) = (rail.own.epoch_of(path.key.split().0), psn_share(identity, attempt));
    Handshake {
        local_nic_path: nic_path(&rail.own.name, &nic.name),
        peer_nic_path: path.key.nic_path.clone(),
        local_gid: encode_gid(&nic.gid),
        local_lid: nic.lid.into(),
        weir: Some(Extension { identity, attempt, mtu: nic.mtu_bytes, epoch, psn, closes }),
        ..Handshake::default()
    }
}

/// Connects the path's unconnected queue pairs to those in the peer's message.
pub fn join(path: &mut Path, rail: &mut Shared, message: &Handshake) -> Result<()> {
    let endpoint = path.endpoint.as_mut().expect("the caller made the endpoint");
    // Before 0.3.11, stock gives its address only in its metadata.
    let listed =
        path.route.as_ref().and_then(|route| Some((decode_gid(&route.device.gid)?, route.device.lid)));
    let address = decode_gid(&message.local_gid).map(|gid| (gid, message.local_lid)).or(listed);
    let joined = address
        .ok_or_else(|| error!(Unsupported, "the handshake carries no GID"))
        .and_then(|address| endpoint.connect(&mut rail.cq, rail.own.identity, message, address));
    let far = match joined {
        Ok(far) => far,
        Err(why) => {
            path.close(rail);
            return Err(why.context(format_args!(
                "cannot connect {} to {}",
                rail.cq.name(),
                path.key.nic_path
            )));
        }
    };
    path.peer_attempt = path.peer_attempt.max(far.attempt);
    if let Some(route) = &mut path.route {
        (route.qps, route.owes_handshake) = (far.qps.len(), false);
        if far.epoch > route.epoch {
            route.tell(|| PathEvent::Closed(fenced()));
        }
    }
    rail.counters.add(Counter::RdmaHandshakes, 1);
    Ok(())
}
