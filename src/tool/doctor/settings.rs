//! The environment: bad values, misspelt names, and variables that do not do what they seem to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::UdpSocket;

use std::path::Path;

use crate::base::settings::{Settings, adxl_vendor};
use crate::link::rdma::discover::read_topology;

use super::{access, pods};
use crate::tool::environment;
use crate::tool::finding::{Finding, Level};

const SUBJECT: &str = "settings";
const MANUAL: &str = include_str!("../../../docs/settings.md");

fn value(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Also gives the variables that keep an engine from starting.
pub fn check() -> (Vec<Finding>, Vec<String>) {
    let (set, mut findings, mut bad) = (environment::names(), Vec::new(), Vec::<String>::new());
    // These are not always looked up.
    let known = RefCell::new(BTreeSet::from(
        ["WEIR_ADXL_VENDOR", "WEIR_PYTHON", "NCCL_IB_GID_INDEX"].map(String::from),
    ));
    let _ = Settings::from_source(&|name| {
        known.borrow_mut().insert(name.into());
        None
    });
    // The library stops at the first bad value, so each is left out in turn.
    let settings = loop {
        let asked = RefCell::new(Vec::new());
        let lookup = |name: &str| {
            let found = value(name).filter(|_| !bad.iter().any(|bad| bad == name));
            asked.borrow_mut().extend(found.as_ref().map(|_| name.to_owned()));
            found
        };
        let why = match Settings::from_source(&lookup) {
            Ok(settings) => break settings,
            Err(why) => why,
        };
        findings.push(Finding::from_error(Level::Fail, SUBJECT, why.message(), "mend it, or unset it"));
        let asked = asked.take();
        let culprit = asked.iter().rfind(|name| why.message().contains(*name)).or(asked.last());
        bad.push(culprit.expect("the defaults are good").clone());
    };
    let known = known.take();
    let mut odd =
        Vec::from_iter(settings.passed_over.iter().map(|value| (value.variable, value.sentence.clone())));
    let topology = settings.rdma.topology_file.as_deref().map(read_topology);
    odd.extend(topology.and_then(Result::err).map(|why| ("MC_CUSTOM_TOPO_JSON", why.to_string())));
    findings
        .extend(odd.iter().map(|(_, sentence)| {
            Finding::from_error(Level::Warn, SUBJECT, sentence, "mend it, or unset it")
        }));
    let is_good = |name: &String| !bad.contains(name) && odd.iter().all(|(variable, _)| variable != name);
    findings
        .extend(set.iter().filter(|name| !known.contains(*name)).filter_map(|name| unknown(name, &known)));
    findings.extend(pitfalls(&settings));
    let good =
        Vec::from_iter(set.iter().filter(|name| known.contains(*name) && is_good(name)).map(String::as_str));
    if !good.is_empty() {
        findings.insert(0, Finding::ok(SUBJECT, format!("read: {}", good.join(", "))));
    } else if findings.is_empty() {
        findings.push(Finding::ok(SUBJECT, "all at their defaults"));
    }
    findings.extend(access::check(&settings));
    findings.extend(pods::check(&settings));
    (findings, bad)
}

/// Why one of Mooncake's variables does nothing, from the manual's table of them.
fn why_no_effect(name: &str) -> Option<&'static str> {
    let (_, table) = MANUAL.split_once("that have no effect")?;
    let mut rows = table.lines().filter_map(|row| row.trim_matches('|').split_once('|'));
    rows.find(|(names, _)| names.contains(&format!("`{name}`"))).map(|(_, why)| why.trim())
}

/// `[text](target)` becomes `text`.
fn without_links(markdown: &str) -> String {
    let mut parts = markdown.split("](");
    let first = parts.next().unwrap_or_default().to_owned();
    parts
        .fold(first, |text, part| text + part.split_once(')').map_or(part, |(_, rest)| rest))
        .replace('[', "")
}

fn unknown(name: &str, known: &BTreeSet<String>) -> Option<Finding> {
    if let Some(why) = why_no_effect(name) {
        return Some(Finding::new(
            Level::Note,
            SUBJECT,
            format!("{name} has no effect. {}", without_links(why)),
            "unset it",
        ));
    }
    let found = format!("Weir reads no {name}");
    match known.iter().min_by_key(|known| distance(name, known)).filter(|known| distance(name, known) <= 2) {
        Some(near) => {
            Some(Finding::new(Level::Warn, SUBJECT, found, format!("rename it to {near}, if that was meant")))
        }
        // Mooncake Store has many variables of its own.
        None if name.starts_with("MC_") => None,
        None => {
            Some(Finding::new(Level::Warn, SUBJECT, found, "unset it; docs/settings.md lists the variables"))
        }
    }
}

/// In characters added, dropped or replaced.
fn distance(one: &str, other: &str) -> usize {
    let mut row: Vec<usize> = (0..=other.len()).collect();
    for letter in one.bytes() {
        let mut diagonal = row[0];
        row[0] += 1;
        for (place, wanted) in other.bytes().enumerate() {
            let best = (diagonal + usize::from(letter != wanted)).min(row[place].min(row[place + 1]) + 1);
            diagonal = std::mem::replace(&mut row[place + 1], best);
        }
    }
    row[other.len()]
}

fn pitfalls(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |level, found: String, fix: &str| findings.push(Finding::new(level, SUBJECT, found, fix));
    let is_off =
        |text: &String| ["", "0", "off", "no", "false"].contains(&text.trim().to_lowercase().as_str());
    for name in
        ["MC_FORCE_TCP", "MC_FORCE_HCA", "MC_DISABLE_METACACHE", "MC_LEGACY_RPC_PORT_BINDING", "MC_USE_IPV6"]
    {
        if let Some(text) = value(name).filter(is_off) {
            add(
                Level::Warn,
                format!("{name} is {text:?}, but any value turns it on"),
                "unset it to turn it off",
            );
        }
    }
    if let Some(text) =
        value("MC_TE_METRIC").filter(|text| settings.metrics_log_interval.is_none() && !is_off(text))
    {
        add(Level::Warn, format!("MC_TE_METRIC is {text:?}, which means off"), "set it to 1 to log metrics");
    }
    if let Some(address) = settings.bind.filter(|&address| UdpSocket::bind((address, 0)).is_err()) {
        add(
            Level::Fail,
            format!("WEIR_BIND is {address}, which this host does not have"),
            "choose from `ip address`, or unset it",
        );
    }
    if let Some(path) =
        adxl_vendor().filter(|path| !Path::new(path).is_absolute() || !Path::new(path).is_file())
    {
        add(
            Level::Fail,
            format!("WEIR_ADXL_VENDOR is {path:?}"),
            "give the absolute path of CANN's libllm_datadist.so",
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_says_why_a_variable_does_nothing() {
        assert!(why_no_effect("MC_RETRY_CNT").unwrap().contains("the one deadline"));
        assert_eq!(why_no_effect("MC_TRANSFER_TIMEOUT"), None);
        assert_eq!(without_links("at its [limit](api.md#x), and (so) on"), "at its limit, and (so) on");
    }
}
