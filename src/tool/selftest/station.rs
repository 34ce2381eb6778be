//! Runs ends on this host, each as a process under a thread, so that one that hangs holds up nothing else.

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use serde::Serialize;
use serde_json::Value;

use super::messages::{ORDER_LIMIT, Order, Reply, Request, Role};
use crate::tool::control::Control;
use crate::tool::control::process::{self, Process, Words};
use crate::tool::failure::{Result, failure};
use crate::tool::link::Link;

/// The most pairs that are checked at once.
pub const WIDTH_MAX: usize = 8;
/// The ends of one round may still be dying during the next two.
const ENDS_MAX: usize = 3 * WIDTH_MAX;

const WORDS: Words = Words {
    name: "its process",
    if_killed: "check that the host has memory to spare",
    if_silent: "see `dmesg` for a NIC or GPU that hangs, and leave it out with MC_TE_FILTERS or CUDA_VISIBLE_DEVICES",
};

#[derive(Clone)]
pub struct Station {
    program: Vec<OsString>,
    /// Where its ends listen.
    host: String,
    /// Its ends then start no transfer, so a caller cannot aim them at another host.
    is_for_callers: bool,
    /// Each process holds one until it has been reaped, which a hung device can put off for good.
    processes: Arc<()>,
}

/// The ends of one run. Dropping it kills each, once that has answered or timed out.
pub struct Session {
    station: Station,
    ends: HashMap<u32, SyncSender<Order>>,
    deliver: Arc<dyn Fn(Reply) + Send + Sync>,
}

impl Station {
    pub fn new(program: &[OsString], host: &str) -> Self {
        Self { program: program.into(), host: host.into(), is_for_callers: false, processes: Arc::default() }
    }

    pub fn for_callers(program: &[OsString], host: &str) -> Self {
        Self { is_for_callers: true, ..Self::new(program, host) }
    }

    pub fn session(&self, deliver: impl Fn(Reply) + Send + Sync + 'static) -> Session {
        Session { station: self.clone(), ends: HashMap::new(), deliver: Arc::new(deliver) }
    }

    fn admit(&self, role: &Role) -> Result<()> {
        // On one host, each pair has three ends here. The station and its session hold two more.
        let most = if self.is_for_callers { ENDS_MAX } else { 3 * ENDS_MAX };
        if self.is_for_callers && matches!(role, Role::Initiator(_) | Role::Cramped(_)) {
            Err(failure!(Usage, "`weir serve` starts no transfer"))
        } else if self.is_for_callers && matches!(role, Role::Target(setup) if setup.link == Link::Shm) {
            Err(failure!(Usage, "a selftest with `weir serve` uses no shared memory"))
        } else if Arc::strong_count(&self.processes) >= most + 2 {
            Err(failure!(Unavailable, "{most} processes of the selftest have not ended; see `dmesg`"))
        } else {
            Ok(())
        }
    }

    fn run_end(&self, role: &Role, orders: &Receiver<Order>, deliver: impl Fn(Result<Result<Value>>)) {
        let command = process::command(&self.program, "selftest-end");
        let mut process = match Process::start(command, WORDS, role.start_limit()) {
            Ok(process) => process,
            Err(why) => return deliver(Err(why)),
        };
        let mut answer = ask(&mut process, &(&self.host, role));
        process.timeout = ORDER_LIMIT;
        loop {
            let is_lost = answer.is_err();
            deliver(answer);
            let Some(order) = (!is_lost).then(|| orders.recv().ok()).flatten() else { return };
            answer = ask(&mut process, &order);
        }
    }
}

fn ask(process: &mut dyn Control, message: &impl Serialize) -> Result<Result<Value>> {
    process.send(message).and_then(|()| process.receive())
}

impl Session {
    /// Never waits.
    pub fn handle(&mut self, request: Request) {
        let (end, taken) = match request {
            Request::Start { end, role } => (end, self.start(end, role)),
            Request::Order { end, order } => {
                let sent = self.ends.get(&end).and_then(|orders| orders.try_send(order).ok());
                (end, sent.ok_or_else(|| failure!(Failed, "its process has ended")))
            }
            Request::Stop { end } => return drop(self.ends.remove(&end)),
            Request::Goodbye => return self.ends.clear(),
        };
        if let Err(why) = taken {
            (self.deliver)(Reply { end, answer: Err(why) });
        }
    }

    fn start(&mut self, end: u32, role: Role) -> Result<()> {
        self.station.admit(&role)?;
        if self.ends.len() >= 3 * ENDS_MAX {
            return Err(failure!(Usage, "too many ends are open; stop some"));
        }
        let (station, deliver, (sender, orders)) =
            (self.station.clone(), self.deliver.clone(), mpsc::sync_channel(1));
        std::thread::Builder::new()
            .spawn(move || station.run_end(&role, &orders, |answer| deliver(Reply { end, answer })))
            .map_err(|why| failure!(Failed, "cannot start a thread: {why}; check `ulimit -u`"))?;
        self.ends.insert(end, sender);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::messages::{Place, Setup};
    use super::*;

    #[test]
    fn a_caller_gets_no_initiator_and_only_so_many_processes() {
        // It takes its role, and never answers.
        let program = ["sh", "-c", "read -r role; exec sleep 2"].map(OsString::from);
        let (station, (sender, replies)) = (Station::for_callers(&program, "127.0.0.1"), mpsc::channel());
        let mut session = station.session(move |reply| _ = sender.send(reply));
        let setup = Setup { link: Link::Tcp, place: Place::default(), bytes: 0 };
        let roles =
            [Role::Initiator(setup.clone()), Role::Cramped(setup)]
                .into_iter()
                .chain(vec![Role::Host; ENDS_MAX + 1]);
        (0..).zip(roles).for_each(|(end, role)| session.handle(Request::Start { end, role }));
        let refused =
            Vec::from_iter(replies.try_iter().map(|reply| (reply.end, reply.answer.unwrap_err().message)));
        assert_eq!(
            Vec::from_iter(refused.iter().map(|reply| reply.0)),
            [0, 1, ENDS_MAX as u32 + 2],
            "{refused:?}"
        );
    }
}
