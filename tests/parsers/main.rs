//! The fuzz targets' harnesses, on their seeds and on seeded mutations of them. `fuzz/run` is the long form.

mod harness;

use harness::PARSERS;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[test]
fn every_seed_is_taken_as_good() {
    for parser in PARSERS {
        for seed in (parser.seeds)() {
            assert!((parser.run)(&seed), "{}: {:?}", parser.name, String::from_utf8_lossy(&seed));
        }
    }
}

#[test]
fn no_mutation_of_a_seed_breaks_a_parser() {
    for parser in PARSERS {
        let edits = prop::collection::vec(any::<(Index, u8)>(), 1..4);
        let config = Config {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let result = TestRunner::new(config).run(&(select((parser.seeds)()), edits), |(mut input, edits)| {
            edits.into_iter().for_each(|(place, byte)| *place.get_mut(&mut input) = byte);
            (parser.run)(&input);
            Ok(())
        });
        assert!(result.is_ok(), "in {}: {result:?}", parser.name);
    }
}
