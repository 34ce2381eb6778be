//! Peers by name and by segment id: opening, refreshing and forgetting them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::links::Links;
use super::peer::Peer;
use crate::base::error::{Error, Result, error};
use crate::base::panics::surviving_panic;
use crate::base::promise::Promise;
use crate::base::runtime::within;
use crate::base::sync::{read, write};
use crate::directory::publisher::Listing;
use crate::link::job::Selection;

/// The engine's own segment.
const LOCAL_SEGMENT: i32 = 0;
const PEERS_MAX: usize = 65_536;
/// Descriptors that `sync_segments` fetches at once.
const REFRESHES_MAX: usize = 256;

pub struct PeerTable {
    /// A peer has an id once it has been opened; `TransferSync` uses peers without.
    by_name: HashMap<Arc<str>, (Arc<Peer>, Option<i32>)>,
    by_id: BTreeMap<i32, Arc<Peer>>,
    last_key: u64,
    last_id: i32,
    sweep_at: usize,
}

impl PeerTable {
    pub fn new(own_name: &str, links: &Links) -> Self {
        let own = Arc::new(Peer::own(0, own_name, links.local.of(0).clone()));
        let by_name = [(own.name.clone(), (own.clone(), Some(LOCAL_SEGMENT)))].into();
        Self {
            by_name,
            by_id: [(LOCAL_SEGMENT, own)].into(),
            last_key: 0,
            last_id: LOCAL_SEGMENT,
            sweep_at: 0,
        }
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.by_name.values().map(|(peer, _)| peer.clone()).collect()
    }

    fn get_or_add(&mut self, name: &str) -> Result<Arc<Peer>> {
        if let Some((peer, _)) = self.by_name.get(name) {
            return Ok(peer.clone());
        }
        if self.by_name.len() >= self.sweep_at {
            // Names that led nowhere, or whose peer has gone, must not pile up.
            self.by_name.retain(|_, (peer, _)| Arc::strong_count(peer) > 1 || !peer.is_at_rest());
            self.sweep_at = (2 * self.by_name.len()).clamp(64, PEERS_MAX);
        }
        if self.by_name.len() >= PEERS_MAX {
            return Err(error!(
                Limit,
                "an engine knows at most {PEERS_MAX} peers; drop old ones with removeLocalSegment"
            ));
        }
        self.last_key += 1;
        let peer = Arc::new(Peer::new(self.last_key, name));
        self.by_name.insert(peer.name.clone(), (peer.clone(), None));
        Ok(peer)
    }

