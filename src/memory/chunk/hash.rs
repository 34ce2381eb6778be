//! Hashing a chunk's bytes in place of sending them.

use std::hash::Hasher;

use twox_hash::XxHash3_64;
use twox_hash::xxhash3_64::{RawHasher, SecretBuffer};

use super::Chunk;
use crate::base::prefetch;

/// Of the next extent. Within a longer one, the processor fetches ahead by itself.
const AHEAD_BYTES: usize = 4096;

impl Chunk {
    /// Moves past the next bytes of a loaded chunk, and gives the XXH3 of each of `lengths` in turn.
    pub fn hashes(&mut self, lengths: impl Iterator<Item = u32>) -> Vec<u64> {
        lengths.map(|length| self.hash(length as usize)).collect()
    }

    fn hash(&mut self, length: usize) -> u64 {
        assert!((1..=self.remaining()).contains(&length), "a chunk hashes some of what it has");
        self.fetch_ahead();
        if self.piece(self.next).1 >= length {
            return self.look(length, XxHash3_64::oneshot);
        }
        let (mut hasher, end) = (RawHasher::new(SecretBuffer::default()), self.moved + length);
        while self.moved < end {
            self.look(end - self.moved, |bytes| hasher.write(bytes));
        }
        hasher.finish()
    }

    /// Shows `hash` the next piece, or its first `limit` bytes, and moves past them.
    fn look<T>(&mut self, limit: usize, hash: impl FnOnce(&[u8]) -> T) -> T {
        let (start, bytes) = self.piece(self.next);
        self.advance(bytes.min(limit));
        // SAFETY: as in `fill`. An owner that writes meanwhile races with this as it would with a copy. That spoils
        // only the result, because what XXH3 reads and where it branches depend on the length alone.
        hash(unsafe { std::slice::from_raw_parts(start, bytes.min(limit)) })
    }

    /// Scattered blocks would each wait for memory in turn.
    fn fetch_ahead(&mut self) {
        for (index, limit) in (self.next + 1..self.extents.len()).zip([AHEAD_BYTES, 1]) {
            let (start, bytes) = self.piece(index);
            prefetch::lines(start, bytes.min(limit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are those of the reference implementation, so any change needs a new version of the stream.
    #[test]
    fn a_hash_does_not_depend_on_how_its_bytes_are_cut() {
        let bytes: Vec<u8> = (0..40_000).map(|at| (at % 251) as u8).collect();
        for extent_bytes in [1, 1000, 8192, bytes.len()] {
            let mut chunk = Chunk::default();
            bytes.chunks(extent_bytes).for_each(|extent| chunk.add_framing(extent));
            let hashes = chunk.hashes([3, 5000, 34_997].into_iter());
            assert_eq!(hashes, [0x5f42_99fc_161c_9cbb, 0xc655_bcd5_7d17_358c, 0x006c_249a_6688_6da0]);
        }
    }
}
