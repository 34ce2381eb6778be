//! Answering a peer's handshakes.

use super::Rail;
use super::qps::{PAIRS_MAX, PAIRS_SPENT, far_of};
use crate::base::error::{Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::directory::shares::Origin;
use crate::flow::PathId;
use crate::link::rdma::path::{Endpoint, PathKey};
use crate::wire::handshake::{Extension, Handshake};

impl Rail {
    pub fn has_route_to(&self, request: &Handshake) -> bool {
        self.lanes.get(&key_of(request)).is_some_and(|lane| self.paths[lane].route.is_some())
    }

    /// Answers a peer's request: the first step, the third, or one that `closes`.
    pub fn handle_request(&mut self, origin: Origin, request: &Handshake) -> Result<Handshake> {
        if let Some(weir) = request.weir.filter(|weir| weir.closes) {
            return self.close_for_peer(&key_of(request), weir);
        } else if !(1..=PAIRS_MAX).contains(&request.qp_num.len())
            || request.local_nic_path.len() > 2 * NAME_MAX_BYTES
        {
            return Err(error!(
                Invalid,
                "a handshake offers 1 to {PAIRS_MAX} queue pairs and names a NIC path"
            ));
        }
        // A Weir caller has other ways, and would learn this only by half a second of silence.
        request.weir.map_or(Ok(()), |_| self.check_port())?;
        let key = key_of(request);
        self.make_room(&key, origin, request.qp_num.len())?;
        let lane = self.lane_of(&key)?;
        self.paths.entry(lane).and_modify(|path| path.caller = Some(origin));
        let reply = self.answer(lane, request);
        self.tend(lane);
        if self.paths[&lane].endpoint.is_none() && self.paths[&lane].route.is_none() && key.identity.is_none()
        {
            self.remove(lane);
        }
        reply
    }

    /// On success nothing that the peer posted in an earlier attempt can land, so it may go another way.
    fn close_for_peer(&mut self, key: &PathKey, request: Extension) -> Result<Handshake> {
        if let Some(&lane) = self.lanes.get(key) {
            let path = self.paths.get_mut(&lane).expect("a lane has a path");
            path.peer_attempt = path.peer_attempt.max(request.attempt);
            let far = path.endpoint.as_ref().and_then(|endpoint| endpoint.far.as_ref());
            if far.is_some_and(|far| far.attempt <= request.attempt) {
                self.close(self.nic.now(), &[lane]);
                self.tend(lane);
            }
        }
        self.stuck_qp.clone().map_or(Ok(()), Err)?;
        let weir = Some(Extension { identity: self.own.identity, ..request });
        Ok(Handshake { weir, ..Handshake::default() })
    }

    fn answer(&mut self, lane: PathId, request: &Handshake) -> Result<Handshake> {
        let (path, far) = (self.paths.get_mut(&lane).expect("the caller found the path"), far_of(request));
        // Old stock dials again only after it has reset its QPs, which may keep their numbers.
        let is_spent =
            |endpoint: &Endpoint| endpoint.answered && endpoint.far.is_some() && request.ready_ack.is_none();
        let usable =
            path.endpoint.as_mut().filter(|endpoint| endpoint.failure.is_none() && !is_spent(endpoint));
        let is_repeat = usable.as_ref().is_some_and(|endpoint| endpoint.far.as_ref() == Some(&far));
        if request.ready_ack == Some(true) {
            usable
                .filter(|_| is_repeat)
                .ok_or_else(|| error!(Invalid, "those queue pairs have been replaced"))?
                .ready = true;
            return Ok(Handshake::default());
        } else if request.weir.is_some() && far.attempt <= path.peer_attempt && !is_repeat {
            // They may still be sending to QPs that were closed here, whose numbers new ones can get.
            return Err(error!(Invalid, "{PAIRS_SPENT}"));
        } else if !is_repeat {
            // If this side is dialling too, both roles use the same QPs.
            let offered =
                usable.filter(|endpoint| endpoint.far.is_none() && endpoint.qps.len() == far.qps.len());
            match (offered, &mut path.route) {
                // Stock 0.3.9 resets or replaces its QPs when this side's request reaches it. Pairs that
                // had carried anything by then would take its later writes for duplicates, and
                // acknowledge them unwritten. So these stay unconnected until its reply.
                (Some(endpoint), Some(route)) if route.mending && request.ready_ack.is_none() => {
                    endpoint.promised_to = Some(far.qps);
                    route.owes_handshake = true;
                    return Ok(self.reply_to(lane, request));
                }
                (Some(_), _) => {}
                (None, _) => self.close(self.nic.now(), &[lane]),
            }
            self.ensure_endpoint(lane, far.qps.len())?;
            self.join(lane, request)?;
        }
        // A peer that knows no third step will never say that it is ready.
        self.endpoint(lane).expect("the pairs are joined").ready |= request.ready_ack.is_none();
        Ok(self.reply_to(lane, request))
    }

    fn reply_to(&mut self, lane: PathId, request: &Handshake) -> Handshake {
        self.endpoint(lane).expect("the caller made the endpoint").answered = true;
        Handshake { local_nic_path: request.peer_nic_path.clone(), ..self.introduce(lane, request.ready_ack) }
    }
}

fn key_of(request: &Handshake) -> PathKey {
    PathKey { nic_path: request.local_nic_path.clone(), identity: request.identity() }
}
