//! A rail's side of Mooncake's handshake, and its knowledge of peers' keys. No I/O but the NIC's.
//!
//! An engine closes a path's old queue pairs before it offers or answers with new ones. So a
//! finished handshake is also the target's word that nothing from before can land, which replay needs.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::Rail;
use crate::base::counters::Counter;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::base::promise::Promise;
use crate::directory::Found;
use crate::directory::shares::Origin;
use crate::flow::LaneId;
use crate::link::rdma::nic::FarEnd;
use crate::link::rdma::path::{Endpoint, Far, Path, PathKey, Route};
use crate::link::remote::RemoteMap;
use crate::link::transfer::{fenced, restarted};
use crate::wire::descriptor::{decode_gid, encode_gid};
use crate::wire::handshake::{Extension, Handshake, nic_path};
use crate::wire::{Identity, Op};

/// For one NIC.
const PATHS_MAX: usize = 16_384;
/// In one handshake. Stock's default is 2.
const PAIRS_MAX: usize = 256;

/// The refusal that a Weir peer answers with new queue pairs. Peers match this text.
const PAIRS_SPENT: &str = "those queue pairs, or later ones, have been connected before";

/// The RPC that a path needs next.
pub enum Step {
    Refresh { name: String, is_stock: bool },
    Handshake { attempt: u64, request: Handshake },
}

impl Rail {
    fn lane_of(&mut self, key: &PathKey) -> Result<LaneId> {
        if let Some(&lane) = self.lanes.get(key) {
            return Ok(lane);
        } else if self.paths.len() == PATHS_MAX && !self.evict(|_| true) {
            return Err(error!(Limit, "{} already has paths to {PATHS_MAX} peers", self.nic.info().name));
        }
        self.serial += 1;
        self.lanes.insert(key.clone(), self.serial);
        self.paths.insert(
            self.serial,
            Path { key: key.clone(), endpoint: None, route: None, peer_attempt: 0, caller: None },
        );
        Ok(self.serial)
    }

    /// Stock never says goodbye, so when room is needed its oldest path that this side is not using goes.
    pub(super) fn evict(&mut self, chosen: impl Fn(&Path) -> bool) -> bool {
        let is_unused =
            |path: &Path| path.route.as_ref().is_none_or(|route| route.alarms.iter().all(Promise::is_set));
        let oldest = self.paths.iter().find(|&(&lane, path)| {
            path.key.identity.is_none() && chosen(path) && is_unused(path) && !self.flow.has_work(lane)
        });
        oldest.map(|(&lane, _)| lane).inspect(|&lane| self.remove(lane)).is_some()
    }

    fn remove(&mut self, lane: LaneId) {
        self.give_up(self.nic.now(), lane, &error!(PeerLost, "the peer has gone"));
        self.paths.remove(&lane).and_then(|path| self.lanes.remove(&path.key));
    }

    fn route(&mut self, lane: LaneId) -> Option<&mut Route> {
        self.paths.get_mut(&lane)?.route.as_mut()
    }

    /// Opens or closes the lane to match its path, and calls a mender if its work needs one.
    pub(super) fn tend(&mut self, lane: LaneId) {
        let Some(path) = self.paths.get_mut(&lane) else {
            return self.give_up(self.nic.now(), lane, &error!(PeerLost, "the peer has gone"));
        };
        self.flow.set_open(lane, path.can_post());
        let ready = path.endpoint.as_ref().is_some_and(|endpoint| endpoint.ready) && !path.is_outdated();
        let needs_rpc = |route: &&mut Route| !route.mending && (!ready || route.refresh_after.is_some());
        if let Some(route) = path
            .route
            .as_mut()
            .filter(needs_rpc)
            .filter(|route| route.owes_handshake || self.flow.has_work(lane))
        {
            route.mending = true;
            (self.call_mender)(lane);
        }
    }

