//! A report in Prometheus' text format, version 0.0.4.

use std::fmt::Write;

use super::counters::is_gauge;
use super::meter::CAUSES;
use super::{Figures, Report};

/// A set of labels, already written out, and what it stands for.
type Row<'a> = (String, &'a Figures);

struct Text(String);

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Text {
    /// Each sample is what follows the family's name: a suffix, labels and the value.
    fn family(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = String>) {
        let mut samples = samples.into_iter().peekable();
        if samples.peek().is_some() {
            let _ = writeln!(self.0, "# HELP weir_{name} {help}\n# TYPE weir_{name} {kind}");
            samples.for_each(|sample| _ = writeln!(self.0, "weir_{name}{sample}"));
        }
    }

    /// Links, NICs and peers have families of their own, so that a sum counts nothing twice.
    fn scope(&mut self, scope: &str, rows: &[Row<'_>], bounds: &[f64]) {
        let mut family = |name: &str, kind, help, samples: &dyn Fn(&str, &Figures) -> Vec<String>| {
            let samples = rows.iter().flat_map(|(labels, figures)| samples(labels, figures));
            self.family(&format!("{scope}_{name}"), kind, help, samples);
        };
        family(
            "bytes_total",
            "counter",
            "Bytes read from peers, written to them, or served for them.",
            &|labels, row| {
                let ops =
                    [("read", row.read_bytes), ("write", row.write_bytes), ("served", row.served_bytes)];
                ops.map(|(op, bytes)| format!("{{{labels},op=\"{op}\"}} {bytes}")).into()
            },
        );
        family("descriptor_failures_total", "counter", "Descriptors that failed.", &|labels, row| {
            // `increase` misses a series' first failures unless it was there as 0. Peers are too many for that.
            let count = |cause| row.failures.get(cause).or((scope != "peer").then_some(&0));
            let sample = |cause| Some(format!("{{{labels},cause=\"{cause}\"}} {}", count(cause)?));
            CAUSES.into_iter().filter_map(sample).collect()
        });
        family("transfer_duration_seconds", "histogram", "From submit to completion.", &|labels, row| {
            let bounds = bounds.iter().map(f64::to_string).chain(["+Inf".into()]);
            let mut total = 0;
            let mut samples = Vec::from_iter(bounds.zip(&row.latency.counts).map(|(bound, count)| {
                total += count;
                format!("_bucket{{{labels},le=\"{bound}\"}} {total}")
            }));
            samples.push(format!("_sum{{{labels}}} {}", row.latency.sum_seconds));
            samples.push(format!("_count{{{labels}}} {total}"));
            samples
        });
        let mut plain = |name, kind, help, value: fn(&Figures) -> String| {
            family(name, kind, help, &|labels, row| vec![format!("{{{labels}}} {}", value(row))]);
        };
        plain("descriptors_total", "counter", "Descriptors that completed.", |row| {
            row.descriptors.to_string()
        });
        plain("in_flight_bytes", "gauge", "Bytes that hold credits.", |row| row.bytes_in_flight.to_string());
        plain("credits_in_use", "gauge", "Slices in flight.", |row| row.credits_in_use.to_string());
        plain("credits_high_water", "gauge", "The most credits that were in use at once.", |row| {
            row.credits_high_water.to_string()
        });
        plain("credit_wait_seconds_total", "counter", "Time that peers had work and no credit.", |row| {
            row.credit_wait_seconds.to_string()
        });
    }
}

impl Report {
    pub fn to_prometheus(&self) -> String {
        let mut text = Text(String::new());
        let identity = format!("{{{},{}}} 1", label("engine", &self.engine), label("version", &self.version));
        text.family("engine_info", "gauge", "The engine's name and Weir's version.", [identity]);
        text.family("uptime_seconds", "gauge", "The engine's age.", [format!(" {}", self.uptime_seconds)]);
        for (name, value) in &self.counters {
            let (suffix, kind) = if is_gauge(name) { ("", "gauge") } else { ("_total", "counter") };
            let help = format!("What weir_counter gives for {name}.");
            text.family(&(name.replace('.', "_") + suffix), kind, &help, [format!(" {value}")]);
        }
        let bounds = &self.latency_bounds_seconds;
        text.scope(
            "link",
            &Vec::from_iter(self.links.iter().map(|(link, row)| (label("link", link), row))),
            bounds,
        );
        let nics = || self.nics.iter().map(|(name, nic)| (label("nic", name), nic));
        text.scope("nic", &Vec::from_iter(nics().map(|(labels, nic)| (labels, &nic.figures))), bounds);
        let rates =
            nics().filter_map(|(labels, nic)| Some(format!("{{{labels}}} {}", nic.bytes_per_second?)));
        text.family("nic_bytes_per_second", "gauge", "The recent rate while work was in flight.", rates);
        let peers = self.peers.iter().flat_map(|(name, peer)| {
            peer.links
                .iter()
                .map(|(link, row)| (format!("{},{}", label("peer", name), label("link", link)), row))
        });
        text.scope("peer", &Vec::from_iter(peers), bounds);
        let waiting = self
            .peers
            .iter()
            .map(|(name, peer)| format!("{{{}}} {}", label("peer", name), peer.waiting_descriptors));
        text.family(
            "peer_waiting_descriptors",
            "gauge",
            "Descriptors whose bytes have yet to move.",
            waiting,
        );
        let states = self
            .peers
            .iter()
            .map(|(name, peer)| format!("{{{},{}}} 1", label("peer", name), label("state", &peer.state)));
        text.family("peer_state", "gauge", "Whether the peer is connected, and if not, how it went.", states);
        text.0
    }
}
