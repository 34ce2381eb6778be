//! Takes stock of a host, and runs rows in rounds that share the time.

use std::thread;
use std::time::{Duration, Instant};

use super::host::Host;
use super::inventory::{Inventory, Nic};
use super::messages::{OVERTIME, Role};
use super::pair::{Pace, Pair};
use super::plan::Hosts;
use super::row::Row;
use super::station::WIDTH_MAX;
use super::verdict::judge_rate;
use crate::tool::failure::Result;
use crate::tool::finding::{Finding, Level};
use crate::tool::progress;

/// Of each, on one host. It bounds the rows that a peer's answer can cause.
const DEVICES_MAX: usize = 64;

pub fn take_stock(host: &Host, deadline: Instant) -> Result<Inventory> {
    let mut inventory: Inventory = host.start(Role::Host, deadline).answer()?;
    let mut gpus = host.start(Role::Gpus, deadline);
    inventory.devices.truncate(DEVICES_MAX);
    let mut unopened = Vec::new();
    for names in inventory.devices.chunks(WIDTH_MAX) {
        for (name, mut end) in
            Vec::from_iter(names.iter().map(|name| (name, host.start(Role::Nic(name.clone()), deadline))))
        {
            match end.answer::<(Nic, Vec<Finding>)>() {
                Ok((nic, findings)) => {
                    inventory.nics.push(nic);
                    inventory.findings.extend(findings);
                }
                Err(why) => unopened.push((name, why, end.is_lost())),
            }
        }
    }
    for (name, why, is_lost) in unopened {
        // A host often has a port that was never cabled.
        let level = if is_lost || inventory.nics.is_empty() { Level::Fail } else { Level::Warn };
        inventory.findings.push(Finding::from_error(level, name, &why.message, "see `weir doctor`"));
    }
    match gpus.answer() {
        Ok(cuda) => inventory.cuda = cuda,
        Err(why) => inventory.findings.push(Finding::from_error(
            Level::Fail,
            "cuda",
            &why.message,
            "see `nvidia-smi`",
        )),
    }
    inventory.cuda.gpus.truncate(DEVICES_MAX);
    host.loss().cloned().map_or(Ok(inventory), Err)
}

pub struct Rounds<'run> {
    ends_on: [&'run Host; 2],
    hosts: Hosts<'run>,
    began: Instant,
    seconds: u64,
    /// How many rows run at once.
    width: usize,
    rounds_left: usize,
}

fn side_by_side<'run>(pairs: &mut [Pair<'run>], step: fn(&mut Pair<'run>)) {
    thread::scope(|scope| pairs.iter_mut().for_each(|pair| _ = scope.spawn(move || step(pair))));
}

impl<'run> Rounds<'run> {
    /// `sizes` has the number of rows that each call of `run` will have, or about that.
    pub fn new(
        ends_on: [&'run Host; 2],
        hosts: Hosts<'run>,
        began: Instant,
        seconds: u64,
        sizes: &[usize],
    ) -> Self {
        let width = hosts.here.cores.min(hosts.there.cores).clamp(1, WIDTH_MAX);
        Self {
            ends_on,
            hosts,
            began,
            seconds,
            width,
            rounds_left: sizes.iter().map(|size| size.div_ceil(width)).sum(),
        }
    }

    /// A round has up to ten watches, and each of its rows two rates that take their time twice over.
    fn pace(&self, rows: usize, deadline: Instant) -> Pace {
        let share = Duration::from_secs(self.seconds).saturating_sub(self.began.elapsed())
            / self.rounds_left.max(1) as u32;
        let within = |time: Duration| time.clamp(Duration::from_millis(20), Duration::from_secs(1));
        Pace { measure: within(share / (10 * rows as u32)), watch: within(share / 20), deadline }
    }

    /// Leaves `reserve` of the overtime to later rows. Those that get no time stay without results.
    pub fn run(&mut self, rows: &mut [Row], reserve: Duration) {
        let deadline = self.began + Duration::from_secs(self.seconds) + OVERTIME - reserve;
        for round in rows.chunks_mut(self.width) {
            if Instant::now() >= deadline || self.ends_on.iter().any(|host| host.loss().is_some()) {
                return;
            }
            let more = if round.len() > 1 { format!(" and {} more", round.len() - 1) } else { String::new() };
            let label = format!("checking {}{more}; {} rounds are left", round[0].name(), self.rounds_left);
            let (_shown, pace) =
                (progress::announce(crate::base::error::printable(&label)), self.pace(round.len(), deadline));
            let start = |row| {
                let row: &mut Row = row;
                let bytes = self.hosts.buffer_bytes(row, self.seconds);
                Pair::start(row, self.ends_on, bytes, pace)
            };
            let mut pairs = Vec::from_iter(round.iter_mut().map(start));
            side_by_side(&mut pairs, Pair::connect);
            pairs.iter_mut().for_each(Pair::measure);
            side_by_side(&mut pairs, Pair::check_promises);
            pairs.iter_mut().for_each(|pair| judge_rate(self.hosts, pair.row));
            self.rounds_left = self.rounds_left.saturating_sub(1);
        }
    }
}
