//! The shape of a DeepSeek-V3 KV cache, and where each side keeps its blocks.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const BLOCK_TOKENS: u32 = 128;
/// Each layer has a 512-wide and a 64-wide bf16 tensor, and each tensor is a region.
const BLOCK_BYTES: [usize; 2] = [128 << 10, 16 << 10];
const LAYERS: usize = 61;
pub const REGIONS: usize = LAYERS * BLOCK_BYTES.len();

pub const PROBE_BYTES: usize = 4 << 10;
/// Enough for ten samples above the 99th percentile.
pub const PROBES: usize = 1000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    /// In each region.
    blocks: usize,
}

/// The part of the cache that a round moves.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Extent {
    Whole,
    /// The start of each of the first blocks, for timing small transfers.
    Probes,
}

/// A block, or the start of one.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub region: usize,
    /// Counted in the order of the tokens, which is not the order in memory.
    pub block: usize,
    pub bytes: usize,
}

fn block_bytes(region: usize) -> usize {
    BLOCK_BYTES[region % BLOCK_BYTES.len()]
}

impl Shape {
    pub fn holding(tokens: u32) -> Self {
        Self { blocks: tokens.div_ceil(BLOCK_TOKENS) as usize }
    }

    pub fn tokens(self) -> u64 {
        self.blocks as u64 * u64::from(BLOCK_TOKENS)
    }

    pub fn descriptors(self) -> usize {
        self.blocks * REGIONS
    }

    pub fn region_bytes(self) -> impl Iterator<Item = usize> {
        (0..REGIONS).map(move |region| self.blocks * block_bytes(region))
    }

    pub fn bytes(self) -> u64 {
        self.region_bytes().map(|bytes| bytes as u64).sum()
    }

    /// How long one pass over the cache may take. An emulated NIC manages three times this rate.
    pub fn patience(self) -> Duration {
        const SLOWEST_BYTES_PER_SECOND: u64 = 10_000_000;
        Duration::from_secs(30 + self.bytes() / SLOWEST_BYTES_PER_SECOND)
    }

    pub fn pieces(self, extent: Extent) -> impl Iterator<Item = Piece> + Clone {
        let (count, bytes_max) = match extent {
            Extent::Whole => (self.descriptors(), usize::MAX),
            Extent::Probes => (self.descriptors().min(PROBES), PROBE_BYTES),
        };
        (0..count).map(move |index| {
            let (region, block) = (index / self.blocks, index % self.blocks);
            Piece { region, block, bytes: block_bytes(region).min(bytes_max) }
        })
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Initiator = 1,
    Target = 2,
}

/// The slot of each block, the same in every region, as in a paged-attention server.
pub struct BlockTable(Vec<usize>);

impl BlockTable {
    /// Shuffled by `side` alone, so that either process can work out the other's.
    pub fn scattered(shape: Shape, side: Side) -> Self {
        let mut slots: Vec<usize> = (0..shape.blocks).collect();
        let mut state = side as u64;
        for last in (1..slots.len()).rev() {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            slots.swap(last, (state >> 33) as usize % (last + 1));
        }
        Self(slots)
    }

    /// In bytes, from the start of the piece's region.
    pub fn offset(&self, piece: Piece) -> usize {
        self.0[piece.block] * block_bytes(piece.region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prompt_has_the_models_size() {
        let shape = Shape::holding(131_072);
        assert_eq!((shape.descriptors(), shape.bytes()), (124_928, 131_072 * 70_272));
        assert_eq!(shape.pieces(Extent::Whole).map(|piece| piece.bytes as u64).sum::<u64>(), shape.bytes());
    }

    #[test]
    fn every_slot_is_used_and_no_two_blocks_could_be_merged() {
        let shape = Shape::holding(4096);
        let [here, there] = [Side::Initiator, Side::Target].map(|side| BlockTable::scattered(shape, side).0);
        assert!(
            (1..32).all(|block| here[block] != here[block - 1] + 1 || there[block] != there[block - 1] + 1)
        );
        assert!((0..32).all(|slot| here.contains(&slot) && there.contains(&slot)));
    }
}
