//! Deletes a key only if it still has a given value, in a store that has no such command.
//!
//! Mooncake's HTTP servers have none, and neither has a Redis user who may only GET, SET and DEL. Both can
//! create a key that is absent, so whoever deletes a value first creates a lock key that is named after it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};

use super::Store;
use super::limits::CALL_TIME_MAX;
use crate::base::error::{Result, error};
use crate::base::sys;

/// A lock that stays for so long has lost its holder, who begins no deletion after half of this time.
pub const LOCK_TIME: Duration = Duration::from_secs(10);
const _: () = assert!(2 * CALL_TIME_MAX.as_secs() < LOCK_TIME.as_secs());

/// Deleting a lost holder's lock would be the same race again, so the next lock has the next number.
const LOCKS_MAX: usize = 8;

pub fn delete_if(
    store: &impl Store,
    key: &str,
    value: &[u8],
    companion: &str,
    lock_time: Duration,
) -> Result<()> {
    let digest = BASE64_URL_SAFE_NO_PAD.encode(&digest(&SHA256, value).as_ref()[..12]);
    let lock = |number| format!("{key}/lock-{digest}-{number}");
    let is_unchanged = || store.get(key).map(|now| now.as_deref() == Some(value));
    // The server in mooncake_master lets a value be created again if it is the same.
    let holder = sys::random().to_string();
    for number in 0..LOCKS_MAX {
        let began = Instant::now();
        if store.create(&lock(number), holder.as_bytes())? {
            // A failure leaves the lock, because a deletion that got no answer may still happen.
            if is_unchanged()? {
                for doomed in [companion, key] {
                    if began.elapsed() > lock_time / 2 {
                        return Err(error!(
                            Store,
                            "the metadata store is too slow to delete {key:?}; check its load"
                        ));
                    }
                    store.delete(doomed)?;
                }
            }
            return (0..=number).try_for_each(|number| store.delete(&lock(number)));
        }
        let lost_at = Instant::now() + lock_time;
        while Instant::now() < lost_at {
            sleep(lock_time / 500);
            if !is_unchanged()? {
                return Ok(());
            }
        }
    }
    Err(error!(
        Store,
        "{LOCKS_MAX} engines have failed to delete {key:?} from the metadata store; delete it by hand"
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use super::*;
    use crate::base::sync::lock;

    const SHORT: Duration = Duration::from_millis(20);

    struct Map {
        keys: Mutex<BTreeMap<String, Vec<u8>>>,
        /// How long the next `get` takes.
        stall: Mutex<Duration>,
    }

    impl Store for Map {
        fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
            sleep(std::mem::take(&mut lock(&self.stall)));
            Ok(lock(&self.keys).get(key).cloned())
        }

        fn put(&self, _: &str, _: &[u8]) -> Result<()> {
            unreachable!("nothing is overwritten")
        }

        fn create(&self, key: &str, value: &[u8]) -> Result<bool> {
            Ok(lock(&self.keys).entry(key.into()).or_insert(value.into()) == value)
        }

        fn delete(&self, key: &str) -> Result<()> {
            lock(&self.keys).remove(key);
            Ok(())
        }

        fn delete_if(&self, _: &str, _: &[u8], _: &str) -> Result<()> {
            unreachable!("it has no such command")
        }
    }

    #[test]
    fn a_holder_that_is_late_deletes_nothing_and_the_next_clears_up() {
        let keys = ["key", "companion"].map(|key| (key.to_owned(), b"old".to_vec()));
        let store = Map { keys: Mutex::new(keys.into()), stall: Mutex::new(SHORT) };
        let late = delete_if(&store, "key", b"old", "companion", SHORT).unwrap_err();
        assert!(late.message().contains("too slow"), "{late}");
        assert_eq!(lock(&store.keys).len(), 3, "both keys and the lock are there");

        // On a busy machine this holder can be late too.
        let mut lock_times = (1..LOCKS_MAX as u32).map(|power| SHORT * 2u32.pow(power));
        assert!(lock_times.any(|time| delete_if(&store, "key", b"old", "companion", time).is_ok()));
        assert_eq!(*lock(&store.keys), BTreeMap::new());
    }
}
