//! Peers by name and by segment id: opening, refreshing and forgetting them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use super::context::Context;
use super::description::Description;
use super::dial::find;
use super::driver::Peer;
use super::{asking, notices};
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::within;
use crate::base::sync::{lock, read, write};
use crate::link::job::Selection;
use crate::peer::Router;
use crate::wire::Notice;

/// The engine's own segment.
const LOCAL_SEGMENT: i32 = 0;
const PEERS_MAX: usize = 65_536;
/// Peers that `sync_segments` asks at once.
const REFRESHES_MAX: usize = 256;

pub struct Peers {
    context: Arc<Context>,
    table: RwLock<PeerTable>,
}

struct PeerTable {
    /// A peer has an id once it has been opened; `TransferSync` uses peers without.
    by_name: HashMap<Arc<str>, (Arc<Peer>, Option<i32>)>,
    by_id: BTreeMap<i32, Arc<Peer>>,
    last_key: u64,
    last_id: i32,
    sweep_at: usize,
}

impl PeerTable {
    fn new(own: Arc<Peer>) -> Self {
        let by_name = [(own.name.clone(), (own.clone(), Some(LOCAL_SEGMENT)))].into();
        Self {
            by_name,
            by_id: [(LOCAL_SEGMENT, own)].into(),
            last_key: 0,
            last_id: LOCAL_SEGMENT,
            sweep_at: 0,
        }
    }

    fn get_or_add(&mut self, context: &Arc<Context>, name: &str) -> Result<Arc<Peer>> {
        if let Some((peer, _)) = self.by_name.get(name) {
            return Ok(peer.clone());
        }
        if self.by_name.len() >= self.sweep_at {
            // Names that led nowhere, or whose peer has gone, must not pile up.
            self.by_name.retain(|_, (peer, _)| Arc::strong_count(peer) > 1 || !peer.look(Router::is_at_rest));
            self.sweep_at = (2 * self.by_name.len()).clamp(64, PEERS_MAX);
        }
        if self.by_name.len() >= PEERS_MAX {
            return Err(error!(
                Limit,
                "an engine knows at most {PEERS_MAX} peers; drop old ones with removeLocalSegment"
            ));
        }
        self.last_key += 1;
        let peer = Peer::new(context, self.last_key, name);
        self.by_name.insert(peer.name.clone(), (peer.clone(), None));
        Ok(peer)
    }

    fn give_id(&mut self, context: &Arc<Context>, name: &str) -> Result<i32> {
        let peer = self.get_or_add(context, name)?;
        let id = &mut self.by_name.get_mut(name).expect("the peer was just found").1;
        if id.is_none() {
            self.last_id = self
                .last_id
                .checked_add(1)
                .ok_or_else(|| error!(Limit, "the engine has used up its segment ids"))?;
            self.by_id.insert(self.last_id, peer);
        }
        Ok(*id.get_or_insert(self.last_id))
    }
}

/// Mooncake drops leading slashes.
pub fn trimmed(name: &str) -> &str {
    name.trim().trim_start_matches('/')
}