    pub fn attach(
        &mut self,
        key: PathKey,
        found: &Found,
        epoch: u64,
        alarm: &Promise<Error>,
    ) -> Result<LaneId> {
        let lane = self.lane_of(&key)?;
        let path = self.paths.get_mut(&lane).expect("the lane was just found");
        let device = found.descriptor.devices.iter().find(|device| device.name == key.split().1);
        let device = device.ok_or_else(|| error!(Protocol, "it gave a NIC a name with an @ in it"))?;
        let is_stock = key.identity.is_none();
        let route = path.route.get_or_insert_with(|| Route {
            name: found.name.clone(),
            address: found.address,
            pairs: if is_stock { self.stock_pairs } else { 1 },
            owes_handshake: false,
            device: device.clone(),
            remote: RemoteMap::new(found, Some(&device.name)),
            epoch,
            alarms: Vec::new(),
            refresh_after: None,
            stale: false,
            mending: false,
            failures: 0,
            last_failure: None,
            rejected: ((0, 0), 0),
        });
        // A stock peer that has restarted has the same path, but none of its queue pairs.
        let has_moved = (route.address, &route.device) != (found.address, device);
        (route.address, route.device) = (found.address, device.clone());
        route.alarms.retain(|alarm| !alarm.is_set());
        route.alarms.push(alarm.clone());
        if epoch > route.epoch {
            route.epoch = epoch;
            self.flow.visit(lane, |job| job.fail(&fenced(), |job, _| job.op == Op::Write));
            self.close(self.nic.now(), &[lane]);
        } else if has_moved && is_stock {
            self.close(self.nic.now(), &[lane]);
        }
        self.handle_descriptor(lane, found)?;
        Ok(lane)
    }

    pub fn refresh(&mut self, key: &PathKey, found: &Found) -> Result<()> {
        self.lanes.get(key).copied().map_or(Ok(()), |lane| self.handle_descriptor(lane, found))
    }

    pub fn forget(&mut self, identity: Identity) {
        let gone: Vec<_> = self
            .lanes
            .iter()
            .filter(|(key, _)| key.identity == Some(identity))
            .map(|(_, &lane)| lane)
            .collect();
        gone.into_iter().for_each(|lane| self.remove(lane));
    }

    pub fn cut_off(&mut self, peer: &str) -> Result<()> {
        let is_peers = |key: &PathKey| key.identity.is_some() && key.split().0 == peer;
        let lanes: Vec<_> =
            self.lanes.iter().filter(|(key, _)| is_peers(key)).map(|(_, &lane)| lane).collect();
        self.close(self.nic.now(), &lanes);
        lanes.into_iter().for_each(|lane| self.tend(lane));
        self.stuck_pair.clone().map_or(Ok(()), Err)
    }

    /// How many times running the path has failed.
    pub fn failures(&mut self, lane: LaneId) -> u32 {
        self.route(lane).map_or(0, |route| route.failures)
    }

    /// `None` ends the mender's task.
    pub fn next_step(&mut self, lane: LaneId) -> Option<(SocketAddr, Step)> {
        if self.paths.get(&lane)?.is_outdated() {
            self.close(self.nic.now(), &[lane]);
        }
        let ready = self.endpoint(lane).is_some_and(|endpoint| endpoint.ready);
        let has_work = self.flow.has_work(lane);
        let is_stock = self.paths.get(&lane)?.key.identity.is_none();
        let route = self.route(lane)?;
        let (address, count) = (route.address, route.pairs);
        if has_work && route.refresh_after.is_some() {
            return Some((address, Step::Refresh { name: route.name.clone(), is_stock }));
        } else if (std::mem::take(&mut route.owes_handshake) || has_work) && !ready {
            match self.ensure_endpoint(lane, count) {
                Ok(attempt) => {
                    return Some((
                        address,
                        Step::Handshake { attempt, request: self.introduce(lane, Some(false)) },
                    ));
                }
                Err(why) => self.give_up(self.nic.now(), lane, &why),
            }
        }
        self.route(lane)?.mending = false;
        None
    }

    /// Takes the failure of a step. A passing one is tried again, until the work's deadline.
    pub fn handle_failure(&mut self, lane: LaneId, why: &Error) {
        let Some(route) = self.route(lane) else { return };
        route.failures += 1;
        route.last_failure = Some(why.clone());
        if !matches!(why.kind(), ErrorKind::Timeout | ErrorKind::PeerLost) {
            // It was there before, so to its user it is lost.
            let why = if why.kind() == ErrorKind::Unreachable {
                why.with_kind(ErrorKind::PeerLost)
            } else {
                why.clone()
            };
            route.sound_alarms(&why);
            self.give_up(self.nic.now(), lane, &why);
        }
    }

