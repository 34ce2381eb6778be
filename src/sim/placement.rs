//! Writes that a NIC has acknowledged, and that are still on their way to memory.
//!
//! A READ on the same queue pair pushes them in, and so does any firmware command.

use std::time::{Duration, Instant};

use super::fabric::Fabric;
use super::ledger::bytes_at;

/// Far longer than on hardware, so that a stream can overtake it.
pub const PLACEMENT_TIME: Duration = Duration::from_millis(2);

pub struct Placement {
    /// The responder.
    pub qp: usize,
    pub device: usize,
    pub address: u64,
    pub bytes: Vec<u8>,
    pub descriptors: Vec<u32>,
    pub due: Instant,
}

impl Fabric {
    /// Gives whether any was chosen.
    pub fn place(&mut self, chosen: impl Fn(&Placement) -> bool) -> bool {
        let mut any = false;
        for Placement { address, bytes, descriptors, .. } in
            self.unplaced.extract_if(.., |write| chosen(write))
        {
            descriptors.iter().for_each(|&descriptor| self.ledger.landing(descriptor, address));
            // SAFETY: the range is pinned, because deregistering places it, and the run has one thread.
            unsafe { bytes_at(address..address + bytes.len() as u64) }.copy_from_slice(&bytes);
            any = true;
        }
        any
    }
}