    fn give_id(&mut self, name: &str) -> Result<i32> {
        let peer = self.get_or_add(name)?;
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
pub(super) fn trimmed(name: &str) -> &str {
    name.trim().trim_start_matches('/')
}

impl Engine {
    pub(super) fn segment(&self, id: i32) -> Result<Arc<Peer>> {
        let unknown =
            || error!(UnknownSegment, "{id} is not an open segment; pass what openSegment returned");
        read(&self.peers).by_id.get(&id).cloned().ok_or_else(unknown)
    }

    pub fn segment_name(&self, id: i32) -> Result<Arc<str>> {
        Ok(self.segment(id)?.name.clone())
    }

    pub(super) fn known(&self, name: &str) -> Option<(Arc<Peer>, Option<i32>)> {
        read(&self.peers).by_name.get(trimmed(name)).cloned()
    }

    /// Makes no connection.
    pub(super) fn peer_named(&self, name: &str) -> Result<Arc<Peer>> {
        match self.known(name) {
            Some((peer, _)) => Ok(peer),
            None => self
                .directory
                .check_name(trimmed(name))
                .and_then(|()| write(&self.peers).get_or_add(trimmed(name))),
        }
    }

    /// The same name gives the same id, even if its peer has died. Only a new name waits for the peer.
    pub fn open_segment(self: &Arc<Self>, name: &str) -> Result<i32> {
        if let Some((_, Some(id))) = self.known(name) {
            return Ok(id);
        }
        let peer = self.peer_named(name)?;
        let answer = peer.reach(self);
        let reached = self.runtime.block_on(async move { answer.get().await });
        reached.map_err(|why| why.context(format_args!("cannot open {}", peer.name)))?;
        write(&self.peers).give_id(&peer.name)
    }

    /// Makes the link that a transfer to `name` would make, unless it exists.
    pub fn connect(self: &Arc<Self>, name: &str, timeout: Duration) -> Result<()> {
        let peer = self.peer_named(name)?;
        let answer = peer.reach(self);
        let silent =
            move || error!(Timeout, "it did not answer within {timeout:?}; is it frozen or cut off?");
        let reached =
            self.runtime.block_on(async move { within(timeout, answer.get()).await.ok_or_else(silent)? });
        reached.map(drop).map_err(|why| why.context(format_args!("cannot connect to {}", peer.name)))
    }

    /// When work that was submitted to this peer last got somewhere.
    pub fn progress_at(&self, name: &str) -> Option<Instant> {
        self.known(name)?.0.progress_at(self)
    }

    /// Drops the peer's connection. Work that was on it goes again on a new one.
    pub fn reconnect(&self, name: &str, why: &Error) {
        self.known(name).inspect(|(peer, _)| peer.suspect(why));
    }

    /// As `open_segment`, but first finds out who has the name now.
    pub fn reopen_segment(self: &Arc<Self>, name: &str) -> Result<i32> {
        self.refresh(self.known(name).map(|(peer, _)| peer).as_slice())?;
        self.open_segment(name)
    }

    pub fn sync_segments(self: &Arc<Self>) -> Result<()> {
        let peers = read(&self.peers).all();
        peers.chunks(REFRESHES_MAX).try_for_each(|peers| self.refresh(peers))
    }

    /// A peer that does not answer is no error here: its transfers say so.
    fn refresh(self: &Arc<Self>, peers: &[Arc<Peer>]) -> Result<()> {
        peers.iter().for_each(|peer| peer.outdate_description());
        let start = |peer: &Arc<Peer>| {
            let (engine, peer, done) = (self.clone(), peer.clone(), Promise::default());
            let when_done = done.clone();
            self.runtime.spawn(async move {
                let refreshed = surviving_panic(async {
                    match engine.directory.find(&peer.name, &engine.introduction()).await {
                        Ok(found) => peer.refresh(&engine, &found),
                        Err(why) => log::info!("cannot refresh {}: {why}", peer.name),
                    }
                });
                refreshed.await.unwrap_or_else(|why| peer.abandon(&engine, &why));
                when_done.set(());
            });
            done
        };
        // One that is at rest has nothing cached.
        let started: Vec<_> = peers
            .iter()
            .filter(|peer| *peer.name != self.own.name && !peer.is_at_rest())
            .map(start)
            .collect();
        self.runtime.block_on(async move {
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
        let mut peers = write(&self.peers);
        if trimmed(name) != self.own.name
            && let Some((peer, id)) = peers.by_name.remove(trimmed(name))
        {
            id.and_then(|id| peers.by_id.remove(&id));
            drop(peers);
            self.directory.registry.iter().for_each(|registry| registry.forget(&peer.name));
            peer.abandon(self, &error!(Cancelled, "its segment was removed"));
            self.await_seals();
        }
        Ok(())
    }

    /// Takes this engine's descriptor out of the store, or forgets a peer.
    pub fn remove_descriptor(&self, name: &str) -> Result<()> {
        match self.publisher.get().filter(|_| trimmed(name) == self.own.name) {
            Some(publisher) => publisher.flush(Listing::Hidden),
            None => self.remove_segment(name),
        }
    }

    /// Ends all work that was submitted to this peer. On return it is final, as after `cancel`.
    pub fn cancel_peer(&self, name: &str) -> Result<()> {
        self.directory.check_name(trimmed(name))?;
        if let Some((peer, _)) = self.known(name) {
            let why = error!(Cancelled, "the peer's transfers were cancelled");
            self.links.withdraw(Selection::Peer(peer.key), &why);
            for batch in self.batches.all() {
                batch.end_announcing(|announcing| announcing.peers.contains(&peer.key), Some(&why));
            }
            self.await_seals();
        }
        Ok(())
    }
}
