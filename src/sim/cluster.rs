//! The hosts' present engines, and the scheduler that stands in for their threads.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::host::Engine;
use super::world::World;

/// Far more than any run takes, so that one that spins fails soon.
const STEPS_MAX: usize = 4_000_000;

/// In a run that is timed, the clock moves by at least this much, and only when nothing else can happen.
const TICK: Duration = Duration::from_micros(1);

/// Does what an engine's links have left for its control thread. Gives whether there was anything.
pub type Control = fn(&Rc<Cluster>, &Rc<Engine>) -> bool;

pub struct Cluster {
    world: World,
    /// By host.
    pub engines: RefCell<Vec<Rc<Engine>>>,
    /// By host: until when its control thread is busy with something else.
    pub busy_until: RefCell<Vec<Instant>>,
    /// By host: until when the RPCs to it are held up.
    pub silent_until: RefCell<Vec<Instant>>,
    control: Control,
}

impl Deref for Cluster {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Cluster {
    pub fn start(world: World, control: Control) -> Rc<Self> {
        let engines = RefCell::new((0..world.hosts).map(|host| Engine::start(&world, host)).collect());
        let [busy_until, silent_until] = [(); 2].map(|()| vec![world.now(); world.hosts].into());
        Rc::new(Self { engines, busy_until, silent_until, world, control })
    }

    pub fn engine(&self, host: usize) -> Rc<Engine> {
        self.engines.borrow()[host].clone()
    }

    /// Lets one of a task, the fabric, the network and the engines' threads act. False if none can yet.
    fn step(self: &Rc<Self>) -> bool {
        let now = self.now();
        let on_a_host = |act: &dyn Fn(&Rc<Engine>) -> bool| {
            let first = self.dice.below(self.hosts);
            (first..self.hosts).chain(0..first).any(|host| act(&self.engine(host)))
        };
        let take_a_turn = |engine: &Rc<Engine>| {
            let (before, after) = engine.threads.split_at(self.dice.below(engine.threads.len()));
            let a_turn = || after.iter().chain(before).any(|thread| thread.turn_if_due(self, now));
            let a_command = || engine.firmwares.iter().any(|firmware| firmware.step_if_due(self, now));
            let turns_first = before.len() % 2 == 0;
            (turns_first && a_turn()) || a_command() || (!turns_first && a_turn())
        };
        let control = |engine: &Rc<Engine>| {
            now >= self.busy_until.borrow()[engine.host] && (self.control)(self, engine)
        };
        let actors: [&dyn Fn() -> bool; 6] = [
            &|| self.resume_a_task(now),
            &|| self.fabric().step(),
            &|| self.fabric().step(),
            &|| self.fabric().step_network(),
            &|| on_a_host(&take_a_turn),
            &|| on_a_host(&control),
        ];
        let (before, after) = actors.split_at(self.dice.below(actors.len()));
        after.iter().chain(before).any(|act| act())
    }

    fn next_timer(&self) -> Option<Instant> {
        let (now, engines) = (self.now(), self.engines.borrow());
        let threads =
            engines.iter().flat_map(|engine| &engine.threads).filter_map(|thread| thread.next_timer(now));
        let firmwares = engines
            .iter()
            .flat_map(|engine| &engine.firmwares)
            .filter_map(|firmware| firmware.next_timer(now));
        let control = self.busy_until.borrow().iter().copied().filter(|&until| until > now).min();
        [threads.chain(firmwares).min(), control, self.next_task(), self.fabric().next_timer()]
            .into_iter()
            .flatten()
            .min()
    }

    /// The script's sleep. Its timer is a task like any other.
    pub fn pass(self: &Rc<Self>, time: Duration) {
        let (until, later) = (self.now() + time, self.clone());
        self.spawn(async move { later.sleep(until.saturating_duration_since(later.now())).await });
        self.run_until(|| self.now() >= until);
    }

    /// Runs until `is_over`, which is asked before each step, or until nothing will ever happen again.
    pub fn run_until(self: &Rc<Self>, is_over: impl Fn() -> bool) {
        let is_timed = self.fabric().is_hollow;
        for _ in 0..STEPS_MAX {
            if is_over() {
                return;
            } else if self.step() {
                let time = if is_timed { 0 } else { 1 + self.dice.below(20) as u64 };
                self.fabric().now += Duration::from_micros(time);
            } else if let Some(timer) = self.next_timer() {
                let soonest = self.now() + if is_timed { TICK } else { Duration::ZERO };
                self.fabric().now = timer.max(soonest);
            } else {
                return;
            }
        }
        panic!("the run spins without end");
    }
}
