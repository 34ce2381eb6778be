//! What happens in a run: users and faults at random, and then a calm in which all must come right.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::engine::{Engine, name_of};
use super::fabric::{Fabric, Odds};
use super::ledger::{LENGTH_MAX, Order, REGIONS, ZONE_BYTES, overlap};
use super::world::World;
use super::{control, failover, routing};
use crate::base::counters::Counter;
use crate::base::error::{Error, ErrorKind, error};
use crate::base::sync::lock;
use crate::link::job::{Descriptor, Job, Outcomes, Selection, locally_unregistered};
use crate::link::rdma::nic::Event;
use crate::link::seal::{HoldId, Withheld};
use crate::memory::{Bindings, Lent, Miss, RegionSpec};
use crate::wire::Op;
use crate::wire::stream::NO_HORIZON;

/// Longer than any fault lasts, and too short for the longer timeout to end work that is stuck.
const RECOVERY_LIMIT: Duration = Duration::from_secs(10);
/// Few for each host, so that jobs share batches and cancels find work.
const BATCHES: usize = 3;

/// Something that is done by, or to, a host and one of its peers.
type Action = fn(&Rc<World>, &Rc<Engine>, usize);

pub const FAULTS: [(&str, Action); 12] = [
    ("a batch is cancelled", cancel),
    ("a region is unregistered", |world, engine, _| world.spawn(unregister(world.clone(), engine.clone()))),
    ("a descriptor is fetched again", |world, engine, peer| {
        world.spawn(control::refresh(world.clone(), engine.clone(), peer));
    }),
    ("a stream breaks", control::hang_up),
    ("a peer is fenced", fence),
    ("an engine restarts", restart),
    ("a pair fails", fail_a_pair),
    ("a link goes down", |world, engine, _| {
        let until = world.now() + world.dice.delay(3 * world.tempo);
        let mut fabric = world.fabric();
        let is_reported = world.has_stream && fabric.strikes(2, "a port reports that it is down");
        let device = &mut fabric.devices[a_device(world, engine)];
        device.down_until = until;
        if is_reported {
            // The event for its coming back is missed.
            device.inactive_until = until;
            device.events.push(Event::PortDown);
        }
    }),
    ("a NIC hangs", |world, engine, _| {
        let until = world.now() + world.dice.delay(3 * world.tempo);
        world.fabric().devices[a_device(world, engine)].hung_until = until;
    }),
    ("a poller stalls", stall),
    ("a region is unregistered behind a stalled poller", |world, engine, peer| {
        stall(world, &world.engine(peer), engine.host);
        world.spawn(unregister(world.clone(), engine.clone()));
    }),
    ("a completion queue breaks", |world, engine, _| {
        world.fabric().break_queue(a_device(world, engine), !world.dice.one_in(4));
    }),
];

/// Stands for a job's batch.
struct Reports(Arc<Mutex<Fabric>>, Mutex<Withheld>);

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
            fabric.ledger.end(fabric.now, id, failure.as_ref());
            let what = match &failure {
                None => "descriptors completed",
                Some(why) if why.kind() == ErrorKind::Timeout => "descriptors timed out",
                Some(_) => "descriptors failed",
            };
            *fabric.tally.entry(what).or_default() += 1;
        }
    }
}

