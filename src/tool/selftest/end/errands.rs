//! What only an initiator does.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::buffer::{BLOCK_BYTES, Buffer, Quarter};
use super::sender::{Descriptor, Running, Sender};
use super::timing::{promptly, until};
use crate::ffi::weir::{WEIR_SYNC_SUCCESS, WEIR_SYNC_TIMEOUT};
use crate::tool::engine::{Engine, c_text, check};
use crate::tool::failure::{Result, failure};
use crate::tool::link::{Link, Op};
use crate::tool::output::time;
use crate::tool::pattern::Pattern;
use crate::tool::selftest::messages::{BadRanges, Errand, Move, Moved, PROMPT, Part, TRANSFER_LIMIT};

/// Long enough for a neighbour's address to be looked up twice.
const REACH_LIMIT: Duration = Duration::from_secs(3);
const DESCRIPTORS_MAX: usize = 1 << 20;
/// So that a transfer is endless even if its link has become much faster since its rate was measured.
const ENDLESS_MIN_DESCRIPTORS: usize = 1 << 14;

pub struct Initiator<'end> {
    sender: Sender<'end>,
    link: Link,
    /// The endless transfer, and how many descriptors had failed before it.
    pub endless: Option<(Running<'end>, u64)>,
}

fn stuck() -> crate::tool::failure::Failure {
    failure!(Failed, "the transfer had not ended after {}", time(TRANSFER_LIMIT))
}

impl<'end> Initiator<'end> {
    pub fn new(engine: &'end Engine, buffer: &'end Buffer, link: Link) -> Self {
        Self { sender: Sender { engine, buffer, peer: c_text(""), address: 0 }, link, endless: None }
    }

    pub fn run(&mut self, errand: Errand) -> Result<Value> {
        let buffer = self.sender.buffer;
        let fill_window = |pattern| buffer.fill(buffer.range(Part::Window), pattern);
        match errand {
            Errand::Connect { peer, address } => {
                (self.sender.peer, self.sender.address) = (c_text(&peer), address);
                return self.connect().map(|why_not| json!(why_not));
            }
            Errand::Move(what) => return self.shift(what).map(|moved| json!(moved)),
            Errand::Begin { op, bytes } => self.begin(op, bytes),
            Errand::AwaitFailure { watch } => self.await_failure(watch),
            Errand::Cancel { poison } => self.cancel(|| fill_window(poison)),
            Errand::TimeOut { bytes, poison } => self.time_out(bytes).and_then(|()| fill_window(poison)),
            Errand::Announce(pattern) => self.announce(pattern),
            Errand::Mix(pattern, bad) => fill_window(pattern).and_then(|()| self.mix(bad)),
        }
        .map(|()| Value::Null)
    }

    fn counter(&self, name: &str) -> Result<u64> {
        self.sender.engine.counter(name)
    }

    /// Those that have completed, whichever link they took. The command looks for a fallback itself.
    fn bytes_moved(&self, op: Op) -> Result<u64> {
        Link::ALL.iter().map(|link| self.counter(&format!("{link}.{op}_bytes"))).sum()
    }

    /// The read fits in one packet, so that a switch with a small MTU shows later, and not as an isolated rail.
    fn connect(&self) -> Result<Option<String>> {
        let (sender, began) = (&self.sender, Instant::now());
        sender.engine.open(&sender.peer)?;
        let mut first_failure = None;
        let is_reached = until(REACH_LIMIT, || {
            let left = REACH_LIMIT.saturating_sub(began.elapsed()).max(PROMPT / 10);
            let read =
                check(sender.transfer(Op::Read, &[sender.between(&(0..64), 0)], left) == WEIR_SYNC_SUCCESS);
            first_failure = first_failure.take().or(read.err());
            Ok(self.counter(&format!("{}.read_bytes", self.link))? > 0)
        })?;
        let chosen = sender
            .engine
            .chosen_link()?
            .map(|chosen| format!("the engine took {}, because {}", chosen.link, chosen.why));
        Ok((!is_reached).then(|| first_failure.map(|why| why.message).or(chosen).unwrap_or_default()))
    }

