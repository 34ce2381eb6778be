//! What users do in a run: submit work, and wait for it to end.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::cluster::Cluster;
use super::driver::drive;
use super::fabric::Fabric;
use super::host::{Engine, name_of};
use super::ledger::{LENGTH_MAX, Order, REGIONS, ZONE_BYTES, overlap};
use super::world::World;
use crate::base::counters::Counter;
use crate::base::error::{Error, ErrorKind};
use crate::base::sync::lock;
use crate::link::job::{Descriptor, HoldId, Job, Outcomes, Withheld};
use crate::memory::{Bindings, Lent, Miss, RegionSpec};
use crate::wire::Op;
use crate::wire::stream::NO_HORIZON;

/// Longer than any fault lasts, and too short for the longer timeout to end work that is stuck.
const RECOVERY_LIMIT: Duration = Duration::from_secs(10);
/// Few for each host, so that jobs share batches and cancels find work.
pub const BATCHES: usize = 3;

/// Stands for a job's batch, which may have a notice.
struct Reports(Arc<Mutex<Fabric>>, Mutex<Withheld>, bool);

impl Outcomes for Reports {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        let tasks: Vec<_> = tasks.collect();
        if !failure.as_ref().is_some_and(|why| lock(&self.1).keep(tasks.iter().copied(), why)) {
            self.show(tasks, failure);
        } else if !std::thread::panicking() {
            let fabric = &mut *lock(&self.0);
            fabric.note("a failure waits for its seal");
            tasks.into_iter().for_each(|id| fabric.ledger.withhold(id));
        }
    }

    fn has_notice(&self) -> bool {
        self.2
    }

    fn hold(&self) -> HoldId {
        lock(&self.1).hold()
    }

    fn release(&self, hold: HoldId) {
        lock(&self.1).release(hold).into_iter().for_each(|(tasks, why)| self.show(tasks, Some(why)));
    }
}

impl Reports {
    fn show(&self, tasks: Vec<u32>, failure: Option<Error>) {
        if std::thread::panicking() {
            return;
        }
        let fabric = &mut *lock(&self.0);
        for id in tasks {
            fabric.trace(format_args!("descriptor {id} ends: {failure:?}"));
            // Any message of the user's own takes longer than a placement.
            fabric.place(|write| !self.2 && write.descriptors.contains(&id));
            fabric.ledger.end(fabric.now, id, failure.as_ref());
            let what = match &failure {
                None => "descriptors completed",
                Some(why) if why.kind() == ErrorKind::Timeout => "descriptors timed out",
                Some(why) if why.kind() == ErrorKind::Mismatch => "a check finds wrong bytes",
                Some(_) => "descriptors failed",
            };
            *fabric.tally.entry(what).or_default() += 1;
        }
    }
}

/// In one of the host's regions, or across a seam between two.
fn a_range(world: &World, host: usize, length: u64) -> Range<u64> {
    let (dice, first) = (&world.dice, world.fabric().ledger.zone(host, 0).start);
    let offset = match dice.one_in(16) {
        true => (1 + dice.below(REGIONS - 1)) as u64 * ZONE_BYTES - length / 2,
        false => dice.roll() % (REGIONS as u64 * ZONE_BYTES - length),
    };
    first + offset..first + offset + length
}