pub fn play(world: &Rc<World>) {
    let dice = &world.dice;
    *world.engines.borrow_mut() = (0..world.hosts).map(|host| Engine::start(world, host)).collect();
    // Each run has only some kinds of fault, so that no kind always hides another.
    let odds = |choices: &[usize]| if dice.one_in(2) { dice.pick(choices) } else { 0 };
    world.fabric().odds = Odds {
        partial_post: odds(&[10, 100]),
        refusal: odds(&[0, 10, 100]),
        rejection: odds(&[0, 30, 300]),
        lost_answer: odds(&[30, 300]),
        mishap: odds(&[4, 8, 30]),
    };
    let faults: Vec<_> = FAULTS.into_iter().filter(|_| dice.one_in(2)).collect();
    let two_hosts = || {
        let host = dice.below(world.hosts);
        (host, (host + 1 + dice.below(world.hosts - 1)) % world.hosts)
    };
    let (mut host, mut peer) = two_hosts();
    for _ in 0..10 + dice.below(50) {
        world.pass(dice.delay(world.tempo));
        // Faults matter most where work has just begun, so the same two hosts often come up again.
        (host, peer) = match dice.below(4) {
            0 => (host, peer),
            1 => (peer, host),
            _ => two_hosts(),
        };
        let engine = world.engine(host);
        if faults.is_empty() || dice.one_in(2) {
            submit(world, &engine, peer, !dice.one_in(4));
        } else {
            let (what, action) = dice.pick(&faults);
            world.fabric().trace(format_args!("at host {host}, with host {peer}:"));
            world.fabric().note(what);
            action(world, &engine, peer);
        }
    }

    world.fabric().odds = Odds::default();
    // This finds a completion queue that broke unseen under an idle rail.
    (0..world.hosts).for_each(|host| world.engine(host).with_each(world, |_| ()));
    settle(world, "the faults stopped");
    for host in 0..world.hosts {
        (0..world.hosts)
            .filter(|&peer| peer != host)
            .for_each(|peer| submit(world, &world.engine(host), peer, false));
    }
    let failed = || world.fabric().tally.get("descriptors failed").copied();
    let failed_before = failed();
    settle(world, "a calm");
    assert_eq!(failed(), failed_before, "work failed in the calm");
    if world.rails_per_host > 1 || world.has_stream {
        failover::play(world);
        assert_eq!(failed(), failed_before, "work failed with the loss of one NIC");
    }
    world.engines.take().iter().for_each(|engine| engine.stop(world));
    world.fabric().ledger.assert_no_stray_byte();
}

/// All work ends, every credit comes back, and every rail falls asleep for good.
pub fn settle(world: &Rc<World>, after: &str) {
    world.fabric().trace(format_args!("waiting for the work to end, after {after}"));
    let limit = world.now() + RECOVERY_LIMIT;
    world.run_until(|| world.now() > limit);
    world.fabric().ledger.assert_ended(after, |_| true);
    assert_eq!(world.fabric().ledger.waiting, 0, "a failure never got its seal");
    for engine in world.engines.borrow().iter() {
        assert_eq!(engine.counters.get(Counter::RdmaCreditsInUse), 0, "credits never came back");
    }
    assert!(world.now() <= limit, "something keeps busy with no work to do");
}

