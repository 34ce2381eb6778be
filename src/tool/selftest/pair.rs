//! The checks of one row, as orders to its ends.

use std::time::{Duration, Instant};

use super::host::{End, Host};
use super::messages::{
    BadRanges, Counters, Errand, Move, Moved, Order, PROMPT, Part, Ready, Role, SMALL_QUEUE_DEPTH, Setup,
};
use super::row::{Check, Outcome, Row, Side};
use crate::base::name::Name;
use crate::tool::failure::{Failure, Kind, Result, failure};
use crate::tool::link::{Link, Op};
use crate::tool::output::{size, time};
use crate::tool::pattern::Pattern;

const RATE_PIECE_BYTES: usize = 128 << 10;
const FLOOD_THREADS: usize = 4;
const FLOOD_DESCRIPTORS: usize = 1 << 14;
/// Weir packs pieces of this size.
const TINY_PIECE_BYTES: usize = 128;
/// How long a transfer would last that a check interrupts.
const ENDLESS_SECONDS: f64 = 3.0;

const FALLBACK_FIX: &str = "check that every switch on the way takes the NICs' MTU, and that RoCE's traffic class \
                            (MC_IB_TC) is lossless; WEIR_LOG=info shows why the path was given up";

const GPU_FIX: &str =
    "if host memory works on this path, see `nvidia-smi` and `dmesg` for the GPU, and `weir doctor`";

fn fix(check: Check) -> &'static str {
    match check {
        Check::Connect => {
            "run `weir doctor` on each host, and open the ports MC_MIN_RPC_PORT to MC_MAX_RPC_PORT between them"
        }
        Check::Rate => FALLBACK_FIX,
        Check::Overflow => "see `dmesg` for a queue's error, and report it with `weir selftest --json`",
        Check::Fence => {
            "let transfers end before you unregister their memory, and report it with `weir selftest --json`"
        }
        Check::Final => {
            "try MC_IB_PCI_RELAXED_ORDERING=0, guard servers with WEIR_VERIFY=1, and report it with `weir selftest --json`"
        }
        Check::Isolation => "admit only peers that you trust, and report it with `weir selftest --json`",
        Check::Guest => {
            "keep one engine for the life of a process, and report it with `weir selftest --json`"
        }
    }
}

/// How a round spends its share of the time.
#[derive(Clone, Copy)]
pub struct Pace {
    /// For each rate.
    pub measure: Duration,
    /// For bytes that must not come, and for an idle engine.
    pub watch: Duration,
    pub deadline: Instant,
}

/// An end that starts transfers.
struct Initiator<'host> {
    end: End<'host>,
    /// What other links had carried when it was last asked.
    stray_bytes: u64,
}

pub struct Pair<'run> {
    pub row: &'run mut Row,
    hosts: [&'run Host; 2],
    /// The initiator's.
    setup: Setup,
    pace: Pace,
    here: Initiator<'run>,
    there: End<'run>,
    /// The target's name and its buffer's address.
    target: (String, usize),
    /// A second peer of the target, until it is killed.
    cramped: Option<Initiator<'run>>,
    pattern: Pattern,
    /// 0 until the row has moved bytes on its link.
    endless_bytes: u64,
}

fn during<T>(what: &str, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|why| why.context(what))
}

fn count(counters: &Counters, name: &str) -> u64 {
    counters.get(name).copied().unwrap_or(0)
}

impl Initiator<'_> {
    /// Gives why `link` does not reach the target, if it does not.
    fn connect(&mut self, (peer, address): (String, usize), link: Link) -> Result<Option<String>> {
        self.end.answer::<Ready>()?;
        let why_not = self.end.ask(Order::Run(Errand::Connect { peer, address }))?;
        self.settle(link).map(|_| why_not)
    }

    /// Gives its counters, and how many bytes have taken another link than `link` since the last call.
    fn settle(&mut self, link: Link) -> Result<(Counters, u64)> {
        let counters = self.end.ask(Order::Settle)?;
        let others = Link::ALL.into_iter().filter(|&other| other != link);
        let stray =
            others.flat_map(|other| Op::ALL.map(|op| count(&counters, &format!("{other}.{op}_bytes")))).sum();
        Ok((counters, stray - std::mem::replace(&mut self.stray_bytes, stray)))
    }

    fn shift(&mut self, target: &mut End<'_>, what: Move) -> Result<Moved> {
        if what.op == Op::Read {
            target.order(Order::Fill(what.part, what.pattern))?;
        }
        let moved = self.end.ask(Order::Run(Errand::Move(what)))?;
        if what.op == Op::Write {
            target.order(Order::Check(what.part, what.pattern))?;
        }
        Ok(moved)
    }
}

