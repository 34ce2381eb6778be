//! Making and joining a path's queue pairs, for either role in Mooncake's handshake.
//!
//! An engine closes a path's old queue pairs before it offers or answers with new ones. So a
//! finished handshake is also the target's word that nothing from before can land, which replay needs.

use std::collections::VecDeque;

use super::Rail;
use crate::base::counters::Counter;
use crate::base::error::{Result, error};
use crate::flow::PathId;
use crate::link::job::fenced;
use crate::link::rdma::nic::{FarEnd, FirstPackets, narrow_lid};
use crate::link::rdma::path::{Endpoint, Far};
use crate::wire::Identity;
use crate::wire::handshake::{Extension, Handshake, nic_path};
use crate::wire::metadata::{decode_gid, encode_gid};

/// In one handshake. Stock's default is 2.
pub const PAIRS_MAX: usize = 256;

/// The refusal that a Weir peer answers with new queue pairs. Peers match this text.
pub const PAIRS_SPENT: &str = "those queue pairs, or later ones, have been connected before";

impl Rail {
    /// Gives the attempt of the lane's endpoint, which is made with `count` QPs if there is none.
    pub(super) fn ensure_endpoint(&mut self, lane: PathId, count: usize) -> Result<u64> {
        if let Some(why) = self.dead.as_ref() {
            return Err(why.clone());
        } else if let Some(endpoint) = self.endpoint(lane) {
            return Ok(endpoint.attempt);
        }
        self.serial += 1;
        let attempt = self.serial;
        self.attempts.insert(attempt, lane);
        let path = self.paths.get_mut(&lane).expect("the caller found the path");
        let endpoint = path.endpoint.insert(Endpoint {
            attempt,
            qps: Vec::new(),
            far: None,
            promised_to: None,
            answered: false,
            ready: false,
            chains: VecDeque::new(),
            sequence: 0,
            failure: None,
            drained: false,
            probe: None,
            heard_at: self.nic.now(),
            _counted: self.counters.hold(Counter::RdmaEndpoints),
        });
        let made = (0..count).try_for_each(|_| {
            endpoint.qps.push(self.cq.create_qp(self.send_queue_depth)?.number);
            Ok(())
        });
        made.map(|()| attempt).inspect_err(|_| self.close(self.nic.now(), &[lane]))
    }

    /// This side's request or reply.
    pub(super) fn introduce(&self, lane: PathId, ready_ack: Option<bool>) -> Handshake {
        let endpoint = self.paths[&lane].endpoint.as_ref().expect("the caller made the endpoint");
        Handshake { qp_num: endpoint.qps.clone(), ready_ack, ..self.message(lane, endpoint.attempt, false) }
    }

    pub(super) fn message(&self, lane: PathId, attempt: u64, closes: bool) -> Handshake {
        let (path, nic) = (&self.paths[&lane], self.nic.info());
        let (epoch, psn) = (self.own.epoch_of(path.key.split().0), first_packet(self.own.identity, attempt));
        Handshake {
            local_nic_path: nic_path(&self.own.name, &nic.name),
            peer_nic_path: path.key.nic_path.clone(),
            local_gid: encode_gid(&nic.gid),
            local_lid: nic.lid.into(),
            weir: Some(Extension {
                identity: self.own.identity,
                attempt,
                mtu: nic.mtu_bytes,
                epoch,
                psn,
                closes,
            }),
            ..Handshake::default()
        }
    }

    /// Connects the lane's unconnected QPs to those in the peer's message.
    pub(super) fn join(&mut self, lane: PathId, message: &Handshake) -> Result<()> {
        let path = self.paths.get_mut(&lane).expect("the caller found the path");
        let endpoint = path.endpoint.as_mut().expect("the caller made the endpoint");
        // Before 0.3.11, stock gives its address only in its descriptor.
        let listed =
            path.route.as_ref().and_then(|route| Some((decode_gid(&route.device.gid)?, route.device.lid)));
        let address = decode_gid(&message.local_gid).map(|gid| (gid, message.local_lid)).or(listed);
        let mtu_bytes = message.weir.map_or(self.nic.info().mtu_bytes, |weir| weir.mtu);
        let sent = first_packet(self.own.identity, endpoint.attempt);
        let first_packets =
            message.weir.map(|weir| FirstPackets { sent, received: weir.psn }).unwrap_or_default();
        let joined = address.ok_or_else(|| error!(Unsupported, "the handshake carries no GID")).and_then(
            |(gid, lid)| {
                let (lid, mut qps) = (narrow_lid(lid)?, endpoint.qps.iter().zip(&message.qp_num));
                qps.try_for_each(|(&qp, &number)| {
                    self.cq.connect(qp, &FarEnd { gid, lid, number, mtu_bytes, first_packets })
                })
            },
        );
        if let Err(why) = joined {
            let why =
                why.context(format_args!("cannot connect {} to {}", self.nic.info().name, path.key.nic_path));
            self.close(self.nic.now(), &[lane]);
            return Err(why);
        }
        let far = endpoint.far.insert(far_of(message));
        path.peer_attempt = path.peer_attempt.max(far.attempt);
        path.route.iter_mut().for_each(|route| (route.qps, route.owes_handshake) = (far.qps.len(), false));
        if let Some(route) = path.route.as_mut().filter(|route| far.epoch > route.epoch) {
            route.sound_alarms(&fenced());
        }
        self.counters.add(Counter::RdmaHandshakes, 1);
        Ok(())
    }
}

/// A closed QP's number can go to a new one while the old far end still sends, say after a fence. The NIC tells
/// the two senders apart only by sequence number, so each start and each attempt begins far from the others.
fn first_packet(own: Identity, attempt: u64) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = (own.0 as u64).wrapping_mul(GOLDEN_RATIO).rotate_left(32).wrapping_add(attempt);
    (seed.wrapping_mul(GOLDEN_RATIO) >> 40) as u32
}

pub fn far_of(message: &Handshake) -> Far {
    let (attempt, epoch) = message.weir.map_or((0, 0), |weir| (weir.attempt, weir.epoch));
    Far { qps: message.qp_num.clone(), attempt, epoch }
}
