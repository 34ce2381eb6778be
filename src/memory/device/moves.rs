//! Lists of copies, as the runtimes take them.

/// At least one byte, between two ranges that do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub to: u64,
    pub from: u64,
    pub bytes: usize,
}

/// The destinations, sources and sizes, as both runtimes' batch calls take them.
pub fn columns(moves: &[Move]) -> (Vec<u64>, Vec<u64>, Vec<usize>) {
    let (destinations, sources) = moves.iter().map(|one| (one.to, one.from)).unzip();
    (destinations, sources, moves.iter().map(|one| one.bytes).collect())
}

/// A batch or a kernel runs in any order, so it must not write one byte twice, or read one that it writes.
pub fn are_independent(moves: &[Move]) -> bool {
    let range = |start: u64, bytes: usize| (start, start.saturating_add(bytes as u64));
    let mut written = Vec::from_iter(moves.iter().map(|one| range(one.to, one.bytes)));
    written.sort_unstable_by_key(|range| range.0);
    let (Some(&(lowest, _)), Some(&(_, highest))) = (written.first(), written.last()) else { return true };
    let is_written = |(start, end): (u64, u64)| {
        start < highest
            && lowest < end
            && written[written.partition_point(|range| range.0 < end) - 1].1 > start
    };
    written.windows(2).all(|pair| pair[0].1 <= pair[1].0)
        && !moves.iter().any(|one| is_written(range(one.from, one.bytes)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn moves_are_independent_unless_a_written_byte_has_another_use(list in vec((0..60u64, 0..60u64, 1..6usize), 0..5)) {
            let (mut writes, mut reads) = ([0; 66], [0; 66]);
            for &(to, from, bytes) in &list {
                writes[to as usize..][..bytes].iter_mut().for_each(|count| *count += 1);
                reads[from as usize..][..bytes].fill(1);
            }
            let expected = writes.iter().zip(reads).all(|(writes, reads)| writes + reads < 2);
            let moves = Vec::from_iter(list.iter().map(|&(to, from, bytes)| Move { to, from, bytes }));
            prop_assert_eq!(are_independent(&moves), expected);
        }
    }
}
