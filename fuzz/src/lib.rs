//! Runs the harness that has the target's name.

#[path = "../../tests/parsers/harness/mod.rs"]
mod harness;

use harness::{PARSERS, Parser};

pub fn parser(name: &str) -> &'static Parser {
    PARSERS.iter().find(|parser| parser.name == name).expect("each target has a harness of its name")
}

/// Puts the seeds where `cargo fuzz` looks for them.
pub fn sow(name: &str) {
    let corpus = format!("{}/corpus/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::create_dir_all(&corpus).expect("the corpus is writable");
    for (number, seed) in (parser(name).seeds)().into_iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).expect("the corpus is writable");
    }
}

#[macro_export]
macro_rules! target {
    () => {
        libfuzzer_sys::fuzz_target!(init: $crate::sow(env!("CARGO_BIN_NAME")), |input: &[u8]| {
            ($crate::parser(env!("CARGO_BIN_NAME")).run)(input);
        });
    };
}
