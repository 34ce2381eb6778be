//! Each parser of a peer's bytes, with the code that acts on what it gives, and what must hold for any input.
//!
//! `fuzz/` runs these under libFuzzer, and `main.rs` on a few seeded mutations.

mod arena;
mod marks;
mod messages;
mod replies;
mod requests;
mod ring;
mod wire;

pub struct Parser {
    pub name: &'static str,
    /// Panics if something does not hold. Gives whether the input was taken as good, at least in part.
    pub run: fn(&[u8]) -> bool,
    /// Good inputs, from Weir's own encoders.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const PARSERS: [Parser; 5] = [
    Parser { name: "messages", run: messages::run, seeds: messages::seeds },
    Parser { name: "requests", run: requests::run, seeds: requests::seeds },
    Parser { name: "replies", run: replies::run, seeds: replies::seeds },
    Parser { name: "ring", run: ring::run, seeds: ring::seeds },
    Parser { name: "marks", run: marks::run, seeds: marks::seeds },
];
