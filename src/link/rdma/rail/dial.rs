//! The RPCs that a path needs from this side, and their replies. `mend` makes them.

use std::net::SocketAddr;

use super::Rail;
use super::health::Symptom;
use super::qps::{PAIRS_MAX, PAIRS_SPENT, far_of};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::flow::PathId;
use crate::link::job::restarted;
use crate::wire::handshake::Handshake;

/// The RPC that a path needs next.
pub enum Step {
    Refresh {
        name: String,
        is_stock: bool,
    },
    /// To connect the path, or to have it closed.
    Handshake {
        attempt: u64,
        request: Handshake,
    },
}

enum Need {
    Closing,
    Descriptor,
    Pairs,
}

impl Rail {
    fn need(&self, lane: PathId) -> Option<Need> {
        let path = self.paths.get(&lane)?;
        let (route, has_work) = (path.route.as_ref()?, || self.flow.has_work(lane));
        let (health, is_stock) = (&route.health, path.key.identity.is_none());
        let ready = path.endpoint.as_ref().is_some_and(|endpoint| endpoint.ready) && !path.is_outdated();
        if health.is_down() && health.unconfirmed.is_some() && has_work() {
            // Stock closes old QPs only when it is offered new ones.
            Some(if is_stock { Need::Pairs } else { Need::Closing })
        } else if route.refresh_after.is_some() && has_work() {
            Some(Need::Descriptor)
        } else if !ready && (route.owes_handshake || health.wants_probe || !health.is_down() && has_work()) {
            Some(Need::Pairs)
        } else {
            (health.unconfirmed.is_some() && self.unsealed.has(lane)).then_some(Need::Closing)
        }
    }

    /// Opens or closes the lane to match its path, and calls a mender if it needs one.
    pub(super) fn tend(&mut self, lane: PathId) {
        let Some(path) = self.paths.get_mut(&lane) else {
            return self.give_up(self.nic.now(), lane, &error!(PeerLost, "the peer has gone"));
        };
        self.flow.set_open(lane, path.can_post());
        let Some(is_mending) = path.route.as_ref().map(|route| route.mending) else { return };
        if path.endpoint.as_ref().is_some_and(|endpoint| endpoint.ready) {
            self.confirm_closed(lane);
        }
        if !is_mending && self.need(lane).is_some() {
            self.route(lane).expect("it was just seen").mending = true;
            (self.call_mender)(lane);
        }
    }

    /// How many times running the path has failed.
    pub fn failures(&mut self, lane: PathId) -> u32 {
        self.route(lane).map_or(0, |route| route.failures)
    }

    /// `None` ends the mender's task.
    pub fn next_step(&mut self, lane: PathId) -> Option<(SocketAddr, Step)> {
        if self.paths.get(&lane)?.is_outdated() {
            self.close(self.nic.now(), &[lane]);
        }
        let is_stock = self.paths.get(&lane)?.key.identity.is_none();
        while let Some(need) = self.need(lane) {
            let route = self.route(lane)?;
            let (address, count) = (route.address, route.qps);
            let step = match need {
                Need::Descriptor => Ok(Step::Refresh { name: route.name.clone(), is_stock }),
                Need::Closing => {
                    self.serial += 1;
                    Ok(Step::Handshake {
                        attempt: self.serial,
                        request: self.message(lane, self.serial, true),
                    })
                }
                Need::Pairs => {
                    route.owes_handshake = false;
                    // Stock's answer is worth having even if the QPs can carry nothing.
                    let needs_port = route.is_watched() && !(is_stock && route.health.unconfirmed.is_some());
                    if needs_port && let Err(why) = self.check_port() {
                        self.take_down(self.nic.now(), &[lane], &why, Symptom::Silence);
                        continue;
                    }
                    let attempt = self.ensure_endpoint(lane, count);
                    attempt.map(|attempt| Step::Handshake {
                        attempt,
                        request: self.introduce(lane, Some(false)),
                    })
                }
            };
            match step {
                Ok(step) => return Some((address, step)),
                Err(why) if self.take_refusal(lane, &why) => {}
                Err(why) => self.give_up(self.nic.now(), lane, &why),
            }
        }
        self.route(lane)?.mending = false;
        None
    }

    /// Takes a path down whose QPs cannot be made or joined. False if its work has no other way.
    fn take_refusal(&mut self, lane: PathId, why: &Error) -> bool {
        let now = self.nic.now();
        if !self.mark_down(now, lane, why, Symptom::Refusal) {
            return false;
        }
        self.close(now, &[lane]);
        if self.paths[&lane].key.identity.is_none() {
            self.fail_unconfirmed(lane, why);
        }
        true
    }

    /// Takes the failure of a step. A passing one is tried again, until the work's deadline.
    pub fn handle_failure(&mut self, lane: PathId, why: &Error) {
        if why.kind() == ErrorKind::Device && self.take_refusal(lane, why) {
            return;
        }
        self.drop_probe(lane);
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

    /// Takes the reply to this side's request. Gives the third step's request if the peer expects one.
    pub fn handle_reply(
        &mut self,
        lane: PathId,
        attempt: u64,
        reply: &Handshake,
    ) -> Result<Option<Handshake>> {
        let identity = self.paths.get(&lane).and_then(|path| path.key.identity);
        let Some(endpoint) = self.endpoint(lane).filter(|endpoint| endpoint.attempt == attempt) else {
            return Ok(None);
        };
        let (ours, theirs) = (endpoint.qps.len(), reply.qp_num.len());
        if !reply.reply_msg.is_empty()
            && identity.is_none()
            && (1..=PAIRS_MAX).contains(&theirs)
            && theirs != ours
        {
            // Stock takes only its own count, which its refusal shows.
            self.close(self.nic.now(), &[lane]);
            self.route(lane).into_iter().for_each(|route| route.qps = theirs);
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
            None if endpoint.promised_to.as_ref().is_none_or(|qps| *qps == reply.qp_num) => {
                // The old QPs are closed, whether or not this side can join the new.
                self.confirm_closed(lane);
                self.join(lane, reply)?;
            }
            // Both sides dialled, and the peer's own request has already joined these QPs.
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

    /// In place of `handle_reply`, if the peer has offered QPs that cannot be reached.
    pub fn handle_no_route(
        &mut self,
        lane: PathId,
        attempt: u64,
        reply: &Handshake,
        why: Error,
    ) -> Result<()> {
        if self.endpoint(lane).is_none_or(|endpoint| endpoint.attempt != attempt) {
            return Ok(());
        }
        self.handle_closed(lane, attempt, reply)?;
        self.close(self.nic.now(), &[lane]);
        Err(why)
    }

    /// Takes the reply to a request that `closes`.
    pub fn handle_closed(&mut self, lane: PathId, attempt: u64, reply: &Handshake) -> Result<()> {
        let Some(path) = self.paths.get_mut(&lane) else { return Ok(()) };
        let Some(route) = &mut path.route else { return Ok(()) };
        if route.health.unconfirmed.is_none_or(|unconfirmed| unconfirmed > attempt) {
            return Ok(());
        } else if !reply.reply_msg.is_empty() {
            self.fail_unconfirmed(lane, &error!(Device, "{}", reply.reply_msg));
        } else if reply.identity() != path.key.identity {
            return Err(restarted().with_kind(ErrorKind::Unreachable));
        } else {
            self.confirm_closed(lane);
        }
        Ok(())
    }
}
