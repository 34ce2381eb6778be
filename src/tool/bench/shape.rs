//! The shape of a KV cache, and where each side keeps its blocks.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::model::Model;
use crate::tool::failure::{Result, failure};
use crate::tool::pattern::Piece;

pub const BLOCK_TOKENS: [u32; 5] = [16, 32, 64, 128, 256];

pub const PROBE_BYTES: usize = 4 << 10;
/// Enough for ten samples above the 99th percentile.
pub const PROBES: usize = 1000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub model: Model,
    /// The tensor-parallel ranks that share the model. The cache is one rank's.
    pub ranks: u32,
    pub block_tokens: u32,
    /// In each region.
    blocks: u32,
}

/// The part of the cache that a round moves.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Extent {
    Whole,
    /// The start of each of the first blocks, for timing small transfers.
    Probes,
}

impl Shape {
    pub fn new(model: Model, ranks: u32, block_tokens: u32, tokens: u32) -> Result<Self> {
        Self { model, ranks, block_tokens, blocks: tokens.div_ceil(block_tokens.max(1)) }.checked()
    }

    /// For one that came from another host, too.
    pub fn checked(self) -> Result<Self> {
        if !BLOCK_TOKENS.contains(&self.block_tokens) {
            Err(failure!(Usage, "--block-tokens must be one of {BLOCK_TOKENS:?}"))
        } else if !self.ranks.is_power_of_two() {
            Err(failure!(Usage, "--tp must be a power of two, so that it divides the heads"))
        } else if self.blocks == 0 {
            Err(failure!(Usage, "--tokens must be at least 1"))
        } else {
            Ok(self)
        }
    }

    pub fn with_one_block(self) -> Self {
        Self { blocks: 1, ..self }
    }

    /// Each layer has two tensors, and each tensor is a region.
    pub fn regions(self) -> usize {
        2 * self.model.layers()
    }

    pub fn block_bytes(self, region: usize) -> usize {
        self.model.token_bytes(self.ranks)[region % 2] * self.block_tokens as usize
    }

    pub fn tokens(self) -> u64 {
        u64::from(self.blocks) * u64::from(self.block_tokens)
    }

    pub fn descriptors(self) -> usize {
        self.blocks as usize * self.regions()
    }

    pub fn region_bytes(self) -> impl Iterator<Item = usize> {
        (0..self.regions()).map(move |region| self.blocks as usize * self.block_bytes(region))
    }

    pub fn bytes(self) -> u64 {
        self.region_bytes().map(|bytes| bytes as u64).sum()
    }

    /// How long one pass over the cache may take. An emulated NIC manages three times this rate.
    pub fn timeout(self) -> Duration {
        const SLOWEST_BYTES_PER_SECOND: u64 = 10_000_000;
        Duration::from_secs(30 + self.bytes() / SLOWEST_BYTES_PER_SECOND)
    }

    pub fn pieces(self, extent: Extent) -> impl Iterator<Item = Piece> + Clone {
        let (count, region_step, bytes_max) = match extent {
            Extent::Whole => (self.descriptors(), 1, usize::MAX),
            // The blocks of a layer's second tensor may be too small.
            Extent::Probes => ((self.descriptors() / 2).min(PROBES), 2, PROBE_BYTES),
        };
        (0..count).map(move |index| {
            let (region, block) = (index / self.blocks as usize * region_step, index % self.blocks as usize);
            Piece { region, block, bytes: self.block_bytes(region).min(bytes_max) }
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Initiator = 1,
    Target = 2,
}

/// The slot of each block, the same in every region, as in a paged-attention server.
pub struct BlockTable(Vec<usize>, Shape);

impl BlockTable {
    /// Shuffled by `side` alone, so that either process can work out the other's.
    pub fn scattered(shape: Shape, side: Side) -> Self {
        let mut slots: Vec<usize> = (0..shape.blocks as usize).collect();
        let mut state = side as u64;
        for last in (1..slots.len()).rev() {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            slots.swap(last, (state >> 33) as usize % (last + 1));
        }
        Self(slots, shape)
    }

    /// In bytes, from the start of the piece's region.
    pub fn offset(&self, piece: Piece) -> usize {
        self.0[piece.block] * self.1.block_bytes(piece.region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prompt_has_the_models_size() {
        let shape = Shape::new(Model::DeepseekV3, 1, 128, 131_072).unwrap();
        assert_eq!((shape.descriptors(), shape.bytes()), (124_928, 131_072 * 70_272));
        assert_eq!(shape.pieces(Extent::Whole).map(|piece| piece.bytes as u64).sum::<u64>(), shape.bytes());
    }

    #[test]
    fn ranks_share_the_heads_and_every_block_holds_a_probe() {
        let shape = |model, ranks| Shape::new(model, ranks, 16, 16).unwrap();
        assert_eq!(
            [1, 8, 16].map(|ranks| shape(Model::Llama70b, ranks).bytes() / 16),
            [320 << 10, 40 << 10, 40 << 10]
        );
        assert_eq!(shape(Model::DeepseekV3, 8).bytes(), shape(Model::DeepseekV3, 1).bytes());
        for &model in <Model as clap::ValueEnum>::value_variants() {
            assert!(shape(model, 64).pieces(Extent::Probes).all(|piece| piece.bytes == PROBE_BYTES));
        }
    }

    #[test]
    fn every_slot_is_used_and_no_two_blocks_could_be_merged() {
        let shape = Shape::new(Model::DeepseekV3, 1, 128, 4096).unwrap();
        let [here, there] = [Side::Initiator, Side::Target].map(|side| BlockTable::scattered(shape, side).0);
        assert!(
            (1..32).all(|block| here[block] != here[block - 1] + 1 || there[block] != there[block - 1] + 1)
        );
        assert!((0..32).all(|slot| here.contains(&slot) && there.contains(&slot)));
    }
}