    pub fn handle_descriptor(&mut self, lane: LaneId, found: &Found) -> Result<()> {
        let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) else { return Ok(()) };
        if found.descriptor.identity() != key.identity
            || key.identity.is_none() && found.address != route.address
        {
            return Err(restarted().with_kind(ErrorKind::Unreachable));
        } else if found.asked_at > route.remote.asked_at {
            let newer = RemoteMap::new(found, Some(&route.device.name));
            let missing = std::mem::replace(&mut route.remote, newer).missing_from(&route.remote);
            if !missing.is_empty() {
                self.revoke(lane, &missing);
            }
        }
        let route = self.route(lane).expect("closing keeps the route");
        if route.refresh_after.take_if(|after| *after <= route.remote.asked_at || found.remembered).is_some()
        {
            route.stale = false;
        }
        self.flow.release(lane);
        self.tend(lane);
        Ok(())
    }

    /// Gives the attempt of the lane's endpoint, which is made with `count` pairs if there is none.
    fn ensure_endpoint(&mut self, lane: LaneId, count: usize) -> Result<u64> {
        if let Some(why) = &self.dead {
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
            pairs: Vec::new(),
            far: None,
            promised_to: None,
            answered: false,
            ready: false,
            chains: VecDeque::new(),
            sequence: 0,
            failure: None,
            drained: false,
            _counted: self.counters.hold(Counter::RdmaEndpoints),
        });
        let made = (0..count).try_for_each(|_| {
            endpoint.pairs.push(self.queues.create_pair(self.send_queue_depth)?.number);
            Ok(())
        });
        made.map(|()| attempt).inspect_err(|_| self.close(self.nic.now(), &[lane]))
    }

    /// This side's request or reply.
    fn introduce(&self, lane: LaneId, ready_ack: Option<bool>) -> Handshake {
        let (path, nic) = (&self.paths[&lane], self.nic.info());
        let endpoint = path.endpoint.as_ref().expect("the caller made the endpoint");
        let epoch = self.own.epoch_of(path.key.split().0);
        Handshake {
            local_nic_path: nic_path(&self.own.name, &nic.name),
            peer_nic_path: path.key.nic_path.clone(),
            qp_num: endpoint.pairs.clone(),
            local_gid: encode_gid(&nic.gid),
            local_lid: nic.lid,
            ready_ack,
            reply_msg: String::new(),
            weir: Some(Extension {
                identity: self.own.identity,
                attempt: endpoint.attempt,
                mtu: nic.mtu_bytes,
                epoch,
            }),
        }
    }

    /// Connects the lane's unconnected pairs to those in the peer's message.
    fn join(&mut self, lane: LaneId, message: &Handshake) -> Result<()> {
        let path = self.paths.get_mut(&lane).expect("the caller found the path");
        let endpoint = path.endpoint.as_mut().expect("the caller made the endpoint");
        // Before 0.3.11, stock gives its address only in its descriptor.
        let listed =
            path.route.as_ref().and_then(|route| Some((decode_gid(&route.device.gid)?, route.device.lid)));
        let address = decode_gid(&message.local_gid).map(|gid| (gid, message.local_lid)).or(listed);
        let mtu_bytes = message.weir.map_or(self.nic.info().mtu_bytes, |weir| weir.mtu);
        let joined = address.ok_or_else(|| error!(Unsupported, "the handshake carries no GID")).and_then(
            |(gid, lid)| {
                let mut pairs = endpoint.pairs.iter().zip(&message.qp_num);
                pairs.try_for_each(|(&pair, &number)| {
                    self.queues.connect(pair, &FarEnd { gid, lid, number, mtu_bytes })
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
        path.route
            .iter_mut()
            .for_each(|route| (route.pairs, route.owes_handshake) = (far.pairs.len(), false));
        if let Some(route) = path.route.as_mut().filter(|route| far.epoch > route.epoch) {
            route.sound_alarms(&fenced());
        }
        self.counters.add(Counter::RdmaHandshakes, 1);
        Ok(())
    }

    /// Takes the reply to this side's request. Gives the third step's request if the peer expects one.
    pub fn handle_reply(
        &mut self,
        lane: LaneId,
        attempt: u64,
        reply: &Handshake,
    ) -> Result<Option<Handshake>> {
        let identity = self.paths.get(&lane).and_then(|path| path.key.identity);
        let Some(endpoint) = self.endpoint(lane).filter(|endpoint| endpoint.attempt == attempt) else {
            return Ok(None);
        };
        let (ours, theirs) = (endpoint.pairs.len(), reply.qp_num.len());
        if !reply.reply_msg.is_empty()
            && identity.is_none()
            && (1..=PAIRS_MAX).contains(&theirs)
            && theirs != ours
        {
            // Stock takes only its own count, which its refusal shows.
            self.close(self.nic.now(), &[lane]);
            self.route(lane).into_iter().for_each(|route| route.pairs = theirs);
            return Err(error!(PeerLost, "it wants {theirs} queue pairs, not {ours}"));
        } else if reply.reply_msg == PAIRS_SPENT {
            self.close(self.nic.now(), &[lane]);
            return Err(error!(PeerLost, "it wants new queue pairs"));
        } else if !reply.reply_msg.is_empty() {
            return Err(error!(Device, "it refused the RDMA handshake: {}", reply.reply_msg));
        } else if reply.identity() != identity {
            return Err(restarted().with_kind(ErrorKind::Unreachable));
        } else if theirs != ours {
            return Err(error!(
                Device,
                "it answered {ours} queue pairs with {theirs}; set MC_NUM_QP_PER_EP alike on both sides"
            ));
        }
        match &endpoint.far {
            None if endpoint.promised_to.as_ref().is_none_or(|pairs| *pairs == reply.qp_num) => {
                self.join(lane, reply)?;
            }
            // Both sides dialled, and the peer's own request has already joined these pairs.
            Some(far) if *far == far_of(reply) => {}
            _ => {
                self.close(self.nic.now(), &[lane]);
                return Err(error!(PeerLost, "it changed its queue pairs during the handshake"));
            }
        }
        self.endpoint(lane).expect("the pairs were just joined").ready = true;
        self.tend(lane);
        Ok(reply.ready_ack.map(|_| self.introduce(lane, Some(true))))
    }

    pub fn has_route_to(&self, request: &Handshake) -> bool {
        self.lanes.get(&key_of(request)).is_some_and(|lane| self.paths[lane].route.is_some())
    }

    /// Answers a peer's request: the first step or the third.
    pub fn handle_request(&mut self, origin: Origin, request: &Handshake) -> Result<Handshake> {
        if !(1..=PAIRS_MAX).contains(&request.qp_num.len())
            || request.local_nic_path.len() > 2 * NAME_MAX_BYTES
        {
            return Err(error!(
                Invalid,
                "a handshake offers 1 to {PAIRS_MAX} queue pairs and names a NIC path"
            ));
        }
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

    fn answer(&mut self, lane: LaneId, request: &Handshake) -> Result<Handshake> {
        let (path, far) = (self.paths.get_mut(&lane).expect("the caller found the path"), far_of(request));
        // Old stock dials again only after it has reset its pairs, which may keep their numbers.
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
            // They may still be sending to pairs that were closed here, whose numbers new ones can get.
            return Err(error!(Invalid, "{PAIRS_SPENT}"));
        } else if !is_repeat {
            // If this side is dialling too, both roles use the same pairs.
            let offered =
                usable.filter(|endpoint| endpoint.far.is_none() && endpoint.pairs.len() == far.pairs.len());
            match (offered, &mut path.route) {
                // Stock 0.3.9 resets or replaces its pairs when this side's request reaches it. Pairs that
                // had carried anything by then would take its later writes for duplicates, and
                // acknowledge them unwritten. So these stay unconnected until its reply.
                (Some(endpoint), Some(route)) if route.mending && request.ready_ack.is_none() => {
                    endpoint.promised_to = Some(far.pairs);
                    route.owes_handshake = true;
                    return Ok(self.reply_to(lane, request));
                }
                (Some(_), _) => {}
                (None, _) => self.close(self.nic.now(), &[lane]),
            }
            self.ensure_endpoint(lane, far.pairs.len())?;
            self.join(lane, request)?;
        }
        // A peer that knows no third step will never say that it is ready.
        self.endpoint(lane).expect("the pairs are joined").ready |= request.ready_ack.is_none();
        Ok(self.reply_to(lane, request))
    }

    fn reply_to(&mut self, lane: LaneId, request: &Handshake) -> Handshake {
        self.endpoint(lane).expect("the caller made the endpoint").answered = true;
        Handshake { local_nic_path: request.peer_nic_path.clone(), ..self.introduce(lane, request.ready_ack) }
    }
}

fn key_of(request: &Handshake) -> PathKey {
    PathKey { nic_path: request.local_nic_path.clone(), identity: request.identity() }
}

fn far_of(message: &Handshake) -> Far {
    let (attempt, epoch) = message.weir.map_or((0, 0), |weir| (weir.attempt, weir.epoch));
    Far { pairs: message.qp_num.clone(), attempt, epoch }
}
