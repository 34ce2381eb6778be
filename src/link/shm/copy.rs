//! Copies for bulk data, through the cache or past it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Straight to memory. Other cores may see the bytes only after `finish`.
    Streamed,
}

/// Whether `Stores` makes a difference on this processor.
pub fn can_stream() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies `bytes` bytes, and meanwhile may fetch as many from `next`, which may be any address.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
pub unsafe fn bulk(from: *const u8, to: *mut u8, bytes: usize, next: *const u8, stores: Stores) {
    // SAFETY: the caller's contract, and `can_stream` has found AVX2.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if can_stream() {
            return match stores {
                Stores::Cached => by_lines::<false>(from, to, bytes, next),
                Stores::Streamed => by_lines::<true>(from, to, bytes, next),
            };
        }
        let _ = (next, stores);
        to.copy_from_nonoverlapping(from, bytes);
    }
}

/// AVX-512 is a little faster, but slows the host program's core down on some processors.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_lines<const STREAMED: bool>(from: *const u8, to: *mut u8, bytes: usize, next: *const u8) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256};
    const LINE: usize = 64;

    // Only whole lines are streamed: a part of one would cost a read as well as a write.
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // SAFETY: every access is within `bytes`, and the stores of the loop are aligned.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for line in (head..tail).step_by(LINE) {
            crate::base::prefetch::line(next.wrapping_add(line - head));
            for at in [line, line + 32] {
                let (to, half) = (to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
                if STREAMED { _mm256_stream_si256(to, half) } else { _mm256_store_si256(to, half) }
            }
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

/// Orders earlier `bulk` copies before later stores, which a release store alone does not.
pub fn finish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let from: Vec<u8> = (1..=255).collect();
        for (offset, bytes) in (0..64).flat_map(|offset| (0..200).map(move |bytes| (offset, bytes))) {
            for stores in [Stores::Cached, Stores::Streamed] {
                let mut to = [0; 300];
                // SAFETY: both arrays are long enough.
                unsafe {
                    bulk(from[3..].as_ptr(), to[offset..].as_mut_ptr(), bytes, std::ptr::null(), stores)
                };
                finish();
                assert_eq!(
                    to[..],
                    [&vec![0; offset], &from[3..3 + bytes], &vec![0; 300 - offset - bytes]].concat()
                );
            }
        }
    }
}
