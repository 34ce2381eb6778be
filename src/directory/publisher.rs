//! Keeps this engine's two keys in a metadata store, from a thread of its own.

use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::owner::Claim;
use crate::base::error::{Error, Result, error};
use crate::base::interrupt;
use crate::base::runtime::destroyed;
use crate::base::sync::{lock, wait_while};
use crate::base::sys;
use crate::wire::encode_json;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::record::RpcMeta;

/// How soon a store that has come back empty is noticed.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How soon metadata that is lost alone, as by eviction, is noticed. It can be large, so seldom.
const AUDIT: Duration = Duration::from_secs(10);
/// So many changes in a row are each published before their call returns. Later ones are gathered,
/// and one more earns the right again in each `PROMPT_REFILL`.
const PROMPT_CHANGES: u32 = 16;
const PROMPT_REFILL: Duration = Duration::from_millis(500);
/// The longest that a call waits for the store.
const PROMPT_LIMIT: Duration = Duration::from_secs(1);
/// The shortest pause between two publications of gathered changes.
const GATHER: Duration = Duration::from_millis(50);

/// The metadata to publish; `None` while no transport is installed, as with stock.
pub type Describe = Box<dyn Fn() -> Option<SegmentMetadata> + Send>;

/// Whether the store is to have the metadata. It has the address either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Shown,
    Hidden,
}

pub struct Publisher {
    shared: Arc<(Mutex<State>, Condvar)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct State {
    changes: u64,
    /// The changes that the store has, and those that a caller waits for.
    published: u64,
    awaited: u64,
    /// When the allowance of prompt changes is full again.
    refilled_at: Instant,
    /// The changes that have been tried, and those that `flush` wants tried at once.
    tried: u64,
    demanded: u64,
    listing: Listing,
    /// Of the last try.
    failure: Option<Error>,
    stopping: bool,
}

impl State {
    fn is_urgent(&self) -> bool {
        self.stopping || self.demanded > self.tried
    }
}

struct Entries {
    claim: Claim,
    meta: RpcMeta,
    describe: Describe,
}

impl Entries {
    /// Makes the store right, unless another engine has the name by now.
    fn publish(&self, changed: bool, audit: bool, listing: Listing) -> Result<()> {
        let (Claim { registry, name, .. }, is_new) = (&self.claim, self.claim.take(&self.meta)?);
        let (store, metadata_key) = (&registry.store, registry.keys.metadata(name));
        if listing == Listing::Hidden {
            return if changed { store.delete(&metadata_key) } else { Ok(()) };
        }
        let is_due = changed || is_new || (audit && store.get(&metadata_key)?.is_none());
        match is_due.then(&self.describe).flatten() {
            Some(metadata) => store.put(&metadata_key, &encode_json(&metadata)),
            None => Ok(()),
        }
    }

    fn keep(&self, (state, changed): &(Mutex<State>, Condvar)) {
        let (mut gather_until, mut audit_at) = (Instant::now(), Instant::now() + AUDIT);
        loop {
            let idle = |state: &mut State| {
                !state.is_urgent() && (state.failure.is_some() || state.changes == state.published)
            };
            let guard = wait_while(changed, lock(state), Some(Instant::now() + HEARTBEAT), idle);
            let guard = wait_while(changed, guard, Some(gather_until), |state| {
                !state.is_urgent() && state.awaited <= state.published
            });
            let State { changes, published, listing, stopping, .. } = *guard;
            let failing = guard.failure.is_some();
            drop(guard);
            if stopping {
                return self
                    .claim
                    .give_up()
                    .unwrap_or_else(|why| log::warn!("cannot remove this engine's keys: {why}"));
            }
            let began = Instant::now();
            let audit = began >= audit_at;
            if audit {
                audit_at = began + AUDIT;
            }
            let result = self.publish(changes != published || failing, audit, listing);
            // Large metadata or a slow store gets a fifth of the time at most.
            gather_until = Instant::now() + (4 * began.elapsed()).clamp(GATHER, HEARTBEAT);
            match (&result, failing) {
                (Err(why), false) => {
                    log::warn!("cannot publish this engine, so new peers may not find it: {why}")
                }
                (Ok(()), true) => log::info!("this engine is published again"),
                _ => {}
            }
            let mut state = lock(state);
            state.published = if result.is_ok() { changes } else { published };
            (state.tried, state.failure) = (changes, result.err());
            changed.notify_all();
        }
    }
}

impl Publisher {
    /// Publishes once before it returns, and fails if that does.
    pub fn start(claim: Claim, meta: RpcMeta, describe: Describe) -> Result<Self> {
        let entries = Entries { claim, meta, describe };
        entries.publish(true, false, Listing::Shown).inspect_err(|_| _ = entries.claim.give_up())?;
        let state = State {
            changes: 0,
            published: 0,
            awaited: 0,
            refilled_at: Instant::now(),
            tried: 0,
            demanded: 0,
            listing: Listing::Shown,
            failure: None,
            stopping: false,
        };
        let shared = Arc::new((Mutex::new(state), Condvar::new()));
        let for_thread = shared.clone();
        let thread = sys::spawn_thread("weir-publish", move || entries.keep(&for_thread));
        Ok(Self {
            shared,
            thread: Mutex::new(Some(thread.map_err(|why| error!(Internal, "cannot start a thread: {why}"))?)),
        })
    }

    /// Notes that the metadata has changed. Never waits.
    pub fn changed(&self) {
        let mut state = lock(&self.shared.0);
        (state.changes, state.listing) = (state.changes + 1, Listing::Shown);
        self.shared.1.notify_all();
    }

    /// Makes the store right at once, and gives the result. The store's client bounds the wait.
    pub fn flush(&self, listing: Listing) -> Result<()> {
        let mut state = lock(&self.shared.0);
        let change = state.changes + 1;
        (state.changes, state.demanded, state.listing) = (change, change, listing);
        self.shared.1.notify_all();
        let state = wait_while(&self.shared.1, state, None, |state| state.tried < change && !state.stopping);
        if state.published >= change { Ok(()) } else { Err(state.failure.clone().unwrap_or_else(destroyed)) }
    }

    /// Waits for the store to have the changes so far, unless they come thick and fast or it is down.
    pub fn hurry(&self) {
        let (now, mut state) = (Instant::now(), lock(&self.shared.0));
        let (change, refilled_at) = (state.changes, state.refilled_at.max(now) + PROMPT_REFILL);
        if refilled_at <= now + PROMPT_CHANGES * PROMPT_REFILL {
            self.shared.1.notify_all();
            (state.refilled_at, state.awaited) = (refilled_at, change);
            let unpublished =
                |state: &mut State| state.published < change && state.failure.is_none() && !state.stopping;
            drop(state);
            // The change is made either way, so an interruption only ends the wait.
            let _ = interrupt::wait(Some(now + PROMPT_LIMIT), |until| {
                let mut state = wait_while(&self.shared.1, lock(&self.shared.0), until, unpublished);
                (!unpublished(&mut state)).then_some(())
            });
        }
    }

    /// Removes the keys, if they are still this engine's.
    pub fn stop(&self) {
        lock(&self.shared.0).stopping = true;
        self.shared.1.notify_all();
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}
