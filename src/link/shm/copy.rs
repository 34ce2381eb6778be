//! Copies for bulk data that bypass the cache.
//!
//! When the two processes' cores share no cache, handing lines from one to the other is several
//! times slower than going through memory. When they do share one, both ways are about as fast.

/// Copies `bytes` bytes, and meanwhile starts fetching as many from `next`, which may be any address.
/// Other cores may see the bytes only after `finish`.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[cfg(target_arch = "x86_64")]
pub unsafe fn bulk(from: *const u8, to: *mut u8, bytes: usize, next: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_stream_si128};
    const LINE: usize = 64;

    // Only whole lines are streamed: a part of one would cost a read as well as a write.
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // SAFETY: every access is within `bytes`, the streamed ones are aligned, and a prefetch cannot fault.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for line in (head..tail).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T0>(next.wrapping_add(line - head).cast());
            for at in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn bulk(from: *const u8, to: *mut u8, bytes: usize, _next: *const u8) {
    // SAFETY: the caller's contract.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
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
            let mut to = [0; 300];
            // SAFETY: both arrays are long enough.
            unsafe { bulk(from[3..].as_ptr(), to[offset..].as_mut_ptr(), bytes, std::ptr::null()) };
            finish();
            assert_eq!(
                to[..],
                [&vec![0; offset], &from[3..3 + bytes], &vec![0; 300 - offset - bytes]].concat()
            );
        }
    }
}
