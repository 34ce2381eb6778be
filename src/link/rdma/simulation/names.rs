//! Two names for one engine share its lanes, and learn of a fence at different times.

use std::sync::{Arc, Mutex};

use super::engine::Engine;
use super::world::World;
use crate::base::error::{Error, ErrorKind};
use crate::base::promise::Promise;
use crate::base::sync::lock;
use crate::link::job::{Descriptor, Job, Outcomes, fenced};
use crate::link::rdma::path::PathKey;
use crate::link::seal::HoldId;
use crate::memory::{Bindings, Lent, RegionSpec};
use crate::wire::Op;
use crate::wire::stream::NO_HORIZON;

#[derive(Default)]
struct Failure(Mutex<Option<Error>>);

impl Outcomes for Failure {
    fn end(&self, _: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        *lock(&self.0) = failure;
    }

    fn hold(&self) -> HoldId {
        unreachable!("nothing is posted")
    }

    fn release(&self, _: HoldId) {}
}

#[test]
fn a_name_that_is_behind_neither_attaches_nor_brings_its_writes() {
    let world = World::new(0, false);
    let [engine, peer] = [0, 1].map(|host| Engine::start(&world, host));
    let found = peer.describe(world.now());
    let attach = |epoch| {
        let key = PathKey::new(&found.metadata, "nic0");
        let lane = engine.with(&world, 0, |rail| rail.attach(key, &found, epoch, &Promise::default()));
        lane.unwrap().map_err(|why| why.kind())
    };
    let lane = attach(1).unwrap();
    assert_eq!([attach(0), attach(1)], [Err(ErrorKind::PeerLost), Ok(lane)]);

    let is_fenced = |(op, epoch)| {
        let outcomes = Arc::<Failure>::default();
        let mut bindings = Bindings::default();
        // SAFETY: the job gets no turn, so nothing touches it.
        let binding = bindings.bind_loose(unsafe { Lent::new(RegionSpec::host(1, 1, "", false)) }).unwrap();
        let job = Job {
            op,
            peer: 1,
            peer_name: "alias".into(),
            peer_meters: engine.counters.metrics().peer("alias"),
            batch: 0,
            submitted: world.now(),
            deadline: None,
            descriptors: vec![Descriptor { local: 1, remote: 1, length: 1, binding, task: 0 }],
            bindings,
            horizon: NO_HORIZON,
            outcomes: outcomes.clone(),
            remote_binding: Default::default(),
            ticket: None,
            part: None,
        };
        engine.with(&world, 0, |rail| rail.take_over(lane, epoch, [job.into()]));
        lock(&outcomes.0).as_ref().is_some_and(|why| why.message().contains(fenced().message()))
    };
    assert_eq!([(Op::Write, 0), (Op::Read, 0), (Op::Write, 1)].map(is_fenced), [true, false, false]);
    [engine, peer].iter().for_each(|engine| engine.stop(&world));
}
