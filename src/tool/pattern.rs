//! What a block holds in a round. No two words of a round are equal, which exposes a misplaced block,
//! and every byte differs from the rounds before, which exposes one that never came.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::tool::failure::{Result, failure};

/// Odd, so that multiplying by it keeps different numbers different.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// More than any block has.
const WORDS_PER_BLOCK: u64 = 1 << 20;
/// More than any model has.
const REGIONS: usize = 1 << 10;

/// A block, or the start of one.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub region: usize,
    /// Counted in the order of the tokens, which is not the order in memory.
    pub block: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Pattern(u8);

impl Pattern {
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    fn words(self, piece: Piece) -> impl Iterator<Item = u64> + Clone {
        let first = (piece.block * REGIONS + piece.region) as u64 * WORDS_PER_BLOCK;
        let (base, mask) = (first.wrapping_mul(STEP), u64::from_ne_bytes([self.0; 8]));
        let count = piece.bytes / size_of::<u64>();
        (0..count).map(move |index| base.wrapping_add((index as u64).wrapping_mul(STEP)) ^ mask)
    }

    pub fn fill(self, piece: Piece, memory: &[AtomicU64]) {
        memory.iter().zip(self.words(piece)).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Whether any word of it is there.
    pub fn shows_in(self, piece: Piece, memory: &[AtomicU64]) -> bool {
        memory.iter().zip(self.words(piece)).any(|(word, value)| word.load(Relaxed) == value)
    }

    pub fn check(self, piece: Piece, memory: &[AtomicU64]) -> Result<()> {
        let pairs = memory.iter().map(|word| word.load(Relaxed)).zip(self.words(piece));
        if pairs.clone().all(|(found, wanted)| found == wanted) {
            return Ok(());
        }
        let bytes =
            pairs.flat_map(|(found, wanted)| found.to_ne_bytes().into_iter().zip(wanted.to_ne_bytes()));
        let mut wrong = bytes.enumerate().filter(|(_, (found, wanted))| found != wanted);
        let (offset, (found, wanted)) = wrong.next().unwrap_or_default();
        let (Piece { region, block, bytes }, count) = (piece, 1 + wrong.count());
        Err(failure!(
            WrongBytes,
            "block {block} of region {region} is wrong in {count} of {bytes} bytes, first at byte {offset} \
             ({found:#04x}, not {wanted:#04x}); this is a fault in Weir or the hardware, please report it"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tool::failure::Kind;

    const PIECE: Piece = Piece { region: 3, block: 5, bytes: 16 << 10 };
    const PATTERN: Pattern = Pattern(255);

    fn filled(pattern: Pattern, piece: Piece) -> Vec<AtomicU64> {
        let memory = Vec::from_iter((0..piece.bytes / 8).map(|_| AtomicU64::new(0)));
        pattern.fill(piece, &memory);
        pattern.check(piece, &memory).unwrap();
        memory
    }

    fn complaint(pattern: Pattern, memory: &[AtomicU64]) -> String {
        let failure = pattern.check(PIECE, memory).unwrap_err();
        assert_eq!(failure.kind, Kind::WrongBytes);
        failure.message
    }

    #[test]
    fn one_wrong_byte_is_caught_and_located() {
        for offset in [0, 4099, PIECE.bytes - 1] {
            let (mut memory, mut flip) = (filled(PATTERN, PIECE), [0; 8]);
            flip[offset % 8] = 1;
            *memory[offset / 8].get_mut() ^= u64::from_ne_bytes(flip);
            let wanted = format!("block 5 of region 3 is wrong in 1 of 16384 bytes, first at byte {offset} ");
            assert!(complaint(PATTERN, &memory).starts_with(&wanted));
        }
    }

    #[test]
    fn a_misplaced_block_is_caught() {
        for other in [Piece { block: 6, ..PIECE }, Piece { region: 5, ..PIECE }] {
            complaint(PATTERN, &filled(PATTERN, other));
        }
        let mut halves_swapped = filled(PATTERN, PIECE);
        halves_swapped.rotate_left(1024);
        complaint(PATTERN, &halves_swapped);
    }

    #[test]
    fn a_block_that_never_came_is_wrong_in_every_byte() {
        assert!(complaint(PATTERN.next(), &filled(PATTERN, PIECE)).contains("16384 of 16384"));
    }
}
