//! Hashing a chunk's bytes in place of sending them.

use twox_hash::XxHash3_64;
use twox_hash::xxhash3_64::{RawHasher, SecretBuffer};

use super::Chunk;

/// Stays in the first-level cache.
const STEP_BYTES: usize = 8 << 10;

impl Chunk {
    /// Moves past the next bytes of a loaded chunk, and gives the XXH3 of each of `lengths` in turn.
    ///
    /// It hashes a copy, because the owner may be changing the memory, and no reference may point to that.
    pub fn hashes(&mut self, lengths: impl Iterator<Item = u32>) -> Vec<u64> {
        let mut step = [0; STEP_BYTES];
        let hash = |length: u32| {
            let length = length as usize;
            assert!(length <= self.remaining(), "a chunk hashes no more than it has");
            if length <= STEP_BYTES {
                self.drain(&mut step[..length]);
                return XxHash3_64::oneshot(&step[..length]);
            }
            let mut hasher = RawHasher::new(SecretBuffer::default());
            for done in (0..length).step_by(STEP_BYTES) {
                let bytes = self.drain(&mut step[..STEP_BYTES.min(length - done)]);
                std::hash::Hasher::write(&mut hasher, &step[..bytes]);
            }
            std::hash::Hasher::finish(&hasher)
        };
        lengths.map(hash).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are those of the reference implementation, so any change needs a new version of the stream.
    #[test]
    fn a_hash_does_not_depend_on_how_its_bytes_are_cut() {
        let bytes: Vec<u8> = (0..40_000).map(|at| (at % 251) as u8).collect();
        for extent_bytes in [1, 1000, STEP_BYTES, bytes.len()] {
            let mut chunk = Chunk::default();
            bytes.chunks(extent_bytes).for_each(|extent| chunk.add_framing(extent));
            let hashes = chunk.hashes([3, 5000, 34_997].into_iter());
            assert_eq!(hashes, [0x5f42_99fc_161c_9cbb, 0xc655_bcd5_7d17_358c, 0x006c_249a_6688_6da0]);
        }
    }
}