impl Peers {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { table: RwLock::new(PeerTable::new(Peer::new(&context, 0, &context.own.name))), context }
    }

    pub(super) fn all(&self) -> Vec<Arc<Peer>> {
        read(&self.table).by_name.values().map(|(peer, _)| peer.clone()).collect()
    }

    pub(super) fn segment(&self, id: i32) -> Result<Arc<Peer>> {
        let unknown =
            || error!(UnknownSegment, "{id} is not an open segment; pass what openSegment returned");
        read(&self.table).by_id.get(&id).cloned().ok_or_else(unknown)
    }

    pub fn segment_name(&self, id: i32) -> Result<Arc<str>> {
        Ok(self.segment(id)?.name.clone())
    }

    pub(super) fn known(&self, name: &str) -> Option<Arc<Peer>> {
        read(&self.table).by_name.get(trimmed(name)).map(|(peer, _)| peer.clone())
    }

    /// Makes no connection.
    pub(super) fn named(&self, name: &str) -> Result<Arc<Peer>> {
        if let Some(peer) = self.known(name) {
            return Ok(peer);
        }
        self.context.directory.check_name(trimmed(name))?;
        write(&self.table).get_or_add(&self.context, trimmed(name))
    }

    /// The same name gives the same id, even if its peer has died. Only a new name waits for the peer.
    pub fn open_segment(&self, name: &str) -> Result<i32> {
        if let Some(&(_, Some(id))) = read(&self.table).by_name.get(trimmed(name)) {
            return Ok(id);
        }
        let peer = self.named(name)?;
        let answer = peer.reach();
        let reached = self.context.runtime.block_on(async move { answer.get().await });
        reached.map_err(|why| why.context(format_args!("cannot open {}", peer.name)))?;
        write(&self.table).give_id(&self.context, &peer.name)
    }

    /// Makes the link that a transfer to `name` would make, unless it exists.
    pub fn connect(&self, name: &str, timeout: Duration) -> Result<()> {
        let peer = self.named(name)?;
        let answer = peer.reach();
        let silent =
            move || error!(Timeout, "it did not answer within {timeout:?}; is it frozen or cut off?");
        let reached = self
            .context
            .runtime
            .block_on(async move { within(timeout, answer.get()).await.ok_or_else(silent)? });
        reached.map(drop).map_err(|why| why.context(format_args!("cannot connect to {}", peer.name)))
    }

    /// When work that was submitted to this peer last got somewhere.
    pub fn progress_at(&self, name: &str) -> Option<Instant> {
        self.known(name)?.progress_at()
    }

    /// Drops the peer's connection. Work that was on it goes again on a new one.
    pub fn reconnect(&self, name: &str, why: &Error) {
        self.known(name).inspect(|peer| peer.drive(|router, now| router.suspect(now, why)));
    }

    /// As `open_segment`, but first finds out who has the name now.
    pub fn reopen_segment(&self, name: &str) -> Result<i32> {
        self.refresh(self.known(name).as_slice())?;
        self.open_segment(name)
    }

    pub fn sync_segments(&self) -> Result<()> {
        self.all().chunks(REFRESHES_MAX).try_for_each(|peers| self.refresh(peers))
    }

    /// A peer that does not answer is no error here: its transfers say so.
    fn refresh(&self, peers: &[Arc<Peer>]) -> Result<()> {
        struct Done(Promise<()>);
        impl Drop for Done {
            fn drop(&mut self) {
                self.0.set(());
            }
        }
        peers.iter().for_each(|peer| lock(&peer.described).outdate());
        let start = |owner: &Arc<Peer>| {
            let (peer, promise) = (owner.clone(), Promise::default());
            let done = Done(promise.clone());
            owner.spawn(async move {
                let (_done, has_rdma) = (done, peer.context.rdma().is_some());
                match find(&peer.context, &peer.name).await.map(Arc::new) {
                    Ok(found) => {
                        let wants_rdma = has_rdma && !peer.context.prefers_shm_to(&found.metadata);
                        peer.drive(|router, now| router.refresh(now, &found, wants_rdma));
                    }
                    Err(why) => log::info!("cannot refresh {}: {why}", peer.name),
                }
            });
            promise
        };
        // One that is at rest has nothing cached.
        let started: Vec<_> =
            peers.iter().filter(|peer| peer.key != 0 && !peer.look(Router::is_at_rest)).map(start).collect();
        self.context.runtime.block_on(async move {
            for done in started {
                done.get().await;
            }
            Ok(())
        })
    }

    /// Forgets a peer and fails its work. Its id turns invalid.
    pub fn remove_segment(&self, name: &str) -> Result<()> {
        if trimmed(name).is_empty() {
            return Err(error!(Invalid, "the segment name is empty"));
        }
        let (context, mut table) = (&self.context, write(&self.table));
        if trimmed(name) != context.own.name
            && let Some((peer, id)) = table.by_name.remove(trimmed(name))
        {
            id.and_then(|id| table.by_id.remove(&id));
            drop(table);
            context.directory.registry.iter().for_each(|registry| registry.forget(&peer.name));
            let why = error!(Cancelled, "its segment was removed");
            peer.drive(|router, now| router.reset(now, &why));
            // The router only asks the links, and this waits for them.
            context.links.withdraw(Selection::Peer(peer.key), &why);
            context.batches.await_seals();
        }
        Ok(())
    }

    pub fn describe_segment(&self, segment: i32, afresh: bool) -> Result<Arc<Description>> {
        asking::describe(self.segment(segment)?, afresh)
    }

    /// Succeeds if the engine of that name answers now. It opens no segment.
    pub fn probe(&self, name: &str) -> Result<()> {
        let answered = self.context.runtime.block_on(asking::probe(self.named(name)?));
        answered.map_err(|why| why.context(format_args!("{name} does not answer")))
    }

    /// Returns once the notice is in the peer's inbox.
    pub fn notify(&self, segment: i32, notice: Notice) -> Result<()> {
        self.notify_peer(self.segment(segment)?, notice)
    }

    /// As `notify`, and connects on demand.
    pub fn notify_by_name(&self, peer: &str, notice: Notice) -> Result<()> {
        self.notify_peer(self.named(peer)?, notice)
    }

    fn notify_peer(&self, peer: Arc<Peer>, notice: Notice) -> Result<()> {
        notices::check_notice_size(notice.bytes())?;
        self.context.runtime.block_on(notices::send(peer, notice, None))
    }
}
