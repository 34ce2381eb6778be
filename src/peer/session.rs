//! Whom a peer's work is bound to: one start of the peer, and for writes one epoch.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::base::error::Error;
use crate::directory::Found;
use crate::link::failures::fenced;
use crate::link::job::Job;
use crate::wire::{Identity, Op};

#[derive(Default)]
pub struct Session {
    /// Work that finds it unknown is bound at the next connection.
    incarnation: Incarnation,
    /// At the last connection, which it outlasts.
    pub nature: Option<Nature>,
    /// Counts the times that work was withdrawn for a restart, a fence or a loss. A job keeps the count that it met.
    resets: u64,
    /// Jobs with a lower count are void, for this reason.
    void_below: Option<(u64, Error)>,
    /// Writes that were submitted by then are void, as the first connection has shown.
    pub fenced_by: Option<Instant>,
}

/// The start and the epoch that work submitted now goes to, once a connection has shown them.
#[derive(Clone, Default)]
pub struct Incarnation(Arc<OnceLock<(Start, u64)>>);

/// What tells one start of a peer from the next.
#[derive(PartialEq, Eq)]
enum Start {
    Weir(Identity),
    /// Stock has no identity, but draws its two ports at random. Weir with version 1 of the stream has one instead.
    Stock(SocketAddr, u16, Option<Identity>),
}

/// What a name was found to lead to.
#[derive(Clone, PartialEq, Eq)]
pub enum Nature {
    Own,
    /// With the name that it gives itself.
    Weir(Arc<str>),
    Stock,
}

/// How a new connection stands to what work is bound to.
#[derive(PartialEq, Eq)]
pub enum Standing {
    Unbound,
    Same,
    Restarted,
    Fenced,
}

impl Start {
    fn of(found: &Found) -> Self {
        let Found { address, metadata, .. } = found;
        let earlier = metadata.weir_v1.as_ref().map(|weir| weir.identity);
        metadata.identity().map_or(Self::Stock(*address, metadata.tcp_data_port, earlier), Self::Weir)
    }
}

impl Nature {
    pub fn of(found: &Found, own: Identity) -> Self {
        match found.metadata.identity() {
            None => Self::Stock,
            Some(identity) if identity == own => Self::Own,
            Some(_) => Self::Weir(found.metadata.name.as_str().into()),
        }
    }
}

impl Incarnation {
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        self.0.get().zip(other.0.get()).is_some_and(|(one, other)| one != other)
    }

    /// Of a Weir peer: its identity, and the epoch that it holds this engine to.
    pub fn weir(&self) -> Option<(Identity, u64)> {
        if let &(Start::Weir(identity), epoch) = self.0.get()? { Some((identity, epoch)) } else { None }
    }
}

impl Session {
    pub fn incarnation(&self) -> &Incarnation {
        &self.incarnation
    }

    /// `None` while no work is bound.
    pub fn is_same_start(&self, found: &Found) -> Option<bool> {
        self.incarnation.0.get().map(|(start, _)| *start == Start::of(found))
    }

    pub fn standing_of(&self, found: &Found, epoch: u64) -> Standing {
        match self.incarnation.0.get() {
            None => Standing::Unbound,
            Some((start, _)) if *start != Start::of(found) => Standing::Restarted,
            Some(&(_, bound)) if epoch > bound => Standing::Fenced,
            // With an earlier epoch, the fence that another lane has heard of has closed this connection.
            Some(_) => Standing::Same,
        }
    }

    /// Comes after `end` or `end_epoch`, unless the connection's standing is `Unbound` or `Same`.
    pub fn bind(&mut self, found: &Found, epoch: u64, own: Identity) {
        self.nature = Some(Nature::of(found, own));
        self.incarnation.0.get_or_init(|| (Start::of(found), epoch));
    }

    /// The writes so far are void.
    pub fn end_epoch(&mut self) {
        self.resets += 1;
        self.incarnation = Incarnation::default();
    }

    /// All work so far is void.
    pub fn end(&mut self, why: &Error) {
        self.end_epoch();
        self.void_below = Some((self.resets, why.clone()));
    }

    pub fn stamp(&self, job: &mut Job) {
        job.routing.resets = self.resets;
    }

    /// As `why_void`, for a job that has been on no link since it was stamped.
    pub fn why_void_unsent(&self, job: &Job) -> Option<Error> {
        let is_fenced = job.op == Op::Write && self.fenced_by.is_some_and(|time| job.submitted <= time);
        self.why_void(job).or_else(|| is_fenced.then(fenced))
    }

    /// For a job that was between two links when its like were withdrawn from them.
    pub fn why_void(&self, job: &Job) -> Option<Error> {
        match &self.void_below {
            Some((resets, why)) if job.routing.resets < *resets => Some(why.clone()),
            _ => (job.op == Op::Write && job.routing.resets < self.resets).then(fenced),
        }
    }
}
