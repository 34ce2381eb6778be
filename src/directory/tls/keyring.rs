//! The key that is in the file now, and for a while those that it has replaced.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result};
use crate::base::key::{Key, KeyFile};
use crate::base::runtime::within;
use crate::base::sync::lock;
use crate::directory::blocking::Blocking;

/// That were replaced within the overlap. A file that is written in place can pass through a few.
const OLD_KEYS_MAX: usize = 4;
/// A file system that hangs holds a handshake up for this long, which then takes the keys that are known.
const READ_LIMIT: Duration = Duration::from_millis(200);

pub struct Keyring {
    file: Arc<KeyFile>,
    state: Arc<Mutex<State>>,
    /// Readings take turns, so that a slow one cannot bring an old key back.
    turn: Arc<Mutex<()>>,
    reading: Blocking,
}

struct State {
    current: Key,
    read_at: Instant,
    /// The newest first, each with the end of its overlap.
    old: Vec<(Key, Instant)>,
    overlap: Duration,
    /// Logged once.
    failure: Option<Error>,
}

impl Keyring {
    pub fn new(file: KeyFile, overlap: Duration) -> Self {
        let state = State {
            current: file.key.clone(),
            read_at: Instant::now(),
            old: Vec::new(),
            overlap,
            failure: None,
        };
        Self {
            file: file.into(),
            state: Arc::new(state.into()),
            turn: Arc::default(),
            reading: Blocking::default(),
        }
    }

    /// Reads the file again, and gives the keys that hold now, the newest first.
    pub async fn keys(&self) -> Vec<Key> {
        let (file, state, turn) = (self.file.clone(), self.state.clone(), self.turn.clone());
        let read = move || {
            let (_turn, reading) = (lock(&turn), file.read_again());
            lock(&state).take(Instant::now(), reading);
            Ok(())
        };
        if let Some(Ok(done)) = self.file.may_change().then(|| self.reading.run(read)) {
            within(READ_LIMIT, done.get()).await;
        }
        lock(&self.state).keys(Instant::now())
    }
}

impl State {
    /// A reading is a key, and how long ago its file changed.
    fn take(&mut self, now: Instant, reading: Result<(Key, Duration)>) {
        let (key, age) = match reading {
            Err(why) if self.failure.replace(why.clone()).as_ref() != Some(&why) => {
                return log::warn!("keeping the key that was read last: {why}");
            }
            Err(_) => return,
            Ok(reading) => reading,
        };
        if key != self.current {
            // From the change and not from this reading, or an idle engine would honour an old key for ever.
            let until = now - age.min(now - self.read_at) + self.overlap;
            self.old.retain(|(old, _)| *old != key);
            self.old.insert(0, (std::mem::replace(&mut self.current, key), until));
            self.old.truncate(OLD_KEYS_MAX);
            let left = until.saturating_duration_since(now).as_secs();
            log::warn!(
                "WEIR_KEY_FILE has a new key; the old one holds for another {left} s (WEIR_KEY_OVERLAP)"
            );
        }
        (self.read_at, self.failure) = (now, None);
    }

    fn keys(&mut self, now: Instant) -> Vec<Key> {
        self.old.retain(|&(_, until)| now < until);
        [&self.current].into_iter().chain(self.old.iter().map(|(key, _)| key)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::error;

    #[test]
    fn an_old_key_holds_for_the_overlap_from_when_the_file_changed() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let [a, b, c] = [b"a", b"b", b"c"].map(|letter| Key::parse(&letter.repeat(16)).unwrap());
        let mut state =
            State { current: a.clone(), read_at: start, old: vec![], overlap: seconds(600), failure: None };
        state.take(start + seconds(1000), Ok((b.clone(), seconds(100))));
        state.take(start + seconds(1001), Err(error!(Invalid, "it is gone")));
        assert_eq!(state.keys(start + seconds(1499)), [b.clone(), a.clone()]);
        assert_eq!(state.keys(start + seconds(1500)), std::slice::from_ref(&b));
        // A file that was made long ago cannot have taken this place before the last reading.
        state.take(start + seconds(1500), Ok((c.clone(), seconds(1 << 40))));
        assert_eq!(state.keys(start + seconds(1599)), [c, b]);
        state.take(start + seconds(9000), Ok((a.clone(), seconds(601))));
        assert_eq!(state.keys(start + seconds(9000)), [a]);
    }
}
