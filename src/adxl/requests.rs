//! The transfers under way by peer, and the outcomes of asynchronous ones until they are asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::Outcome;
use super::handles::next_handle;
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;

/// Mooncake keeps 100 open.
const OPEN_MAX: usize = 1 << 16;
/// Outcomes of reclaimed requests, which their caller may or may not ask for. The oldest goes first.
const RECLAIMED_MAX: usize = OPEN_MAX;

/// An asynchronous transfer. Dropping it frees it.
pub(super) trait Request: Send + Sync {
    /// `None` while it runs.
    fn outcome(&self) -> Option<Outcome>;
    /// Begins a cancel, where that has a part that does not wait.
    fn stop(&self, _why: &Error) {}
    /// On return it has an outcome.
    fn cancel(&self, why: &Error);
}

#[derive(Default)]
pub(super) struct Requests(Mutex<Table>);

/// Each map is by handle, and so by age, and holds the peer's name first.
#[derive(Default)]
struct Table {
    calls: BTreeMap<u64, Arc<str>>,
    open: BTreeMap<u64, (Arc<str>, Arc<dyn Request>)>,
    reclaimed: BTreeMap<u64, (Arc<str>, Outcome)>,
}

/// A blocking transfer, for as long as it lives.
pub(super) struct Call<'a>(&'a Requests, u64);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).calls.remove(&self.1);
    }
}

impl Requests {
    pub fn enter(&self, peer: &str) -> Call<'_> {
        let handle = next_handle();
        lock(&self.0).calls.insert(handle, peer.into());
        Call(self, handle)
    }

    pub fn check_room(&self) -> Result<()> {
        if lock(&self.0).open.len() < OPEN_MAX {
            return Ok(());
        }
        Err(error!(Limit, "{OPEN_MAX} requests are open; poll each with GetTransferStatus until it ends"))
    }

    pub fn add(&self, peer: &str, request: Arc<dyn Request>) -> u64 {
        let handle = next_handle();
        lock(&self.0).open.insert(handle, (peer.into(), request));
        handle
    }

    fn open_to(&self, peer: &str, newest: u64) -> Vec<(u64, Arc<dyn Request>)> {
        let table = lock(&self.0);
        let open = table.open.range(..=newest).filter(|(_, (to, _))| **to == *peer);
        open.map(|(&handle, (_, request))| (handle, request.clone())).collect()
    }

    pub fn is_open_to(&self, peer: &str, handle: u64) -> bool {
        lock(&self.0).open.get(&handle).is_some_and(|(to, _)| **to == *peer)
    }

    pub fn has_call(&self, peer: &str, newest: u64) -> bool {
        lock(&self.0).calls.range(..=newest).any(|(_, to)| **to == *peer)
    }

    /// Whether a transfer to `peer` with a handle up to `newest` is still running.
    pub fn is_busy(&self, peer: &str, newest: u64) -> bool {
        self.has_call(peer, newest)
            || self.open_to(peer, newest).iter().any(|(_, request)| request.outcome().is_none())
    }

    /// Stops and frees the requests to `peer` with a handle up to `newest`, keeping only their outcomes.
    /// Gives whether any was still running.
    pub fn reclaim(&self, peer: &str, newest: u64, why: &Error) -> bool {
        let mut was_running = false;
        // Newest first, so that none is sent into the room that an older one leaves.
        let requests = self.open_to(peer, newest);
        for (_, request) in requests.iter().rev() {
            was_running |= request.outcome().is_none();
            request.stop(why);
        }
        for (handle, request) in requests.into_iter().rev() {
            request.cancel(why);
            let outcome = request.outcome().unwrap_or_else(|| Err(why.clone().into()));
            let mut table = lock(&self.0);
            if let Some((peer, _)) = table.open.remove(&handle) {
                if table.reclaimed.len() == RECLAIMED_MAX {
                    table.reclaimed.pop_first();
                }
                table.reclaimed.insert(handle, (peer, outcome));
            }
        }
        was_running
    }

    /// The request's peer and outcome, once it has one. The handle is invalid from then on.
    pub fn take_outcome(&self, handle: u64) -> Result<Option<(Arc<str>, Outcome)>> {
        let mut table = lock(&self.0);
        let Some((peer, request)) = table.open.get(&handle).cloned() else {
            return table.reclaimed.remove(&handle).map(Some).ok_or_else(|| {
                error!(
                    Invalid,
                    "{handle:#x} is not an open request: it has had its final status, or never existed"
                )
            });
        };
        drop(table);
        let Some(outcome) = request.outcome() else { return Ok(None) };
        let mut table = lock(&self.0);
        table.open.remove(&handle);
        table.reclaimed.remove(&handle);
        Ok(Some((peer, outcome)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;

    impl Request for OnceLock<Outcome> {
        fn outcome(&self) -> Option<Outcome> {
            self.get().cloned()
        }

        fn cancel(&self, why: &Error) {
            self.get_or_init(|| Err(why.clone().into()));
        }
    }

    fn running() -> Arc<OnceLock<Outcome>> {
        Arc::default()
    }

    #[test]
    fn reclaiming_frees_one_peers_requests_and_keeps_their_outcomes() {
        let (requests, why) = (Requests::default(), error!(Cancelled, "stopped"));
        let (stuck, done) = (running(), Arc::new(OnceLock::from(Ok(()))));
        let [stopped, completed, other] =
            [("a", stuck.clone()), ("a", done), ("b", running())].map(|(peer, job)| requests.add(peer, job));
        let later = requests.add("a", running());
        requests.reclaim("a", other, &why);
        assert_eq!(Arc::strong_count(&stuck), 1);
        let ask = |handle| requests.take_outcome(handle).map(|ended| ended.map(|ended| ended.1.is_ok())).ok();
        assert_eq!([stopped, completed].map(ask), [Some(Some(false)), Some(Some(true))]);
        assert_eq!([stopped, completed, other, later].map(ask), [None, None, Some(None), Some(None)]);
    }

    #[test]
    fn abandoned_requests_never_fill_the_table() {
        let requests = Requests::default();
        for _ in 0..2 {
            while requests.check_room().is_ok() {
                requests.add("a", running());
            }
            assert_eq!(lock(&requests.0).open.len(), OPEN_MAX);
            requests.reclaim("a", u64::MAX, &error!(Cancelled, "stopped"));
        }
        assert_eq!(lock(&requests.0).reclaimed.len(), RECLAIMED_MAX);
    }
}
