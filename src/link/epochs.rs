//! The names that Weir peers have called under, and how often each has been fenced off.
//!
//! Invariant: a name's epoch never falls, in number or in time, even if the name is forgotten.

use std::collections::HashMap;
use std::time::Instant;

/// Then half of them are forgotten.
const NAMES_MAX: usize = 131_072;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    pub number: u64,
    /// `None` for epoch 0.
    pub began: Option<Instant>,
}

#[derive(Default)]
pub struct Epochs {
    /// With the tick of each name's last use.
    names: HashMap<Box<str>, (Epoch, u64)>,
    /// For every other name. At least that of each name that was forgotten.
    floor: Epoch,
    tick: u64,
}

impl Epochs {
    pub fn of(&self, name: &str) -> Epoch {
        self.names.get(name).map_or(self.floor, |entry| entry.0)
    }

    pub fn knows(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    /// Notes that a Weir peer goes by this name.
    pub fn meet(&mut self, name: &str) -> Epoch {
        *self.entry(name)
    }

    pub fn raise(&mut self, name: &str, now: Instant) {
        let epoch = self.entry(name);
        *epoch = Epoch { number: epoch.number + 1, began: epoch.began.max(Some(now)) };
    }

    fn entry(&mut self, name: &str) -> &mut Epoch {
        if self.names.len() >= NAMES_MAX && !self.knows(name) {
            self.forget_half();
        }
        self.tick += 1;
        let entry = self.names.entry(name.into()).or_insert((self.floor, 0));
        entry.1 = self.tick;
        &mut entry.0
    }

    /// Those that leave the floor alone go first, so that callers cannot raise it by making names up.
    fn forget_half(&mut self) {
        let floor = self.floor.number;
        let rank = |&(epoch, used): &(Epoch, u64)| (epoch.number > floor, used);
        let mut ranks: Vec<_> = self.names.values().map(rank).collect();
        let first_kept = *ranks.select_nth_unstable(NAMES_MAX / 2).1;
        for (_, (epoch, _)) in self.names.extract_if(|_, entry| rank(entry) < first_kept) {
            self.floor = Epoch {
                number: self.floor.number.max(epoch.number),
                began: self.floor.began.max(epoch.began),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_forgets_names_but_no_fence() {
        let (mut epochs, now) = (Epochs::default(), Instant::now());
        epochs.raise("old", now);
        epochs.raise("old", now);
        (0..NAMES_MAX).for_each(|n| _ = epochs.meet(&format!("caller {n}")));
        assert!(epochs.knows("old") && !epochs.knows("caller 0"));
        assert_eq!(epochs.of("stranger"), Epoch::default());

        (0..NAMES_MAX).for_each(|n| epochs.raise(&format!("fenced {n}"), now));
        assert!(!epochs.knows("old") && epochs.names.len() <= NAMES_MAX);
        assert_eq!(epochs.of("old"), Epoch { number: 2, began: Some(now) });
        epochs.raise("old", now);
        assert_eq!(epochs.of("old").number, 3);
    }
}
