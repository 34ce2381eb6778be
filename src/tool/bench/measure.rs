//! The rounds on one link: fill the source, time the transfer, check the destination.

use std::time::{Duration, Instant};

use super::cache::{Cache, Chore};
use super::messages::{Order, Ready, Setup};
use super::shape::{BlockTable, Extent, PROBE_BYTES, PROBES, Shape, Side};
use crate::tool::allocation::Location;
use crate::tool::control::Control;
use crate::tool::engine::Engine;
use crate::tool::failure::{Result, failure};
use crate::tool::link::{Link, Op};
use crate::tool::output;
use crate::tool::pattern::{Pattern, Piece};
use crate::tool::progress;

pub struct Measurement {
    /// According to the counters.
    pub link: Link,
    pub op: Op,
    pub cache_bytes: u64,
    pub cache_median: Duration,
    pub probe_median: Duration,
    pub probe_p99: Duration,
}

/// A cache here and one in a peer, set up for one link.
pub struct Pair<'engine> {
    engine: &'engine Engine,
    link: Link,
    shape: Shape,
    cache: Cache<'engine>,
    peer: Box<dyn Control + 'engine>,
    remote: Ready,
    remote_table: BlockTable,
    pattern: Pattern,
}

impl<'engine> Pair<'engine> {
    /// `peer` has been sent its `Setup`, so that both sides prepare their caches at the same time.
    pub fn prepare(
        engine: &'engine Engine,
        mut peer: Box<dyn Control + 'engine>,
        setup: &Setup,
        memory: Location,
    ) -> Result<Self> {
        let Setup { link, shape, .. } = *setup;
        let _shown =
            progress::announce(format!("{link}: preparing two caches of {}", output::size(shape.bytes())));
        let cache = Cache::allocate(engine, shape, Side::Initiator, memory)?;
        let (mut remote, remote_table) =
            (peer.answer::<Ready>()?, BlockTable::scattered(shape, Side::Target));
        remote.name = peer.dialled_name().unwrap_or(remote.name);
        if remote.addresses.len() != shape.regions() || remote.memory != setup.memory {
            return Err(failure!(
                Failed,
                "the peer lent another kind of cache; run the same release on both"
            ));
        }
        let mut pair =
            Self { engine, link, shape, cache, peer, remote, remote_table, pattern: Pattern::default() };
        // Connects, so that no round pays for that. Both caches are still equal.
        pair.transfer(Op::Read, shape.pieces(Extent::Probes).take(1))?;
        Ok(pair)
    }

    pub fn measure(&mut self, op: Op, rounds: u32) -> Result<Measurement> {
        let (engine, shape) = (self.engine, self.shape);
        let total_bytes = u64::from(rounds) * shape.bytes() + (PROBES * PROBE_BYTES) as u64;
        let before = moved_bytes(engine, op)?;
        let done_bytes =
            || moved_bytes(engine, op).map_or(0, |now| now.iter().sum::<u64>() - before.iter().sum::<u64>());
        let (mut wholes, mut probes) = (Vec::new(), Vec::new());
        progress::follow(format!("{} {op}", self.link), total_bytes, done_bytes, || {
            for _ in 0..rounds {
                wholes.push(
                    self.round(op, Extent::Whole, |pair| pair.transfer(op, shape.pieces(Extent::Whole)))?,
                );
            }
            probes = self.round(op, Extent::Probes, |pair| {
                let pieces = shape.pieces(Extent::Probes).cycle().take(PROBES);
                pieces.map(|piece| pair.transfer(op, std::iter::once(piece))).collect()
            })?;
            Ok(())
        })?;
        let after = moved_bytes(engine, op)?;
        wholes.sort();
        probes.sort();
        Ok(Measurement {
            link: carrier(self.link, std::array::from_fn(|link| after[link] - before[link]), total_bytes)?,
            op,
            cache_bytes: shape.bytes(),
            cache_median: median(&wholes),
            probe_median: median(&probes),
            probe_p99: probes[PROBES * 99 / 100 - 1],
        })
    }

    /// Unregisters and frees both caches.
    pub fn release(mut self) -> Result<()> {
        self.cache.release()?;
        Order::Release.give(&mut *self.peer)
    }

    fn round<T>(
        &mut self,
        op: Op,
        extent: Extent,
        transfers: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (source, destination) = match op {
            Op::Read => (Side::Target, Side::Initiator),
            Op::Write => (Side::Initiator, Side::Target),
        };
        self.pattern = self.pattern.next();
        self.perform(source, Chore::Fill(extent, self.pattern))?;
        let times = transfers(self)?;
        self.perform(destination, Chore::Check(extent, self.pattern))?;
        Ok(times)
    }

    fn perform(&mut self, side: Side, chore: Chore) -> Result<()> {
        match side {
            Side::Initiator => self.cache.perform(chore),
            Side::Target => Order::Perform(chore).give(&mut *self.peer),
        }
    }

    /// Times one `TransferSync`, and nothing around it.
    fn transfer(&mut self, op: Op, pieces: impl Iterator<Item = Piece>) -> Result<Duration> {
        let remote =
            |piece: Piece| self.remote.addresses[piece.region].wrapping_add(self.remote_table.offset(piece));
        let (mut batch, timeout) = (self.cache.batch(pieces, remote), self.shape.timeout());
        let start = Instant::now();
        match batch.transfer(self.engine, &self.remote.name, op, timeout) {
            Ok(()) => Ok(start.elapsed()),
            Err(failure) => Err(self.peer.death().unwrap_or(failure)),
        }
    }
}

/// In the order of `Link::ALL`.
type BytesByLink = [u64; Link::ALL.len()];

fn moved_bytes(engine: &Engine, op: Op) -> Result<BytesByLink> {
    let [shm, tcp, rdma] = Link::ALL.map(|link| engine.counter(&format!("{link}.{op}_bytes")));
    Ok([shm?, tcp?, rdma?])
}

/// The link that carried all the bytes. The engine may fall back to another, and that must not pass.
fn carrier(wanted: Link, moved: BytesByLink, total_bytes: u64) -> Result<Link> {
    let used: Vec<_> = Link::ALL.into_iter().zip(moved).filter(|&(_, bytes)| bytes > 0).collect();
    if let Some((other, _)) = used.iter().find(|&&(link, _)| link != wanted) {
        return Err(failure!(Unavailable, "the engine used {other} instead; WEIR_LOG=info shows why"));
    }
    match used[..] {
        [(link, bytes)] if bytes == total_bytes => Ok(link),
        _ => {
            let counted: u64 = moved.iter().sum();
            Err(failure!(Failed, "the engine counted {counted} bytes, not {total_bytes}; please report it"))
        }
    }
}

pub fn median(sorted: &[Duration]) -> Duration {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tool::failure::Kind;

    #[test]
    fn a_row_needs_every_byte_counted_on_its_own_link() {
        let verdict = |moved| carrier(Link::Shm, moved, 10).map_err(|failure| failure.kind);
        assert_eq!(verdict([10, 0, 0]), Ok(Link::Shm));
        assert_eq!(verdict([0, 10, 0]), Err(Kind::Unavailable));
        assert_eq!(verdict([9, 1, 0]), Err(Kind::Unavailable));
        assert_eq!(verdict([9, 0, 0]), Err(Kind::Failed));
        assert_eq!(verdict([0, 0, 0]), Err(Kind::Failed));
    }
}
