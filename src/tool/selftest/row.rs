//! One pair of places, and what its checks gave.

use std::collections::BTreeMap;

use serde::Serialize;

use super::messages::{Counters, Place};
use crate::tool::finding::{Finding, Level};
use crate::tool::link::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Connect,
    Rate,
    Overflow,
    Fence,
    Final,
    Isolation,
    Guest,
}

impl Check {
    pub const PROMISES: [Self; 5] = [Self::Overflow, Self::Fence, Self::Final, Self::Isolation, Self::Guest];

    pub fn name(self) -> &'static str {
        ["connect", "rate", "overflow", "fence", "final", "isolation", "guest"][self as usize]
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case", tag = "result")]
pub enum Outcome {
    Pass,
    Miss {
        found: String,
        fix: String,
    },
    /// The two NICs do not reach each other, which may be as the fabric is built.
    Apart {
        found: String,
    },
}

#[derive(Clone, Default, Serialize)]
pub struct Side {
    #[serde(flatten)]
    pub place: Place,
    /// `None` for host memory, and where no byte has moved.
    pub is_staged: Option<bool>,
    /// Those that are not 0.
    pub counters: Counters,
}

#[derive(Clone, Serialize)]
pub struct Row {
    pub link: Link,
    /// The initiator's.
    pub here: Side,
    pub there: Side,
    /// The lower of the two ports' rates, if they are hardware.
    pub port_gbps: Option<f64>,
    pub read_gbps: Option<f64>,
    pub write_gbps: Option<f64>,
    /// A check that is absent did not run.
    pub checks: BTreeMap<Check, Outcome>,
}

impl Outcome {
    /// Takes the fix from the sentence, if that has one.
    pub fn miss(sentence: &str, other_fix: &str) -> Self {
        let Finding { found, fix, .. } = Finding::from_error(Level::Fail, "", sentence, other_fix);
        Self::Miss { found, fix: fix.unwrap_or_default() }
    }
}

impl Row {
    pub fn new(link: Link, here: Place, there: Place) -> Self {
        let [here, there] = [here, there].map(|place| Side { place, ..Side::default() });
        Self {
            link,
            here,
            there,
            port_gbps: None,
            read_gbps: None,
            write_gbps: None,
            checks: BTreeMap::new(),
        }
    }

    /// If it has one on each side.
    pub fn nics(&self) -> Option<(&str, &str)> {
        match (&self.here.place.nics[..], &self.there.place.nics[..]) {
            ([here], [there]) => Some((here, there)),
            _ => None,
        }
    }

    pub fn has_gpu(&self) -> bool {
        self.here.place.gpu.or(self.there.place.gpu).is_some()
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.checks.get(&Check::Connect), Some(Outcome::Pass))
    }

    pub fn is_apart(&self) -> bool {
        matches!(self.checks.get(&Check::Connect), Some(Outcome::Apart { .. }))
    }

    pub fn has_miss(&self) -> bool {
        self.checks.values().any(|outcome| matches!(outcome, Outcome::Miss { .. }))
    }

    /// Of reading and writing.
    pub fn lower_gbps(&self) -> Option<f64> {
        Some(self.read_gbps?.min(self.write_gbps?))
    }

    pub fn path(&self) -> String {
        match self.nics() {
            Some((here, there)) => format!("{here} > {there}"),
            None if self.link == Link::Rdma => "all NICs".into(),
            None => self.link.to_string(),
        }
    }

    pub fn memory(&self) -> String {
        let [here, there] = [&self.here, &self.there].map(|side| {
            let way = side.is_staged.map_or("", |is_staged| if is_staged { " staged" } else { " direct" });
            side.place.gpu.map_or("host".into(), |gpu| format!("cuda:{gpu}{way}"))
        });
        if here == there { here } else { format!("{here} > {there}") }
    }

    pub fn name(&self) -> String {
        if self.has_gpu() { format!("{} ({})", self.path(), self.memory()) } else { self.path() }
    }
}
