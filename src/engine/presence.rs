//! Which Weir engines have a stream from or to this one. RDMA has no goodbye, so the last of an engine's streams
//! to go takes its queue pairs with it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::links::Links;
use crate::base::runtime::Runtime;
use crate::base::sync::lock;
use crate::wire::Identity;

pub struct Presences {
    table: Mutex<HashMap<Identity, Weak<Presence>>>,
    links: Arc<Links>,
    runtime: Runtime,
}

pub struct Presence {
    presences: Weak<Presences>,
    identity: Identity,
}

impl Drop for Presence {
    fn drop(&mut self) {
        // This runs under a worker's lock, so the work goes to the control thread.
        let (Some(presences), identity) = (self.presences.upgrade(), self.identity) else { return };
        presences.runtime.clone().spawn(async move { presences.forget_if_absent(identity) });
    }
}

impl Presences {
    pub fn new(links: Arc<Links>, runtime: Runtime) -> Arc<Self> {
        Arc::new(Self { table: Mutex::default(), links, runtime })
    }

    /// Only on the control thread, so that it cannot cross with `forget_if_absent`.
    pub fn of(self: &Arc<Self>, identity: Identity) -> Arc<Presence> {
        let mut table = lock(&self.table);
        let known = table.entry(identity).or_default();
        known.upgrade().unwrap_or_else(|| {
            let presence = Arc::new(Presence { presences: Arc::downgrade(self), identity });
            *known = Arc::downgrade(&presence);
            presence
        })
    }

    fn forget_if_absent(&self, identity: Identity) {
        let mut table = lock(&self.table);
        if table.get(&identity).is_some_and(|presence| presence.strong_count() == 0) {
            table.remove(&identity);
            drop(table);
            self.links.rdma.get().into_iter().for_each(|rdma| rdma.forget(identity));
        }
    }
}
