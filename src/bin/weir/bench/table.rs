//! The report. Each row is printed as soon as it has been measured.

use super::measure::Measurement;
use super::shape::{REGIONS, Shape};
use crate::environment::Variables;
use crate::failure::{Failure, Result};
use crate::link::Link;
use crate::output::{line, size, time};

#[derive(Default)]
pub struct Table {
    has_rows: bool,
    left_out: Vec<String>,
}

impl Table {
    pub fn introduce(shape: Shape, rounds: u32, variables: &Variables) -> Result<Self> {
        let (tokens, bytes, blocks) = (shape.tokens(), size(shape.bytes()), shape.descriptors());
        line(&format!("DeepSeek-V3 KV cache, {tokens} tokens: {bytes} in {REGIONS} regions"))?;
        let rounds = if rounds == 1 { "one round".into() } else { format!("median of {rounds} rounds") };
        line(&format!("{blocks} scattered blocks, one TransferSync, two processes, {rounds}"))?;
        if !variables.kept.is_empty() {
            line(&format!("Set in the environment: {}", variables.kept.join(", ")))?;
        }
        if !variables.ignored.is_empty() {
            line(&format!("Ignored in the environment: {}", variables.ignored.join(", ")))?;
        }
        if cfg!(debug_assertions) {
            line("This is a debug build: use `cargo run --release` for real figures")?;
        }
        Ok(Self::default())
    }

    pub fn add(&mut self, row: &Measurement) -> Result<()> {
        if !std::mem::replace(&mut self.has_rows, true) {
            line("")?;
            columns(["link", "op", "GB/s", "whole cache", "4 KiB median", "4 KiB p99"])?;
        }
        let rate = row.cache_bytes as f64 / row.cache_median.as_secs_f64() / 1e9;
        columns([
            &row.link.to_string(),
            &row.op.to_string(),
            &format!("{rate:.*}", if rate < 1.0 { 3 } else { 2 }),
            &time(row.cache_median),
            &time(row.probe_median),
            &time(row.probe_p99),
        ])
    }

    pub fn leave_out(&mut self, link: Link, why: &Failure) {
        self.left_out.push(format!("No {link}: {}", why.message));
    }

    pub fn conclude(self) -> Result<()> {
        line("")?;
        if self.has_rows {
            line("Every byte was checked after every round.")?;
        }
        self.left_out.iter().try_for_each(|note| line(note))
    }
}

fn columns([link, op, rate, whole, median, p99]: [&str; 6]) -> Result<()> {
    line(&format!("{link:<6}{op:<6}{rate:>7}{whole:>14}{median:>15}{p99:>12}"))
}
