//! What a selftest prints: a short table with the misses under it, or everything as JSON.

use serde::Serialize;
use serde_json::Value;

use super::inventory::Inventory;
use super::row::{Check, Outcome, Row};
use crate::base::error::printable;
use crate::tool::failure::Failure;
use crate::tool::finding::{Finding, Level};
use crate::tool::output::{self, count};

/// More pairs of NICs than this, beside namesakes, share lines.
const OTHER_PAIRS_SHOWN: usize = 4;

#[derive(Serialize)]
pub struct Report<'run> {
    pub ok: bool,
    pub seconds: f64,
    pub here: &'run Inventory,
    /// `None` on one host.
    pub there: Option<&'run Inventory>,
    pub rows: &'run [Row],
    pub findings: Vec<Finding>,
    /// Why the run was cut short.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
}

/// The misses of one check that have one fix make one finding.
pub fn misses(rows: &[Row]) -> Vec<Finding> {
    let mut groups: Vec<(Finding, usize)> = Vec::new();
    for (row, (check, outcome)) in
        rows.iter().flat_map(|row| row.checks.iter().map(move |entry| (row, entry)))
    {
        let Outcome::Miss { found, fix } = outcome else { continue };
        match groups
            .iter_mut()
            .find(|(first, _)| first.subject == check.name() && first.fix.as_ref() == Some(fix))
        {
            Some((_, others)) => *others += 1,
            None => groups
                .push((Finding::new(Level::Fail, check.name(), format!("{}: {found}", row.name()), fix), 0)),
        }
    }
    let with_others = |(mut first, others): (Finding, usize)| {
        if others > 0 {
            first.found +=
                &format!(". So {} {}", if others == 1 { "does" } else { "do" }, count(others, "other row"));
        }
        first
    };
    groups.into_iter().map(with_others).collect()
}

/// The library's sentences give addresses and keys in hexadecimal. A byte's value may stay.
pub fn without_addresses(text: &str) -> String {
    let mut parts = text.split("0x");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        if part.len() - rest.len() > 2 { text + "(hidden)" + rest } else { text + "0x" + part }
    })
}

fn scrub(value: &mut Value) {
    match value {
        Value::String(text) => *text = without_addresses(text),
        Value::Array(items) => items.iter_mut().for_each(scrub),
        Value::Object(fields) => fields.values_mut().for_each(scrub),
        _ => {}
    }
}

/// The worst of `rows` in each column.
fn line(path: String, rows: &[&Row]) -> Vec<String> {
    let lowest = |figure: &dyn Fn(&Row) -> Option<f64>| {
        rows.iter().filter_map(|row| figure(row)).min_by(f64::total_cmp)
    };
    let result = |check: Check| {
        let outcomes = Vec::from_iter(rows.iter().filter_map(|row| row.checks.get(&check)));
        match outcomes.iter().any(|outcome| matches!(outcome, Outcome::Miss { .. })) {
            true => "MISS",
            false if outcomes.len() < rows.len() => "-",
            false => "ok",
        }
    };
    let gbps = |figure: Option<f64>| {
        figure.map_or("-".into(), |gbps| format!("{gbps:.*}", if gbps < 10.0 { 2 } else { 0 }))
    };
    let share =
        lowest(&|row| Some(row.lower_gbps()? / row.port_gbps?)).map(|share| format!("{:.0}%", 100.0 * share));
    let rate = match (share, [result(Check::Connect), result(Check::Rate)].contains(&"MISS")) {
        (Some(share), true) => format!("MISS {share}"),
        (None, true) => "MISS".into(),
        (share, false) => share.unwrap_or("-".into()),
    };
    let figures = [
        path,
        rows[0].memory(),
        gbps(lowest(&|row| row.read_gbps)),
        gbps(lowest(&|row| row.write_gbps)),
        rate,
    ];
    figures
        .into_iter()
        .chain(Check::PROMISES.map(|check| result(check).into()))
        .map(|cell| printable(&cell))
        .collect()
}

fn table(rows: &[Row]) -> Vec<String> {
    let is_other = |row: &&Row| !row.has_gpu() && row.nics().is_some_and(|(here, there)| here != there);
    let (mut others, mut shown): (Vec<_>, Vec<_>) =
        rows.iter().filter(|row| !row.is_apart()).partition(is_other);
    if others.len() <= OTHER_PAIRS_SHOWN {
        shown = rows.iter().filter(|row| !row.is_apart()).collect();
        others.clear();
    }
    let heads =
        ["path", "memory", "read", "write", "of port"].into_iter().chain(Check::PROMISES.map(Check::name));
    let mut lines = vec![heads.map(String::from).collect()];
    lines.extend(shown.into_iter().map(|row| line(row.path(), &[row])));
    let (bad, good): (Vec<_>, Vec<_>) = others.into_iter().partition(|row| row.has_miss());
    lines.extend(
        [good, bad]
            .iter()
            .filter(|rows| !rows.is_empty())
            .map(|rows| line(count(rows.len(), "other pair"), rows)),
    );
    output::table(&lines, 2)
}

impl Report<'_> {
    pub fn json(&self) -> Value {
        let mut report = serde_json::to_value(self).expect("a report has only string keys");
        scrub(&mut report);
        report
    }

    pub fn lines(&self) -> Vec<String> {
        let describe = |(whose, host): (&str, &Inventory)| {
            let (nics, gpus) = (count(host.nics.len(), "RDMA NIC"), count(host.cuda.gpus.len(), "GPU"));
            printable(&format!("{whose} has Weir {}, {nics} and {gpus}.", host.weir))
        };
        let hosts = [("This host", self.here)].into_iter().chain(self.there.map(|there| ("The peer", there)));
        let mut lines = Vec::from_iter(hosts.map(describe));
        lines.push("Rates are in Gb/s. The last five columns are the five promises.\n".into());
        lines.extend(table(self.rows).into_iter().chain([String::new()]));
        lines.extend(self.findings.iter().flat_map(Finding::lines).map(|line| without_addresses(&line)));
        lines
    }
}
