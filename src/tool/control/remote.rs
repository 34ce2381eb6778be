//! A peer on another host. The two talk in notices, so one port, `WEIR_ALLOW` and `WEIR_KEY_FILE` cover all.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use super::Control;
use crate::base::metrics::Chosen;
use crate::tool::engine::{Engine, c_text};
use crate::tool::failure::{Result, failure};

/// Opens each conversation. The answer is a `Result<()>`, and the caller then says what it wants.
pub const HELLO: &str = "weir bench 1";
/// The one lasting region of `weir serve`, whose odd length is how a caller knows it.
pub const PING_BYTES: usize = 4096 + 7;
pub const BUSY: &str = "the peer is busy";
/// Rare enough to take nothing measurable from the transfers.
pub const POLL_EVERY: Duration = Duration::from_millis(5);
pub const GREETING_LIMIT: Duration = Duration::from_secs(10);
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub struct Remote<'engine> {
    engine: &'engine Engine,
    /// Where notices go.
    pub name: CString,
    /// What its own notices carry, once that is known. A host may have many names.
    signature: Option<CString>,
    pub timeout: Duration,
    /// From one look at the inbox, whose limits so bound it.
    unread: VecDeque<String>,
    probed: Instant,
}

/// Opens `peer`, and gives its link if it is a `weir serve`.
pub fn find_server(engine: &Engine, peer: &str) -> Result<Chosen> {
    let regions = engine.describe(engine.open(&c_text(peer))?)?.regions;
    match engine.chosen_link()?.filter(|chosen| !chosen.stock) {
        None => Err(failure!(Unreachable, "{peer} is a stock Mooncake engine; run `weir serve` there")),
        // The greeting is a notice, which a serving engine's program would not expect.
        Some(_) if !regions.iter().any(|region| region.1 == PING_BYTES as u64) => {
            Err(failure!(Unreachable, "{peer} is some other program's engine; run `weir serve` there"))
        }
        Some(chosen) => Ok(chosen),
    }
}

impl<'engine> Remote<'engine> {
    /// The end of `weir serve`, for a caller that has said `HELLO`.
    pub fn caller(engine: &'engine Engine, name: CString) -> Self {
        let (unread, probed) = (VecDeque::new(), Instant::now());
        Self { engine, signature: Some(name.clone()), name, timeout: GREETING_LIMIT, unread, probed }
    }

    /// Returns once `weir serve` has agreed to hear what the caller wants.
    pub fn call(engine: &'engine Engine, name: &CStr) -> Result<Self> {
        let mut remote = Self { signature: None, ..Self::caller(engine, name.into()) };
        remote.send_text(HELLO)?;
        let own = engine.name()?;
        let welcome: Result<()> = (&mut remote as &mut dyn Control).receive().map_err(|why| {
            let own = own.to_string_lossy();
            failure!(
                Unreachable,
                "{}; is it `weir serve`, and can it call {own} back? --host gives it another address",
                why.message
            )
        })?;
        welcome.map(|()| remote)
    }

    /// The next message, if one has come.
    pub fn poll(&mut self) -> Result<Option<String>> {
        if self.unread.is_empty() {
            for (sender, text) in self.engine.take_notices()? {
                if text == HELLO {
                    self.turn_away(&sender);
                } else if *self.signature.get_or_insert_with(|| sender.clone()) == sender {
                    self.unread.push_back(text);
                }
            }
        }
        if !self.unread.is_empty() {
            self.probed = Instant::now();
        } else if self.probed.elapsed() > PROBE_EVERY {
            self.engine.probe(&self.name).map_err(|why| why.context("the other end has gone"))?;
            self.probed = Instant::now();
        }
        Ok(self.unread.pop_front())
    }

    fn turn_away(&self, other: &CStr) {
        let busy = failure!(Unavailable, "{BUSY} with {}; try again later", self.name.to_string_lossy());
        let _ =
            (&mut Self::caller(self.engine, other.into()) as &mut dyn Control).send(&Result::<()>::Err(busy));
        self.engine.forget(other);
    }
}

impl Control for Remote<'_> {
    fn dialled_name(&self) -> Option<CString> {
        Some(self.name.clone())
    }

    fn send_text(&mut self, json: &str) -> Result<()> {
        self.engine.notify(&self.name, json)
    }

    fn receive_text(&mut self) -> Result<String> {
        let began = Instant::now();
        self.probed = began;
        while began.elapsed() < self.timeout {
            if let Some(text) = self.poll()? {
                return Ok(text);
            }
            std::thread::sleep(POLL_EVERY);
        }
        Err(failure!(
            Failed,
            "{} gave no answer in {} s",
            self.name.to_string_lossy(),
            self.timeout.as_secs()
        ))
    }
}
