//! The report. As text, each row is printed as soon as it has been measured.

use std::collections::BTreeMap;

use crate::base::error::printable;
use serde_json::{Value, json};

use super::limit::Limit;
use super::measure::Measurement;
use super::shape::Shape;
use crate::tool::allocation::Location;
use crate::tool::cuda::Gpu;
use crate::tool::environment::Variables;
use crate::tool::failure::{Failure, Result};
use crate::tool::link::Link;
use crate::tool::output::{self, Format, line, size, time};

pub struct Run<'a> {
    pub shape: Shape,
    pub rounds: u32,
    pub peer: Option<&'a str>,
    /// Here and in the peer.
    pub memories: [Location; 2],
    /// The first that the run uses on this host.
    pub gpu: Option<&'a Gpu>,
}

pub struct Table {
    format: Format,
    /// What the JSON says of the whole run.
    run: Value,
    rows: Vec<Value>,
    left_out: BTreeMap<String, String>,
}

impl Table {
    pub fn introduce(run: &Run, variables: &Variables, format: Format) -> Result<Self> {
        let Run { shape, rounds, peer, memories: [here, there], gpu } = *run;
        let gpu = gpu.and_then(Gpu::model);
        let (tokens, blocks, regions) = (shape.tokens(), shape.descriptors(), shape.regions());
        let run = json!({
            "model": shape.model,
            "tp": shape.ranks,
            "block_tokens": shape.block_tokens,
            "tokens": tokens,
            "bytes": shape.bytes(),
            "regions": regions,
            "descriptors": blocks,
            "rounds": rounds,
            "peer": peer,
            "memory": here.to_string(),
            "peer_memory": there.to_string(),
            "gpu": gpu,
            "variables": variables,
            "debug_build": cfg!(debug_assertions),
        });
        let table = Self { format, run, rows: Vec::new(), left_out: BTreeMap::new() };
        if format == Format::Json {
            return Ok(table);
        }
        let rank = if shape.ranks > 1 { format!(" of one rank in {}", shape.ranks) } else { String::new() };
        let (model, bytes) = (shape.model.title(), size(shape.bytes()));
        line(&format!("{model} KV cache{rank}, {tokens} tokens: {bytes} in {regions} regions"))?;
        let mut sizes = vec![size(shape.block_bytes(0) as u64), size(shape.block_bytes(1) as u64)];
        sizes.dedup();
        let (sizes, ends) =
            (sizes.join(" and "), peer.map_or("two processes".into(), |peer| format!("with {peer}")));
        let rounds = if rounds == 1 { "one round".into() } else { format!("median of {rounds} rounds") };
        line(&format!("{blocks} scattered blocks of {sizes}, one TransferSync, {ends}, {rounds}"))?;
        if [here, there] != [Location::Host; 2] {
            let model = gpu.map(|model| format!("; this host's GPU is {model}")).unwrap_or_default();
            line(&format!("In {here} memory here, and {there} memory in the peer{model}"))?;
        }
        if !variables.kept.is_empty() {
            line(&format!("Set in the environment: {}", variables.kept.join(", ")))?;
        }
        if !variables.ignored.is_empty() {
            line(&format!("Ignored in the environment: {}", variables.ignored.join(", ")))?;
        }
        if cfg!(debug_assertions) {
            line("This is a debug build: use `cargo run --release` for real figures")?;
        }
        Ok(table)
    }

    pub fn add(&mut self, row: &Measurement) -> Result<()> {
        let rate = row.cache_bytes as f64 / row.cache_median.as_secs_f64() / 1e9;
        self.rows.push(json!({
            "link": row.link,
            "op": row.op,
            "bytes_per_second": (rate * 1e9) as u64,
            "cache_seconds": row.cache_median.as_secs_f64(),
            "small_median_seconds": row.probe_median.as_secs_f64(),
            "small_p99_seconds": row.probe_p99.as_secs_f64(),
        }));
        if self.format == Format::Json {
            return Ok(());
        } else if self.rows.len() == 1 {
            line("")?;
            columns(["link", "op", "GB/s", "whole cache", "4 KiB median", "4 KiB p99"])?;
        }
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
        self.left_out.insert(link.to_string(), printable(&why.message));
    }

    pub fn conclude(mut self, limit: Option<Limit>) -> Result<()> {
        if self.format == Format::Json {
            (self.run["rows"], self.run["left_out"]) = (self.rows.into(), json!(self.left_out));
            self.run["limit"] = json!(limit);
            return output::json(&self.run);
        }
        line("")?;
        if let Some(Limit { bytes, to_host, from_host, within_gpu }) = limit {
            let [to, from, within] = [to_host, from_host, within_gpu].map(|rate| rate as f64 / 1e9);
            line(&format!(
                "One cuMemcpy of {}, in GB/s: {to:.2} to pinned memory, {from:.2} from it, {within:.2} within the GPU.",
                size(bytes)
            ))?;
        }
        if !self.rows.is_empty() {
            line("Every byte was checked after every round.")?;
        }
        self.left_out.iter().try_for_each(|(link, why)| line(&format!("No {link}: {why}")))
    }
}

fn columns([link, op, rate, whole, median, p99]: [&str; 6]) -> Result<()> {
    line(&format!("{link:<6}{op:<6}{rate:>7}{whole:>14}{median:>15}{p99:>12}"))
}
