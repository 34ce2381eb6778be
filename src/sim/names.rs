//! Two names for one engine share its RDMA paths, and learn of a fence at different times.

use std::sync::{Arc, Mutex};

use super::host::Engine;
use super::world::World;
use crate::base::error::Error;
use crate::base::sync::lock;
use crate::link::failures::fenced;
use crate::link::job::{Descriptor, HoldId, Job, Outcomes};
use crate::link::machine::Carrier;
use crate::link::path::{Listener, PathEvent};
use crate::link::rdma::rail::FarNic;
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
fn a_name_that_is_behind_is_told_so_and_its_writes_fail() {
    let world = World::new(0, None, false);
    let [engine, peer] = [0, 1].map(|host| Engine::start(&world, host));
    let found = Arc::new(peer.describe(world.now()));
    // Each name's id for the path is the epoch that it knows.
    let is_closed = |epoch| {
        let (hear, events) = std::sync::mpsc::channel();
        let listener = Listener::new(engine.withdrawals.clone(), move |event| _ = hear.send(event));
        let far = FarNic { found: found.clone(), device: "nic0".into(), epoch, has_other_way: true };
        engine.rails[0].with(&world, |rail| rail.attach(epoch, far, listener));
        events.try_iter().any(|event| matches!(event, PathEvent::Closed(_)))
    };
    assert_eq!([1, 0, 1].map(is_closed), [false, true, false]);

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
            routing: Default::default(),
        };
        engine.rails[0].with(&world, |rail| rail.enqueue(epoch, Box::new(job).into()));
        lock(&outcomes.0).as_ref().is_some_and(|why| why.message().contains(fenced().message()))
    };
    assert_eq!([(Op::Write, 0), (Op::Read, 0), (Op::Write, 1)].map(is_fenced), [true, false, false]);
    [engine, peer].iter().for_each(|engine| engine.stop(&world));
}
