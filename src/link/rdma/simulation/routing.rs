//! Each peer's real fan, used as the engine's `peer` uses it, and a stream that takes no time.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::ledger::bytes_at;
use super::world::World;
use crate::base::error::{Result, error};
use crate::flow::{Cut, Flow, Gauges, Outcome, Tracked};
use crate::link::admit::admit;
use crate::link::job::{Job, fenced, locally_unregistered, refusal};
use crate::link::pipe::LIMITS;
use crate::link::rdma::fan::{Connection, Fan, Rails, Submitted, Terms};
use crate::link::rdma::rail::Rail;
use crate::memory::{Bindings, Chunk};
use crate::wire::Op;
use crate::wire::stream::Verdict;
use crate::wire::topology::Topology;

struct RailsOf<'a>(&'a Rc<World>, &'a Rc<Engine>);

impl Rails for RailsOf<'_> {
    fn names(&self) -> Vec<String> {
        (0..self.0.rails_per_host).map(|index| format!("nic{index}")).collect()
    }

    fn topology(&self) -> Arc<Topology> {
        self.0.topology.clone()
    }

    fn with<T>(&self, rail: usize, change: impl FnOnce(&mut Rail) -> T) -> Result<T> {
        self.1.with(self.0, rail, change).ok_or_else(|| error!(Cancelled, "the engine was destroyed"))
    }
}

pub fn attach(world: &Rc<World>, engine: &Rc<Engine>, peer: usize, connection: Connection) {
    let (rails, mut fans) = (RailsOf(world, engine), engine.fans.borrow_mut());
    if let Some(fan) = fans.get_mut(&peer) {
        return fan.renew(&rails, connection).unwrap();
    }
    let terms = Terms {
        peer: peer as u64,
        has_stream: world.has_stream,
        piece_min_bytes: world.dice.pick(&[8, 40, 1000]),
        turn: world.dice.below(4),
        counters: engine.counters.clone(),
    };
    let call = engine.steward_calls.0.clone();
    fans.insert(peer, Fan::new(&rails, terms, connection, Box::new(move || _ = call.send(peer))).unwrap());
}

pub fn submit(world: &Rc<World>, engine: &Rc<Engine>, peer: usize, job: Job) {
    let mut fans = engine.fans.borrow_mut();
    let fan = fans.get_mut(&peer).expect("a session has a fan");
    if let Submitted::Stream(job) = fan.submit(&RailsOf(world, engine), world.now(), job.into()) {
        world.fabric().note("a job is submitted to the stream");
        carry_on_stream(world, engine, peer, *job);
    }
    start_stewards(world, engine);
}

pub fn start_stewards(world: &Rc<World>, engine: &Rc<Engine>) {
    for peer in engine.steward_calls.1.try_iter() {
        let (later, engine) = (world.clone(), engine.clone());
        world.spawn(async move {
            later.sleep_up_to(Duration::from_millis(1)).await;
            while let Some(pause) = steer(&later, &engine, peer) {
                later.sleep(pause).await;
            }
        });
    }
}

fn steer(world: &Rc<World>, engine: &Rc<Engine>, peer: usize) -> Option<Duration> {
    let steered = engine.fans.borrow_mut().get_mut(&peer)?.steer(&RailsOf(world, engine), world.now());
    for job in steered.for_stream {
        world.fabric().note("a job moves to the stream");
        carry_on_stream(world, engine, peer, job);
    }
    start_stewards(world, engine);
    steered.pause
}

fn carry_on_stream(world: &Rc<World>, engine: &Rc<Engine>, peer: usize, mut job: Tracked<Job>) {
    let (session, target, now) = (engine.sessions.borrow()[&peer].clone(), world.engine(peer), world.now());
    let is_fenced = job.job.op == Op::Write && session.epoch != target.own.epoch_of(&engine.own.name);
    if is_fenced || session.identity != target.own.identity {
        return job.fail(&fenced(), |_, _| true);
    }
    let mut flow = Flow::new(LIMITS, world.settings.timeout, engine.counters.clone(), Gauges::default());
    flow.enqueue(0, job);
    flow.set_open(0, true);
    while let Some(turn) = flow.next_turn() {
        let burst = flow.cut(now, turn, |job: &Job, slice| {
            let (mut chunk, entry) = (Chunk::default(), job.entry(slice));
            let verdict = admit(
                &target.regions.binder(),
                &mut Bindings::default(),
                &mut chunk,
                0,
                job.op,
                entry,
                job.horizon,
            );
            if verdict != Verdict::Done {
                return Cut::Refuse(refusal(verdict));
            } else if !job.add_local(&mut chunk, 0, slice) {
                return Cut::Refuse(locally_unregistered());
            }
            let descriptor = job.descriptor(slice.descriptor);
            world.fabric().ledger.landing(descriptor.task);
            let range = |start| start + slice.offset..start + slice.offset + u64::from(slice.bytes);
            // SAFETY: the two ranges are the ledger's and apart, and the run has one thread.
            let (local, remote) =
                unsafe { (bytes_at(range(descriptor.local)), bytes_at(range(descriptor.remote))) };
            if job.op == Op::Write {
                remote.copy_from_slice(local)
            } else {
                local.copy_from_slice(remote)
            }
            Cut::Take(slice.bytes)
        });
        burst.into_iter().for_each(|burst| flow.retire(now, burst, |_| Outcome::Done));
    }
}
