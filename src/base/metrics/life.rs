//! Whether a peer is there, and if it is not, how it went and when its figures may go too.

use std::time::{Duration, Instant};

/// Long enough for a scraper to see a gone peer's last figures and its state.
pub const GONE_PEERS_STAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerState {
    Connected,
    /// Work waits for a connection.
    Connecting,
    /// A stock peer with no work, which may have gone unseen.
    Idle,
    #[default]
    Closed,
    Lost,
    Unreachable,
}

impl PeerState {
    pub fn name(self) -> &'static str {
        ["connected", "connecting", "idle", "closed", "lost", "unreachable"][self as usize]
    }
}

/// What ties this engine to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tie {
    /// It ends when the peer does.
    Connection,
    /// Only the metadata of a stock peer, which outlasts it.
    Metadata,
}

pub struct Life {
    /// How many there are of each.
    ties: [usize; 2],
    /// Its state once there is none.
    ending: PeerState,
    changed_at: Instant,
    /// Descriptors that had ended by `changed_at`.
    descriptors: u64,
    last_lost: Option<u128>,
}

impl Default for Life {
    fn default() -> Self {
        Self {
            ties: [0; 2],
            ending: PeerState::Closed,
            changed_at: Instant::now(),
            descriptors: 0,
            last_lost: None,
        }
    }
}

impl Life {
    pub fn tie(&mut self, tie: Tie) {
        self.ties[tie as usize] += 1;
        self.end_as(PeerState::Closed);
    }

    pub fn untie(&mut self, tie: Tie) {
        self.ties[tie as usize] -= 1;
        self.changed_at = Instant::now();
    }

    pub fn end_as(&mut self, ending: PeerState) {
        // A peer that was lost is of course unreachable too.
        if (self.ending, ending) != (PeerState::Lost, PeerState::Unreachable) {
            self.ending = ending;
        }
        self.changed_at = Instant::now();
    }

    pub fn greet(&mut self, caller: u128) {
        self.last_lost.take_if(|lost| *lost == caller);
    }

    /// Gives whether it is news: a caller's connections break one after another.
    pub fn lose(&mut self, caller: u128) -> bool {
        self.end_as(PeerState::Lost);
        self.last_lost.replace(caller) != Some(caller)
    }

    pub fn state(&self, has_work: bool) -> PeerState {
        match (self.ties.map(|count| count > 0), has_work) {
            ([true, _], _) | ([_, true], true) => PeerState::Connected,
            (_, true) => PeerState::Connecting,
            ([_, true], false) => PeerState::Idle,
            _ => self.ending,
        }
    }

    /// `descriptors` is how many have ended. Only they show that an idle peer has been used.
    pub fn is_over(&mut self, now: Instant, has_work: bool, descriptors: u64) -> bool {
        let state = self.state(has_work);
        if std::mem::replace(&mut self.descriptors, descriptors) != descriptors && state == PeerState::Idle {
            self.changed_at = now;
        }
        !matches!(state, PeerState::Connected | PeerState::Connecting)
            && now >= self.changed_at + GONE_PEERS_STAY
    }
}
