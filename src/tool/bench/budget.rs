//! Whether this host has the memory for a run.

use super::shape::Shape;
use crate::tool::failure::{Result, failure};
use crate::tool::headroom;
use crate::tool::output::size;

/// That this host must hold.
#[derive(Clone, Copy)]
pub enum Caches {
    One = 1,
    Two = 2,
}

/// Mapping too much succeeds, and the kernel then kills some process, perhaps not this one.
pub fn check_memory(shape: Shape, caches: Caches) -> Result<()> {
    const ENGINES_BYTES: u64 = 64 << 20;
    // Page tables and a NIC's page lists stay under a hundredth of a cache.
    let cost = |shape: Shape| {
        caches as u64 * (shape.bytes() + shape.bytes() / 100 + 128 * shape.descriptors() as u64)
    };
    let needed = ENGINES_BYTES + cost(shape);
    let Some(room) = headroom::measure().filter(|room| room.bytes < needed) else { return Ok(()) };
    let cure = match room.bytes.saturating_sub(ENGINES_BYTES) / cost(shape.with_one_block()) {
        0 => "free some memory".into(),
        blocks => format!("use --tokens {} or fewer", blocks * u64::from(shape.block_tokens)),
    };
    Err(failure!(
        Unavailable,
        "{} tokens need {} of memory, but {} is available {}; {cure}",
        shape.tokens(),
        size(needed),
        size(room.bytes),
        room.bound
    ))
}