pub fn a_device(world: &World, engine: &Engine) -> usize {
    engine.host * world.rails_per_host + world.dice.below(world.rails_per_host)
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

pub fn submit(world: &Rc<World>, engine: &Rc<Engine>, peer: usize, expires: bool) {
    let Some(session) = engine.sessions.borrow().get(&peer).cloned() else { return };
    let (dice, target, now) = (&world.dice, world.engine(peer), world.now());
    let (op, batch) = (dice.pick(&[Op::Read, Op::Write]), dice.below(BATCHES) as u64);
    let doomed = session.identity != target.own.identity
        || op == Op::Write && session.epoch != target.own.epoch_of(&engine.own.name);
    let zone = |host, zone| world.fabric().ledger.zone(host, zone);
    let is_open =
        |zone: &Range<u64>| target.regions.binder().bind(&mut Bindings::default(), zone.start, 1).is_ok();
    let closed: Vec<_> = (0..REGIONS).map(|index| zone(peer, index)).filter(|zone| !is_open(zone)).collect();
    let (loose, bounce_odds) = (zone(engine.host, REGIONS), dice.pick(&[0, 0, 1, 3]));
    let (mut descriptors, mut bindings) = (Vec::new(), Bindings::default());
    for _ in 0..dice.up_to(48) {
        let length = 1 + dice.below(LENGTH_MAX) as u64;
        let (mut local, remote) = (a_range(world, engine.host, length), a_range(world, peer, length));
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
        let order =
            Order { from, to: peer, op, batch, local: local.clone(), remote: remote.clone(), deadline };
        let Some(task) = world.fabric().ledger.open(order, &closed, doomed) else { continue };
        descriptors.push(Descriptor { local: local.start, remote: remote.start, length, binding, task });
    }
    let Some(ids) = descriptors.first().zip(descriptors.last()).map(|(first, last)| first.task..=last.task)
    else {
        return;
    };
    world
        .fabric()
        .trace(format_args!("host {} submits {ids:?}: {op:?}, host {peer}, batch {batch}", engine.host));
    let transfer = Job {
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
        outcomes: Arc::new(Reports(world.fabric.clone(), Mutex::default())),
        remote_binding: Default::default(),
        ticket: None,
        part: None,
    };
    routing::submit(world, engine, peer, transfer);
}

fn stall(world: &Rc<World>, engine: &Rc<Engine>, _: usize) {
    let until = world.now() + world.dice.delay(3 * world.tempo);
    engine.threads[world.dice.below(world.rails_per_host)].stalled_until.set(until);
}

fn cancel(world: &Rc<World>, engine: &Rc<Engine>, _: usize) {
    let (batch, why) = (world.dice.below(BATCHES) as u64, error!(Cancelled, "it was cancelled"));
    engine.withdraw(world, Selection::Batch(batch), &why, |order| order.batch == batch);
}

/// In the engine's steps, between which other threads go on. The zone is registered again later.
async fn unregister(world: Rc<World>, engine: Rc<Engine>) {
    let zone = world.dice.below(REGIONS);
    let range = world.fabric().ledger.zone(engine.host, zone);
    let Some(region) = engine.regions.remove(range.start).filter(|_| engine.is_running()) else { return };
    world.fabric().trace(format_args!("host {} closes region {zone}", engine.host));
    let touches = |order: &Order| overlap(&order.local, &range) || overlap(&order.remote, &range);
    world.fabric().ledger.mark(touches, |fate| fate.excused = true);
    world.sleep_up_to(Duration::from_micros(100)).await;
    if !engine.is_running() {
        return;
    }
    engine.withdraw(&world, Selection::ClosedRegions, &locally_unregistered(), |order| {
        overlap(&order.local, &range)
    });
    assert!(!region.is_leased(), "a rail kept its lease on a closed region");
    engine.pins.borrow_mut().remove(&zone);
    world.fabric().ledger.wipe(range.clone());
    world.sleep_up_to(world.tempo).await;
    if engine.is_running() {
        world.fabric().trace(format_args!("host {} registers region {zone} again", engine.host));
        engine.register(&world, zone);
        // Peers that are told of it look at once.
        for peer in (0..world.hosts).filter(|&peer| peer != engine.host && world.dice.one_in(2)) {
            world.spawn(control::refresh(world.clone(), world.engine(peer), engine.host));
        }
    }
}

fn fence(world: &Rc<World>, engine: &Rc<Engine>, peer: usize) {
    let writes = |order: &Order| (order.from, order.to, order.op) == (peer, engine.host, Op::Write);
    lock(&engine.own.epochs).raise(&name_of(peer), world.now());
    engine.with_each(world, |rail| rail.cut_off(&name_of(peer)).unwrap());
    world.fabric().ledger.mark(writes, |fate| (fate.excused, fate.barred) = (true, true));
    control::hang_up(world, &world.engine(peer), engine.host);
}

fn restart(world: &Rc<World>, engine: &Rc<Engine>, _: usize) {
    let host = engine.host;
    engine.stop(world);
    let mut fabric = world.fabric();
    fabric.ledger.mark(|order| order.to == host, |fate| (fate.excused, fate.barred) = (true, true));
    for zone in 0..REGIONS {
        let range = fabric.ledger.zone(host, zone);
        fabric.ledger.wipe(range);
    }
    drop(fabric);
    let next = Engine::start(world, host);
    world.engines.borrow_mut()[host] = next;
    (0..world.hosts).for_each(|peer| control::hang_up(world, &world.engine(peer), host));
}

fn fail_a_pair(world: &Rc<World>, engine: &Rc<Engine>, _: usize) {
    let mut fabric = world.fabric();
    let qps: Vec<usize> = fabric.devices[a_device(world, engine)].numbers.values().copied().collect();
    if !qps.is_empty() {
        fabric.fail(world.dice.pick(&qps), true);
    }
}