fn fell_back(bytes: u64, link: Link) -> Failure {
    failure!(Unavailable, "{} took another link than {link}; {FALLBACK_FIX}", size(bytes))
}

impl<'run> Pair<'run> {
    /// Returns at once, while its processes start.
    pub fn start(row: &'run mut Row, hosts: [&'run Host; 2], bytes: usize, pace: Pace) -> Self {
        let [setup, theirs] =
            [&row.here, &row.there].map(|side| Setup { link: row.link, place: side.place.clone(), bytes });
        let here =
            Initiator { end: hosts[0].start(Role::Initiator(setup.clone()), pace.deadline), stray_bytes: 0 };
        let there = hosts[1].start(Role::Target(theirs), pace.deadline);
        let (target, pattern) = Default::default();
        Self { row, hosts, setup, pace, here, there, target, cramped: None, pattern, endless_bytes: 0 }
    }

    pub fn connect(&mut self) {
        let connected =
            during("starting the target", self.there.answer()).and_then(|Ready { port, address }| {
                self.target =
                    (Name { host: self.hosts[1].address.clone(), port: Some(port) }.to_string(), address);
                self.here.connect(self.target.clone(), self.row.link)
            });
        let outcome = match connected {
            Ok(None) => Outcome::Pass,
            Ok(Some(found)) if self.row.nics().is_some() && !self.row.has_gpu() => Outcome::Apart { found },
            Ok(Some(found)) | Err(Failure { message: found, .. }) => {
                Outcome::miss(&found, if self.row.has_gpu() { GPU_FIX } else { fix(Check::Connect) })
            }
        };
        self.record(Check::Connect, outcome);
    }

    /// Nothing else may run meanwhile.
    pub fn measure(&mut self) {
        if self.row.is_connected() {
            self.perform(Check::Rate, Self::rates);
        }
    }

    pub fn check_promises(&mut self) {
        let scripts = [Self::overflow, Self::fence, Self::finality, Self::isolation, Self::guest];
        for (check, script) in Check::PROMISES.into_iter().zip(scripts) {
            // What passes on TCP says nothing of the NICs.
            let has_left_rdma =
                self.row.has_miss() && count(&self.row.here.counters, "rdma.peers_on_tcp") > 0;
            if self.endless_bytes > 0 && !has_left_rdma && !self.here.end.is_lost() && !self.there.is_lost() {
                self.perform(check, script);
            }
        }
    }

    fn perform(&mut self, check: Check, script: fn(&mut Self) -> Result<()>) {
        let outcome = script(self);
        let settled = if check == Check::Guest { Ok(()) } else { self.settle() };
        if settled.is_err() && check == Check::Rate {
            // The figures are another link's, and so would the promises be.
            (self.row.read_gbps, self.row.write_gbps, self.endless_bytes) = (None, None, 0);
        }
        let miss = |why: Failure| {
            let like = match check {
                Check::Rate if why.kind == Kind::WrongBytes => Check::Final,
                Check::Rate if self.row.link != Link::Rdma => Check::Connect,
                _ => check,
            };
            Outcome::miss(&why.message, fix(like))
        };
        self.record(check, outcome.and(settled).map_or_else(miss, |()| Outcome::Pass));
    }

    /// A server that has gone says nothing of the hardware.
    fn record(&mut self, check: Check, outcome: Outcome) {
        if self.hosts.iter().all(|host| host.loss().is_none()) {
            self.row.checks.insert(check, outcome);
        }
    }

    /// Notes both ends' counters, and fails if bytes have left the row's link.
    fn settle(&mut self) -> Result<()> {
        let note = |side: &mut Side, mut counters: Counters| {
            counters.retain(|_, value| *value > 0);
            side.is_staged = side.place.gpu.map(|_| counters.contains_key("device.copy_batches"));
            side.counters = counters;
        };
        let (counters, stray_bytes) = self.here.settle(self.row.link)?;
        note(&mut self.row.here, counters);
        note(&mut self.row.there, self.there.ask(Order::Settle)?);
        if stray_bytes > 0 { Err(fell_back(stray_bytes, self.row.link)) } else { Ok(()) }
    }

    /// It differs in every byte from all before it.
    fn fresh(&mut self) -> Pattern {
        self.pattern = self.pattern.next();
        self.pattern
    }

    fn plain(&mut self, op: Op, part: Part, piece_bytes: usize) -> Move {
        Move { op, part, pattern: self.fresh(), piece_bytes, threads: 1, lasting: Duration::ZERO }
    }

    fn rates(&mut self) -> Result<()> {
        let mut rate = |op| {
            let what = Move { lasting: self.pace.measure, ..self.plain(op, Part::All, RATE_PIECE_BYTES) };
            during(&format!("a {op}"), self.here.shift(&mut self.there, what)).map(Moved::bytes_per_second)
        };
        let (read, write) = (rate(Op::Read)?, rate(Op::Write)?);
        (self.row.read_gbps, self.row.write_gbps) = (Some(read * 8e-9), Some(write * 8e-9));
        self.endless_bytes = (read.max(write) * ENDLESS_SECONDS) as u64;
        Ok(())
    }

    fn next_is_prompt(&mut self) -> Result<()> {
        let what = self.plain(Op::Write, Part::Window, RATE_PIECE_BYTES);
        match during("the next write", self.here.shift(&mut self.there, what))?.time {
            taken if taken > PROMPT => Err(failure!(Failed, "the next write took {}", time(taken))),
            _ => Ok(()),
        }
    }

    fn overflow(&mut self) -> Result<()> {
        let link = self.row.link;
        for op in Op::ALL {
            let what = self.plain(op, Part::Window, TINY_PIECE_BYTES);
            during(&format!("a {op} of tiny pieces"), self.here.shift(&mut self.there, what))?;
        }
        let piece_bytes = (self.setup.bytes / FLOOD_DESCRIPTORS).max(TINY_PIECE_BYTES);
        let floods =
            Op::ALL.map(|op| Move { threads: FLOOD_THREADS, ..self.plain(op, Part::All, piece_bytes) });
        let end = self.hosts[0].start(Role::Cramped(self.setup.clone()), self.pace.deadline);
        let mut cramped = Initiator { end, stray_bytes: 0 };
        if let Some(why) = cramped.connect(self.target.clone(), link)? {
            return Err(failure!(Failed, "a second peer did not reach the target: {why}"));
        }
        for what in floods {
            during(
                &format!("a deep {} from {FLOOD_THREADS} threads", what.op),
                cramped.shift(&mut self.there, what),
            )?;
        }
        let (counters, stray_bytes) = cramped.settle(link)?;
        self.cramped = Some(cramped);
        match ["rdma.cq_errors", "rdma.queue_pair_errors", "rdma.credits_high_water"]
            .map(|name| count(&counters, name))
        {
            [errors, ..] if errors > 0 => {
                Err(failure!(Failed, "a completion queue of {SMALL_QUEUE_DEPTH} entries failed"))
            }
            [_, broken, _] if broken > 0 => Err(failure!(Failed, "a deep batch broke {broken} queue pairs")),
            [.., most] if most > SMALL_QUEUE_DEPTH => Err(failure!(
                Failed,
                "{most} requests were in flight on a completion queue of {SMALL_QUEUE_DEPTH} entries"
            )),
            _ if stray_bytes > 0 => Err(fell_back(stray_bytes, link)),
            _ => Ok(()),
        }
    }

    fn begin(&mut self, op: Op) -> Result<()> {
        self.here.end.run(Errand::Begin { op, bytes: self.endless_bytes })
    }

    fn fence(&mut self) -> Result<()> {
        during("unregistering under a peer's write", self.fence_destination(Op::Write, false))?;
        during(
            "unregistering under a peer's write and registering again",
            self.fence_destination(Op::Write, true),
        )?;
        during("unregistering under its own read", self.fence_destination(Op::Read, true))?;
        let unregister = |pair: &mut Self, poison| {
            pair.begin(Op::Write)?;
            pair.here.end.order(Order::Fence { canary: poison, again: true })?;
            pair.here.end.run(Errand::AwaitFailure { watch: Duration::ZERO })
        };
        during("unregistering under its own write", self.stop_write(unregister))
    }

    /// mlx5 gives a range that is registered `again` the key that it had, which the old transfer still holds.
    fn fence_destination(&mut self, op: Op, again: bool) -> Result<()> {
        self.begin(op)?;
        let canary = self.fresh();
        self.destination(op).order(Order::Fence { canary, again })?;
        let failed = self.here.end.run(Errand::AwaitFailure { watch: self.pace.watch });
        during("bytes landed afterwards", self.destination(op).order(Order::Check(Part::Window, canary)))
            .and(failed)?;
        self.destination(op).ask::<Counters>(Order::Settle)?;
        self.next_is_prompt()
    }

    fn destination(&mut self, op: Op) -> &mut End<'run> {
        if op == Op::Read { &mut self.here.end } else { &mut self.there }
    }

    /// `stop` ends a write and poisons its source at once. That shows a NIC that goes on for less time than
    /// an order takes to reach the target. The canary shows bytes that were already on their way.
    fn stop_write(&mut self, stop: impl FnOnce(&mut Self, Pattern) -> Result<()>) -> Result<()> {
        let (poison, canary) = (self.fresh(), self.fresh());
        stop(self, poison)?;
        self.there.order(Order::Guard { poison, canary })?;
        std::thread::sleep(self.pace.watch);
        during("bytes landed after it had failed", self.there.order(Order::Check(Part::Window, canary)))?;
        self.next_is_prompt()
    }

    fn finality(&mut self) -> Result<()> {
        let what = self.plain(Op::Read, Part::All, RATE_PIECE_BYTES);
        during("a read that had completed", self.here.shift(&mut self.there, what))?;
        let pattern = self.fresh();
        self.there.tell(Order::AwaitNotices(pattern));
        let sent = self.here.end.run(Errand::Announce(pattern));
        during("a write with a notice", sent.and(self.there.answer::<()>()))?;
        let cancel = |pair: &mut Self, poison| {
            pair.begin(Op::Write).and_then(|()| pair.here.end.run(Errand::Cancel { poison }))
        };
        during("cancelling a write", self.stop_write(cancel))?;
        let time_out = |pair: &mut Self, poison| {
            pair.here.end.run(Errand::TimeOut { bytes: pair.endless_bytes, poison })
        };
        during("timing a write out", self.stop_write(time_out))
    }

    fn isolation(&mut self) -> Result<()> {
        let canary = self.fresh();
        self.there.order(Order::Fill(Part::Guard, canary))?;
        self.there.order(Order::Retire)?;
        for bad in [BadRanges::Retired, BadRanges::NeverOpen] {
            let pattern = self.fresh();
            during("a batch with bad ranges", self.here.end.run(Errand::Mix(pattern, bad)))?;
            during("a good write beside a bad one", self.there.order(Order::Check(Part::Window, pattern)))?;
            during("a bad write landed", self.there.order(Order::Check(Part::Guard, canary)))?;
            during("after a bad range", self.next_is_prompt())?;
        }
        let Some(mut doomed) = self.cramped.take() else { return Ok(()) };
        during("a second peer", doomed.end.run(Errand::Begin { op: Op::Read, bytes: self.endless_bytes }))?;
        during("beside a busy peer", self.next_is_prompt())?;
        drop(doomed);
        during("after another peer was killed", self.next_is_prompt())
    }

    fn guest(&mut self) -> Result<()> {
        self.cramped = None;
        self.there.tell(Order::Idle(self.pace.watch));
        let here = during("the initiator", self.here.end.order(Order::Idle(self.pace.watch)));
        here.and(during("the target", self.there.answer::<()>()))?;
        during("the initiator", self.here.end.order(Order::Close))?;
        during("the target", self.there.order(Order::Close))
    }
}