    fn at_once(&self, op: Op, list: &[Descriptor], threads: usize) -> Result<()> {
        let transfer = |share| check(self.sender.transfer(op, share, TRANSFER_LIMIT) == WEIR_SYNC_SUCCESS);
        let mut shares = list.chunks(list.len().div_ceil(threads));
        let own = shares.next().unwrap_or_default();
        thread::scope(|scope| {
            let others = Vec::from_iter(shares.map(|share| scope.spawn(move || transfer(share))));
            others
                .into_iter()
                .fold(transfer(own), |all, other| all.and(other.join().expect("it does not panic")))
        })
    }

    /// Gives the fastest of the batches.
    fn shift(&self, Move { op, part, pattern, piece_bytes, threads, lasting }: Move) -> Result<Moved> {
        let (buffer, range) = (self.sender.buffer, self.sender.buffer.range(part));
        if op == Op::Write {
            buffer.fill(range.clone(), pattern)?;
        }
        let (pass, mut passes, mut batches) =
            (self.sender.scatter(range.clone(), piece_bytes), 1, Vec::new());
        loop {
            let (list, began) = (pass.repeat(passes), Instant::now());
            self.at_once(op, &list, threads)?;
            let time = began.elapsed();
            batches.push(Moved { bytes: (passes * range.len()) as u64, time });
            let growth = (1.2 * lasting.div_duration_f64(time)).min(32.0);
            passes = (passes as f64 * growth).ceil() as usize;
            if 3 * time >= 2 * lasting || passes * pass.len() > DESCRIPTORS_MAX {
                break;
            }
        }
        if op == Op::Read {
            buffer.check(range, pattern)?;
        }
        let by_rate =
            |one: &Moved, other: &Moved| one.bytes_per_second().total_cmp(&other.bytes_per_second());
        Ok(batches.into_iter().max_by(by_rate).expect("there was one"))
    }

    fn window_over_and_over(&self, bytes: u64) -> Vec<Descriptor> {
        let window = self.sender.buffer.range(Part::Window);
        let count = (bytes as usize / window.len()).clamp(ENDLESS_MIN_DESCRIPTORS, DESCRIPTORS_MAX);
        vec![self.sender.between(&window, 0); count]
    }

    /// Only a transfer that the target has answered is bound to its registration there.
    fn begin(&mut self, op: Op, bytes: u64) -> Result<()> {
        let (moved, failed) = (self.bytes_moved(op)?, self.counter("descriptors.failed")?);
        let running = self.sender.start(op, &self.window_over_and_over(bytes))?;
        if !until(TRANSFER_LIMIT, || {
            Ok(self.bytes_moved(op)? > moved || self.counter("descriptors.failed")? > failed)
        })? {
            return Err(failure!(Failed, "no byte moved in {}", time(TRANSFER_LIMIT)));
        } else if self.counter("descriptors.failed")? > failed {
            running.cancel()?;
            return running.wait(PROMPT).unwrap_or_else(|| Err(stuck()));
        }
        self.endless = Some((running, failed));
        Ok(())
    }

    fn take_endless(&mut self) -> Result<(Running<'end>, u64)> {
        self.endless.take().ok_or_else(|| failure!(Usage, "no transfer runs"))
    }

    fn await_failure(&mut self, watch: Duration) -> Result<()> {
        let (running, failed) = self.take_endless()?;
        let has_failed = || Ok(self.counter("descriptors.failed")? > failed);
        until(TRANSFER_LIMIT, || Ok(has_failed()? || running.wait(Duration::ZERO).is_some()))?;
        match running.wait(Duration::ZERO) {
            Some(Ok(())) => {
                Err(failure!(Failed, "the transfer completed, although its region was unregistered"))
            }
            None if !has_failed()? => Err(stuck()),
            _ => {
                thread::sleep(watch);
                promptly("cancelling the rest", || running.cancel())
            }
        }
    }

