//! A peer on another host. The two talk in notices, so one port, `WEIR_ALLOW` and `WEIR_KEY_FILE` cover all.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use super::control::{Control, Setup};
use crate::tool::engine::Engine;
use crate::tool::failure::{Result, failure};

/// Opens each conversation. The answer is a `Result<()>`, and a `Setup` follows.
pub const HELLO: &str = "weir bench 1";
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
}

impl<'engine> Remote<'engine> {
    /// The end of `weir serve`, for a caller that has said `HELLO`.
    pub fn caller(engine: &'engine Engine, name: CString) -> Self {
        Self { engine, signature: Some(name.clone()), name, timeout: GREETING_LIMIT }
    }

    /// Returns once `weir serve` has agreed to take a `Setup`.
    pub fn call(engine: &'engine Engine, name: &CStr, setup: &Setup) -> Result<Self> {
        let mut remote = Self { engine, name: name.into(), signature: None, timeout: GREETING_LIMIT };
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
        remote.timeout = setup.shape.timeout();
        welcome.map(|()| remote)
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
        let (began, mut probed) = (Instant::now(), Instant::now());
        while began.elapsed() < self.timeout {
            let mut message = None;
            for (sender, text) in self.engine.take_notices()? {
                if text == HELLO {
                    self.turn_away(&sender);
                } else if *self.signature.get_or_insert_with(|| sender.clone()) == sender {
                    message = Some(text);
                }
            }
            if let Some(text) = message {
                return Ok(text);
            } else if probed.elapsed() > PROBE_EVERY {
                self.engine.probe(&self.name).map_err(|why| why.context("the other end has gone"))?;
                probed = Instant::now();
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
