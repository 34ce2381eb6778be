//! Sets up the rings through which a stream over shared memory moves payload from GPU to GPU.
//!
//! The initiator owns the ring, and each side copies only between it and its own memory, so a frozen peer holds up no
//! fence. A ring serves one connection, and is never used for another. It is set up at first use, in a conversation
//! on a socket of its own, while work is staged. Each side ends that socket once it has unmapped the ring.

mod budget;
mod conversation;
mod end;
mod holder;
mod offering;
mod rings;
mod taking_up;
#[cfg(test)]
mod tests;

pub use end::RingEnd;
pub use rings::GpuRings;
