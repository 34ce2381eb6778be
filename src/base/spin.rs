//! The pause between two looks at something that is about to happen.

use std::time::{Duration, Instant};

/// A yield is a system call, and costs as much as several looks.
const LOOKS_PER_YIELD: u32 = 32;
/// A yield that takes longer has let another thread run.
const IDLE_YIELD_MAX: Duration = Duration::from_micros(2);

/// Yields seldom on a core of its own. Once a yield has let another thread run, it yields each time,
/// because what it waits for may be that thread's to do.
#[derive(Default)]
pub struct Spin {
    looks_left: u32,
}

impl Spin {
    pub fn pause(&mut self) {
        if self.looks_left > 0 {
            self.looks_left -= 1;
            return std::hint::spin_loop();
        }
        let began = Instant::now();
        std::thread::yield_now();
        self.looks_left = if began.elapsed() > IDLE_YIELD_MAX { 0 } else { LOOKS_PER_YIELD };
    }
}