pub fn submit(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize, expires: bool) {
    let (dice, target, now) = (&world.dice, world.engine(peer), world.now());
    let (op, batch) = (dice.pick(&[Op::Read, Op::Write]), dice.below(BATCHES) as u64);
    let (binding, epoch) = (engine.binding(peer), target.own.epoch_of(&engine.own.name));
    let doomed =
        binding.is_some_and(|bound| bound.0 != target.own.identity || op == Op::Write && bound.1 != epoch);
    // A connection that is being made may have been welcomed before the last restart or fence.
    let excused = binding.is_none() && (epoch > 0 || world.fabric().tally.contains_key("an engine restarts"));
    let zone = |host, zone| world.fabric().ledger.zone(host, zone);
    let is_open =
        |zone: &Range<u64>| target.regions.binder().bind(&mut Bindings::default(), zone.start, 1).is_ok();
    let closed: Vec<_> = (0..REGIONS).map(|index| zone(peer, index)).filter(|zone| !is_open(zone)).collect();
    let (loose, bounce_odds) = (zone(engine.host, REGIONS), dice.pick(&[0, 0, 1, 3]));
    let (mut descriptors, mut bindings) = (Vec::<Descriptor>::new(), Bindings::default());
    let job = world.fabric().ledger.count();
    // The odds that a descriptor follows the last one on both sides.
    let (length_max, run_odds) = if world.has_small_pages {
        (dice.pick(&[8, LENGTH_MAX]), dice.pick(&[0, 1, 2]))
    } else {
        (LENGTH_MAX, 0)
    };
    for _ in 0..dice.up_to(48) {
        let length = 1 + dice.below(length_max) as u64;
        let (mut local, mut remote) = (a_range(world, engine.host, length), a_range(world, peer, length));
        if let Some(last) = descriptors.last().filter(|_| dice.one_in(run_odds)) {
            let follow = |range: &mut Range<u64>, host, start: u64| {
                // Now and then on one side only.
                if start + length <= zone(host, REGIONS).start && !dice.one_in(8) {
                    *range = start..start + length;
                }
            };
            follow(&mut local, engine.host, last.local + last.length);
            follow(&mut remote, peer, last.remote + last.length);
        }
        if dice.one_in(bounce_odds) {
            let start = loose.start + dice.roll() % (ZONE_BYTES - length);
            local = start..start + length;
        }
        let binding = match engine.regions.binder().bind(&mut bindings, local.start, length) {
            Ok(binding) => binding,
            Err(Miss::Outside) if overlap(&local, &loose) => {
                // SAFETY: the ledger owns the range for the whole run.
                bindings
                    .bind_loose(unsafe { Lent::new(RegionSpec::host(local.start, length, "", false)) })
                    .unwrap()
            }
            Err(_) => continue,
        };
        let (from, deadline) = (engine.host, expires.then_some(now + world.settings.timeout));
        let id = world.fabric().ledger.count();
        let order = Order {
            id,
            job,
            from,
            to: peer,
            op,
            batch,
            local: local.clone(),
            remote: remote.clone(),
            deadline,
        };
        let Some(task) = world.fabric().ledger.open(order, &closed, doomed, excused) else { continue };
        descriptors.push(Descriptor { local: local.start, remote: remote.start, length, binding, task });
    }
    let Some(ids) = descriptors.first().zip(descriptors.last()).map(|(first, last)| first.task..=last.task)
    else {
        return;
    };
    world
        .fabric()
        .trace(format_args!("host {} submits {ids:?}: {op:?}, host {peer}, batch {batch}", engine.host));
    let job = Job {
        peer_meters: Default::default(),
        op,
        peer: peer as u64,
        peer_name: name_of(peer).into(),
        batch,
        submitted: now,
        // Later than any run lasts.
        deadline: (!expires).then_some(now + Duration::from_secs(86_400)),
        descriptors,
        bindings,
        horizon: NO_HORIZON,
        outcomes: Arc::new(Reports(world.fabric.clone(), Mutex::default(), job % 2 == 1)),
        routing: Default::default(),
    };
    drive(world, engine, peer, |router, now| router.submit(now, Box::new(job).into()));
}

/// All work ends, every credit comes back, and every thread falls asleep for good.
pub fn settle(world: &Rc<Cluster>, after: &str) {
    world.fabric().trace(format_args!("waiting for the work to end, after {after}"));
    let limit = world.now() + RECOVERY_LIMIT;
    world.run_until(|| world.now() > limit);
    world.fabric().ledger.assert_ended(after, |_| true);
    assert_eq!(world.fabric().ledger.waiting, 0, "a failure never got its seal");
    for engine in world.engines.borrow().iter() {
        let credits = [Counter::RdmaCreditsInUse, Counter::StreamCreditsInUse]
            .map(|counter| engine.counters.get(counter));
        assert_eq!(credits, [0, 0], "credits never came back");
    }
    assert!(world.now() <= limit, "something keeps busy with no work to do");
}
