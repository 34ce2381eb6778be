//! All of an engine's figures at one moment. As JSON, this is a stable interface: fields are only added.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::counters::{Counter, Counters, NAMES};
use super::{Figures, LATENCY_BOUNDS, LinkKind, latency_bound};

/// The link of work that ended before one was found.
pub const NO_LINK: &str = "none";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub engine: String,
    pub version: String,
    pub uptime_seconds: f64,
    pub metrics_port: Option<u16>,
    /// The upper bound of each latency bucket but the last, which has none.
    pub latency_bounds_seconds: Vec<f64>,
    pub counters: BTreeMap<String, u64>,
    pub links: BTreeMap<String, Figures>,
    pub nics: BTreeMap<String, NicReport>,
    pub peers: BTreeMap<String, PeerReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NicReport {
    /// Lately, while it had work in flight.
    pub bytes_per_second: Option<u64>,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PeerReport {
    /// A `PeerState`'s name.
    #[serde(default)]
    pub state: String,
    /// `None` unless this engine has connected to it.
    pub chosen: Option<Chosen>,
    /// Submitted and yet to move, whether or not there is a link.
    pub waiting_descriptors: u64,
    pub links: BTreeMap<String, Figures>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chosen {
    pub link: String,
    pub stock: bool,
    pub why: String,
}

fn name_of(link: Option<LinkKind>) -> String {
    link.map_or(NO_LINK, LinkKind::name).into()
}

fn served_bytes(counters: &Counters, link: LinkKind) -> u64 {
    counters.get(match link {
        LinkKind::Rdma => Counter::RdmaServedBytes,
        LinkKind::Tcp => Counter::TcpServedBytes,
        LinkKind::Shm => Counter::ShmServedBytes,
        LinkKind::MooncakeTcp => Counter::MooncakeTcpServedBytes,
        LinkKind::Local => return 0,
    })
}

impl Report {
    /// All but the peers, and what only the engine knows.
    pub fn of_links(counters: &Counters) -> Self {
        let named = NAMES.iter().filter_map(|name| name.to_str().ok());
        let mut report = Self {
            version: env!("CARGO_PKG_VERSION").into(),
            latency_bounds_seconds: (0..LATENCY_BOUNDS)
                .map(|bucket| latency_bound(bucket).as_secs_f64())
                .collect(),
            counters: named.filter_map(|name| Some((name.to_owned(), counters.by_name(name)?))).collect(),
            ..Self::default()
        };
        for link_metrics in counters.metrics().links() {
            let figures = link_metrics.meter.read();
            report.links.entry(name_of(link_metrics.link)).or_default().add(&figures);
            let bytes_per_second = link_metrics.meter.bytes_per_second();
            report
                .nics
                .extend(link_metrics.nic.clone().map(|nic| (nic, NicReport { bytes_per_second, figures })));
        }
        for link in LinkKind::ALL {
            let figures =
                report.links.entry(link.name().into()).or_insert_with(|| super::Meter::default().read());
            figures.served_bytes = served_bytes(counters, link);
        }
        report
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report has only string keys")
    }

    pub fn of(counters: &Counters) -> Self {
        let peers = counters.metrics().peers(Instant::now()).into_iter().map(|(name, meters)| {
            let chosen = meters.choice().map(|choice| Chosen {
                link: choice.link.name().into(),
                stock: choice.is_stock,
                why: choice.why,
            });
            let used = meters.used().map(|(link, meter)| (link, meter.read()));
            let telling = used.filter(|(link, figures)| link.is_some() || figures.failed() > 0);
            let links = telling.map(|(link, figures)| (name_of(link), figures)).collect();
            (
                name.to_string(),
                PeerReport {
                    state: meters.state().name().into(),
                    chosen,
                    waiting_descriptors: meters.waiting.load(Relaxed),
                    links,
                },
            )
        });
        Self { peers: peers.collect(), ..Self::of_links(counters) }
    }
}
