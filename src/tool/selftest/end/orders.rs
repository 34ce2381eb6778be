//! An end's life: it starts an engine, carries out orders, and destroys the engine.

use std::time::Instant;

use serde_json::{Value, json};

use super::buffer::{Buffer, Quarter};
use super::errands::Initiator;
use super::survey;
use super::timing::promptly;
use super::usage::{self, Holdings};
use crate::base::name::Name;
use crate::tool::control::Control;
use crate::tool::engine::{Engine, NO_STORE};
use crate::tool::failure::{Result, failure};
use crate::tool::link::Link;
use crate::tool::memory::Access;
use crate::tool::pattern::Pattern;
use crate::tool::selftest::messages::{Order, Part, Ready, Setup, TRANSFER_LIMIT};

struct End<'end> {
    engine: &'end Engine,
    buffer: &'end Buffer,
    /// `None` in a target.
    initiator: Option<Initiator<'end>>,
    is_registered: bool,
}

/// The result is the last answer: to `Order::Close`, or to the role if the end could not start.
pub fn live(host: &str, setup: &Setup, is_target: bool, control: &mut dyn Control) -> Result<()> {
    let buffer = Buffer::allocate(setup.bytes, setup.place.gpu)?;
    let holdings = Holdings::now();
    let engine = match setup.link {
        Link::Rdma => survey::with_nics(Engine::create(NO_STORE, host)?, &setup.place.nics)?,
        link => Engine::start(host, link)?,
    };
    let initiator = (!is_target).then(|| Initiator::new(&engine, &buffer, setup.link));
    let mut end = End { engine: &engine, buffer: &buffer, initiator, is_registered: false };
    end.register()?;
    if is_target {
        buffer.register(&engine, &buffer.quarter(Quarter::Private), Access::Private)?;
        buffer.register(&engine, &buffer.quarter(Quarter::Retiring), Access::OpenToPeers)?;
    }
    let port = Name::parse(&engine.name()?.to_string_lossy()).ok().and_then(|name| name.port).unwrap_or(0);
    control.send(&Result::Ok(Ready { port, address: buffer.address(&buffer.range(Part::All)) }))?;
    loop {
        match control.receive()? {
            Order::Close => break,
            order => control.send(&end.obey(order))?,
        }
    }
    drop(end);
    drop(engine);
    holdings.await_return()
}

impl End<'_> {
    fn obey(&mut self, order: Order) -> Result<Value> {
        let (engine, buffer, window) = (self.engine, self.buffer, self.buffer.range(Part::Window));
        match order {
            Order::Fill(part, pattern) => buffer.fill(buffer.range(part), pattern),
            Order::Check(part, pattern) => buffer.check(buffer.range(part), pattern),
            Order::Guard { poison, canary } => match buffer.has_any(window.clone(), poison)? {
                true => Err(failure!(
                    WrongBytes,
                    "the write took bytes from its source after it had been stopped"
                )),
                false => buffer.fill(window, canary),
            },
            Order::Fence { canary, again } => {
                self.is_registered = false;
                promptly("unregistering", || engine.unregister(buffer.pointer(&window)))?;
                buffer.fill(window, canary)?;
                if again { self.register() } else { Ok(()) }
            }
            Order::Retire => engine.unregister(buffer.pointer(&buffer.quarter(Quarter::Retiring))),
            Order::AwaitNotices(pattern) => self.await_notices(pattern),
            Order::Settle => {
                self.initiator.iter_mut().for_each(|initiator| initiator.endless = None);
                self.register()?;
                return Ok(json!(engine.metrics()?.counters));
            }
            Order::Idle(span) => usage::check_idle(span),
            Order::Run(errand) => {
                return self
                    .initiator
                    .as_mut()
                    .ok_or_else(|| failure!(Usage, "a target starts no transfer"))?
                    .run(errand);
            }
            Order::Close => unreachable!("it ends the loop"),
        }
        .map(|()| Value::Null)
    }

    fn register(&mut self) -> Result<()> {
        if !self.is_registered {
            let access = if self.initiator.is_none() { Access::OpenToPeers } else { Access::Private };
            self.buffer.register(self.engine, &self.buffer.range(Part::All), access)?;
            self.is_registered = true;
        }
        Ok(())
    }

    /// It never sleeps, because late bytes would arrive meanwhile.
    fn await_notices(&self, pattern: Pattern) -> Result<()> {
        let (began, mut awaited) =
            (Instant::now(), Vec::from_iter(self.buffer.slices().into_iter().map(Some)));
        while awaited.iter().any(Option::is_some) {
            for (_, text) in self.engine.take_notices()? {
                let slice = text.parse().ok().and_then(|index: usize| awaited.get_mut(index)?.take());
                self.buffer.check(
                    slice.ok_or_else(|| failure!(Failed, "a notice came twice, or damaged"))?,
                    pattern,
                )?;
            }
            if began.elapsed() > TRANSFER_LIMIT {
                return Err(failure!(Failed, "a notice never came"));
            }
            std::thread::yield_now();
        }
        Ok(())
    }
}
