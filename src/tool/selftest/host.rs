//! The command's handles on a host and on its ends. No call here waits beyond its limit, whatever hangs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::messages::{Errand, ORDER_LIMIT, Order, PROMPT, Reply, Request, Role};
use super::relay;
use super::station::Station;
use crate::base::sync::lock;
use crate::tool::control::unreadable;
use crate::tool::failure::{Failure, Kind, Result, failure};

/// A station reports a hung end itself. Silence for this much longer is the host's.
const STATION_GRACE: Duration = Duration::from_secs(4);

#[derive(Default)]
struct Inboxes {
    of_ends: Mutex<HashMap<u32, Sender<Result<Result<Value>>>>>,
    /// Why the host can no longer be used.
    loss: OnceLock<Failure>,
}

impl Inboxes {
    fn deliver(&self, Reply { end, answer }: Reply) {
        lock(&self.of_ends).get(&end).map(|inbox| inbox.send(answer));
    }

    fn lose(&self, why: Failure) -> Failure {
        let why = self.loss.get_or_init(|| why).clone();
        lock(&self.of_ends).clear();
        why
    }
}

pub struct Host {
    /// As the initiators dial it.
    pub address: String,
    requests: Sender<Request>,
    inboxes: Arc<Inboxes>,
    ends_started: AtomicU32,
    thread: JoinHandle<()>,
}

impl Host {
    fn with(address: &str, work: impl FnOnce(Receiver<Request>, Arc<Inboxes>) + Send + 'static) -> Self {
        let ((requests, received), inboxes) = (mpsc::channel(), Arc::<Inboxes>::default());
        let shared = inboxes.clone();
        let thread = thread::spawn(move || work(received, shared));
        Self { address: address.into(), requests, inboxes, ends_started: 0.into(), thread }
    }

    pub fn here(address: &str, station: Station) -> Self {
        Self::with(address, move |requests, inboxes| {
            let mut session = station.session(move |reply| inboxes.deliver(reply));
            requests.into_iter().for_each(|request| session.handle(request));
        })
    }

    /// The host at `address`, whose `weir serve` is `peer`. It calls `own` back.
    pub fn there(address: &str, peer: String, own: String) -> Self {
        Self::with(address, move |requests, inboxes| {
            if let Err(why) = relay::call(&own, &peer, &requests, |reply| inboxes.deliver(reply)) {
                let kind = if why.kind == Kind::Unavailable { why.kind } else { Kind::Unreachable };
                inboxes.lose(Failure { kind, ..why });
            }
        })
    }

    pub fn loss(&self) -> Option<&Failure> {
        self.inboxes.loss.get()
    }

    /// Its first answer is to its role. None is waited for beyond `deadline`.
    pub fn start(&self, role: Role, deadline: Instant) -> End<'_> {
        let (id, (inbox, answers), limit) =
            (self.ends_started.fetch_add(1, Relaxed), mpsc::channel(), role.start_limit());
        lock(&self.inboxes.of_ends).insert(id, inbox);
        let _ = self.requests.send(Request::Start { end: id, role });
        End { host: self, id, answers, limit, deadline, loss: None }
    }

    /// Gives a server a moment to hear that the run is over.
    pub fn leave(self) {
        drop(self.requests);
        let began = Instant::now();
        while !self.thread.is_finished() && began.elapsed() < PROMPT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Dropping it kills the process.
pub struct End<'host> {
    host: &'host Host,
    id: u32,
    answers: Receiver<Result<Result<Value>>>,
    limit: Duration,
    deadline: Instant,
    loss: Option<Failure>,
}

impl End<'_> {
    pub fn is_lost(&self) -> bool {
        self.loss.is_some()
    }

    /// `answer` must follow.
    pub fn tell(&mut self, order: Order) {
        self.limit = ORDER_LIMIT;
        let _ = self.host.requests.send(Request::Order { end: self.id, order });
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer = self.loss.clone().map_or_else(|| self.wait(), Err);
        serde_json::from_value(answer.inspect_err(|why| self.loss = Some(why.clone()))??).map_err(unreadable)
    }

    fn wait(&self) -> Result<Result<Value>> {
        let (limit, left) =
            (self.limit + STATION_GRACE, self.deadline.saturating_duration_since(Instant::now()));
        self.host.loss().cloned().map_or(Ok(()), Err)?;
        self.answers.recv_timeout(limit.min(left)).unwrap_or_else(|_| match self.host.loss() {
            None if left < limit => Err(failure!(Failed, "the time was up; give more --seconds")),
            _ => Err(self.host.inboxes.lose(failure!(
                Unreachable,
                "{} gave no answer in {} s; check that `weir serve` runs there, and is not frozen",
                self.host.address,
                limit.as_secs()
            ))),
        })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: Order) -> Result<T> {
        self.tell(order);
        self.answer()
    }

    pub fn order(&mut self, order: Order) -> Result<()> {
        self.ask(order)
    }

    pub fn run(&mut self, errand: Errand) -> Result<()> {
        self.ask(Order::Run(errand))
    }
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        lock(&self.host.inboxes.of_ends).remove(&self.id);
        let _ = self.host.requests.send(Request::Stop { end: self.id });
    }
}
