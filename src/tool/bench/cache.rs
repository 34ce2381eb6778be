//! One side's KV cache, in registered memory.

use serde::{Deserialize, Serialize};

use super::shape::{BlockTable, Extent, Shape, Side};
use crate::tool::allocation::{Allocation, Location, Toward};
use crate::tool::engine::Engine;
use crate::tool::failure::Result;
use crate::tool::memory::{Access, Batch, Region, Span};
use crate::tool::pattern::{Pattern, Piece};

/// What a side does to its own cache: the source fills before a round, the destination checks after.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Chore {
    Fill(Extent, Pattern),
    Check(Extent, Pattern),
}

pub struct Cache<'engine> {
    shape: Shape,
    table: BlockTable,
    regions: Vec<Region<'engine>>,
}

impl<'engine> Cache<'engine> {
    /// Touches every page, so that no round pays for page faults.
    pub fn allocate(engine: &'engine Engine, shape: Shape, side: Side, memory: Location) -> Result<Self> {
        let access = if side == Side::Target { Access::OpenToPeers } else { Access::Private };
        let gpu = memory.open()?;
        let allocate = |bytes| engine.adopt(Allocation::new(bytes, gpu.as_ref())?, access);
        let regions = shape.region_bytes().map(allocate).collect::<Result<_>>()?;
        let mut cache = Self { shape, table: BlockTable::scattered(shape, side), regions };
        cache.perform(Chore::Fill(Extent::Whole, Pattern::default()))?;
        Ok(cache)
    }

    pub fn addresses(&self) -> Vec<usize> {
        self.regions.iter().map(|region| region.address()).collect()
    }

    pub fn perform(&mut self, chore: Chore) -> Result<()> {
        let (Chore::Fill(extent, pattern) | Chore::Check(extent, pattern)) = chore;
        if let Chore::Check(..) = chore {
            self.mirror(Toward::Host)?;
        }
        for piece in self.shape.pieces(extent) {
            let words = self.regions[piece.region].words();
            let memory = &words[self.table.offset(piece) / 8..][..piece.bytes / 8];
            match chore {
                Chore::Fill(..) => pattern.fill(piece, memory),
                Chore::Check(..) => pattern.check(piece, memory)?,
            }
        }
        if let Chore::Fill(..) = chore { self.mirror(Toward::Gpu) } else { Ok(()) }
    }

    fn mirror(&self, toward: Toward) -> Result<()> {
        self.regions.iter().try_for_each(|region| region.mirror(&(0..region.bytes()), toward))
    }

    /// Pairs each piece with the peer's address of it.
    pub fn batch(
        &mut self,
        pieces: impl Iterator<Item = Piece>,
        remote: impl Fn(Piece) -> usize,
    ) -> Batch<'_> {
        let spans = pieces.map(|piece| Span {
            region: piece.region,
            offset: self.table.offset(piece),
            remote_address: remote(piece),
            bytes: piece.bytes,
        });
        Batch::new(&mut self.regions, spans)
    }

    pub fn release(self) -> Result<()> {
        self.regions.into_iter().try_for_each(Region::release)
    }
}