    fn cancel(&mut self, poison: impl FnOnce() -> Result<()>) -> Result<()> {
        let (running, _) = self.take_endless()?;
        promptly("the cancel", || running.cancel())?;
        poison()?;
        match running.wait(Duration::ZERO) {
            Some(Err(_)) => Ok(()),
            Some(Ok(())) => Err(failure!(Failed, "the write completed before it could be cancelled")),
            None => Err(failure!(Failed, "the write still runs")),
        }
    }

    /// A timeout that leaves no time to send shows nothing, so longer ones follow.
    fn time_out(&self, bytes: u64) -> Result<()> {
        let (list, moved) = (self.window_over_and_over(bytes), self.bytes_moved(Op::Write)?);
        for timeout in [60, 240, 960, 3840].map(Duration::from_millis) {
            let began = Instant::now();
            match self.sender.transfer(Op::Write, &list, timeout) {
                WEIR_SYNC_SUCCESS => {
                    return Err(failure!(Failed, "the write completed before it could time out"));
                }
                code => check(code == WEIR_SYNC_TIMEOUT)?,
            }
            if began.elapsed() > timeout + PROMPT {
                return Err(failure!(
                    Failed,
                    "a timeout of {} came after {}",
                    time(timeout),
                    time(began.elapsed())
                ));
            } else if self.bytes_moved(Op::Write)? > moved {
                return Ok(());
            }
        }
        Err(failure!(Failed, "no byte moved before the timeout"))
    }

    /// Servers use both ways: a notice that follows its data, and one that they send on COMPLETED.
    fn announce(&self, pattern: Pattern) -> Result<()> {
        let sender = &self.sender;
        sender.buffer.fill(sender.buffer.range(Part::All), pattern)?;
        for (index, slice) in sender.buffer.slices().into_iter().enumerate() {
            // So that the target has checked the last slice, and is waiting.
            thread::sleep(Duration::from_millis(2));
            if index % 2 == 0 {
                sender
                    .write_with_notice(&slice, &index.to_string())?
                    .wait(TRANSFER_LIMIT)
                    .ok_or_else(stuck)??;
            } else {
                self.at_once(Op::Write, &[sender.between(&slice, slice.start)], 1)?;
                sender.engine.notify(&sender.peer, &index.to_string())?;
            }
        }
        Ok(())
    }

    fn mix(&self, bad: BadRanges) -> Result<()> {
        let (sender, buffer) = (&self.sender, self.sender.buffer);
        let at = |quarter| buffer.quarter(quarter).start;
        let bad = match bad {
            BadRanges::Retired => vec![(at(Quarter::Retiring), "unregistered memory")],
            BadRanges::NeverOpen => vec![
                (at(Quarter::Gap) - BLOCK_BYTES / 2, "a range across a region's end"),
                (at(Quarter::Private), "a region that is closed to peers"),
                (at(Quarter::Unknown), "memory that was never registered"),
            ],
        };
        let mut list = sender.scatter(buffer.range(Part::Window), BLOCK_BYTES);
        let middle = list.len() / 2;
        list.splice(middle..middle, bad.iter().map(|&(offset, _)| sender.between(&(0..BLOCK_BYTES), offset)));
        let running = sender.start(Op::Write, &list)?;
        let _first_failure = running.wait(TRANSFER_LIMIT).ok_or_else(stuck)?;
        (0..list.len()).try_for_each(|task| {
            match (task.checked_sub(middle).and_then(|index| bad.get(index)), running.outcome_of(task)) {
                (Some((_, what)), Ok(())) => Err(failure!(Failed, "a write to {what} completed")),
                (None, Err(why)) => Err(why.context("a good write failed too")),
                _ => Ok(()),
            }
        })
    }
}
