//! Waiting for something, and holding a call to its promised time.

use std::time::{Duration, Instant};

use crate::tool::failure::{Result, failure};
use crate::tool::output::time;
use crate::tool::selftest::messages::PROMPT;

/// Gives whether `is_so` came to hold within `limit`.
pub fn until(limit: Duration, mut is_so: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !is_so()? {
        if began.elapsed() > limit {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(true)
}

pub fn promptly(what: &str, call: impl FnOnce() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    call().map_err(|why| why.context(what))?;
    match began.elapsed() {
        taken if taken > PROMPT => Err(failure!(Failed, "{what} took {}", time(taken))),
        _ => Ok(()),
    }
}
