//! The only source of chance in a run: SplitMix64.

use std::cell::Cell;
use std::time::Duration;

pub struct Dice(Cell<u64>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    pub fn roll(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mixed = (self.0.get() ^ self.0.get() >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&self, limit: usize) -> usize {
        (self.roll() % limit as u64) as usize
    }

    /// Never, if `odds` is 0.
    pub fn one_in(&self, odds: usize) -> bool {
        odds > 0 && self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 to `most`, with each order of magnitude about as likely as the next.
    pub fn up_to(&self, most: usize) -> usize {
        1 + self.below(most.min(2 << self.below(most.ilog2() as usize + 1)))
    }

    pub fn delay(&self, most: Duration) -> Duration {
        Duration::from_micros(self.up_to(most.as_micros() as usize) as u64)
    }
}
