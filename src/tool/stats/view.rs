//! One screen of `weir stats`, from two reports.

use std::cmp::Reverse;

use crate::base::counters::is_gauge;
use crate::base::error::printable;
use crate::base::metrics::{Figures, PeerReport, PeerState, Report};

use crate::tool::output::{age, count, size, table};

const HEADINGS: [&str; 14] = [
    "",
    "link",
    "state",
    "read MB/s",
    "write",
    "served",
    "xfers/s",
    "p50",
    "p99",
    "credits",
    "peak",
    "waited",
    "moved",
    "failed",
];

struct Row<'a> {
    name: &'a str,
    link: &'a str,
    /// Empty unless it is a peer's.
    state: &'a str,
    total: &'a Figures,
    change: Figures,
    was_busy: bool,
}

fn moved_bytes(figures: &Figures) -> u64 {
    figures.read_bytes.saturating_add(figures.write_bytes).saturating_add(figures.served_bytes)
}

impl<'a> Row<'a> {
    fn new(name: &'a str, link: &'a str, total: &'a Figures, earlier: Option<&Figures>) -> Self {
        let was_busy = earlier.is_some_and(|earlier| earlier.credits_in_use > 0);
        Self {
            name,
            link,
            state: "",
            total,
            was_busy,
            change: total.since(earlier.unwrap_or(&Figures::default())),
        }
    }

    fn is_in_trouble(&self) -> bool {
        self.is_stalled() || self.change.failed() > 0 || self.state == PeerState::Lost.name()
    }

    fn is_stalled(&self) -> bool {
        self.was_busy
            && self.total.credits_in_use > 0
            && self.change.read_bytes == 0
            && self.change.write_bytes == 0
    }

    fn was_used(&self) -> bool {
        self.total.credits_high_water > 0 || self.total.served_bytes > 0 || !self.total.failures.is_empty()
    }

    fn cells(&self, seconds: f64, bounds: &[f64]) -> Vec<String> {
        let Self { total, change, .. } = self;
        let shown = |value: f64, text: String| if value > 0.0 { text } else { "-".into() };
        let rate = |amount: f64| {
            shown(amount, format!("{:.*}", usize::from(amount < 100.0 * seconds), amount / seconds))
        };
        let latency = |share| change.latency.quantile(share, bounds).map_or("-".into(), short_time);
        vec![
            printable(self.name),
            printable(self.link),
            printable(self.state),
            rate(change.read_bytes as f64 / 1e6),
            rate(change.write_bytes as f64 / 1e6),
            rate(change.served_bytes as f64 / 1e6),
            rate(change.latency.count() as f64),
            latency(0.5),
            latency(0.99),
            total.credits_in_use.to_string(),
            total.credits_high_water.to_string(),
            // Each path, NIC and peer adds its own wait.
            shown(
                change.credit_wait_seconds,
                format!("{:.0}%", 100.0 * (change.credit_wait_seconds / seconds).min(1.0)),
            ),
            size(moved_bytes(total)),
            total.failed().to_string(),
        ]
    }
}

/// A bucket spans a factor of two, so more digits would mislead.
fn short_time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.0} s"),
        1e-3.. => format!("{:.0} ms", seconds * 1e3),
        _ => format!("{:.0} us", seconds * 1e6),
    }
}

pub fn draw(before: &Report, after: &Report, peers_max: usize) -> Vec<String> {
    let restarted = Report::default();
    let before = if after.uptime_seconds > before.uptime_seconds { before } else { &restarted };
    let seconds = after.uptime_seconds - before.uptime_seconds;
    let links = after.links.iter().map(|(link, total)| Row::new("all", link, total, before.links.get(link)));
    let nics = after.nics.iter().map(|(name, nic)| {
        Row::new(name, "rdma", &nic.figures, before.nics.get(name).map(|nic| &nic.figures))
    });
    let (mut peers, nothing) = (Vec::new(), Figures::default());
    for (name, peer) in &after.peers {
        let earlier = |link| before.peers.get(name).and_then(|peer| peer.links.get(link));
        let rows = peer.links.iter().map(|(link, total)| Row::new(name, link, total, earlier(link)));
        // A peer on RDMA also has a TCP connection, for notices.
        let mut rows = Vec::from_iter(rows.filter(|row| {
            row.was_used() || peer.chosen.as_ref().is_none_or(|chosen| chosen.link == row.link)
        }));
        // One that calls over RDMA has a state, but no figures.
        rows.extend(rows.is_empty().then(|| Row::new(name, "-", &nothing, None)));
        peers.extend(rows.into_iter().map(|row| Row { state: &peer.state, ..row }));
    }
    let is_connected = |row: &Row<'_>| row.state == PeerState::Connected.name();
    peers.sort_by_key(|row| Reverse((row.is_in_trouble(), moved_bytes(&row.change), is_connected(row))));
    let hidden = peers.split_off(peers_max.min(peers.len())).len();
    let rows: Vec<_> = links.filter(Row::was_used).chain(nics).chain(peers).collect();

    let (engine, known) = (printable(&after.engine), count(after.peers.len(), "peer"));
    let mut lines =
        vec![format!("{engine}: up {}, {known}; the last {seconds:.1} s", age(after.uptime_seconds))];
    if !rows.is_empty() {
        let cells = rows.iter().map(|row| row.cells(seconds, &after.latency_bounds_seconds));
        lines.push(String::new());
        lines.extend(table(
            &Vec::from_iter([HEADINGS.map(String::from).to_vec()].into_iter().chain(cells)),
            3,
        ));
    }
    lines.extend((hidden > 0).then(|| format!("and {hidden} more; see --top")));
    let notes = Vec::from_iter(
        rows.iter()
            .filter(|row| row.name != "all" || row.link == "none")
            .flat_map(notes_on)
            .chain(unlinked(before, after).take(peers_max))
            .chain(events(after)),
    );
    lines.extend((!notes.is_empty()).then(String::new));
    lines.extend(notes.iter().map(|note| printable(note)));
    lines
}

fn notes_on(row: &Row<'_>) -> impl Iterator<Item = String> + use<> {
    let Row { name, link, total, .. } = row;
    let stall = format!("{name} on {link}: nothing moved, with {} bytes in flight", total.bytes_in_flight);
    let causes = Vec::from_iter(total.failures.iter().map(|(cause, count)| format!("{count} {cause}")));
    let failures = (!causes.is_empty()).then(|| format!("{name} on {link} failed: {}", causes.join(", ")));
    row.is_stalled().then_some(stall).into_iter().chain(failures)
}

/// The peers whose work has waited throughout with none in flight. Their rows, if any, would look idle.
fn unlinked<'a>(before: &'a Report, after: &'a Report) -> impl Iterator<Item = String> + 'a {
    let stuck_at = |peer: &PeerReport| {
        let is_stuck =
            peer.waiting_descriptors > 0 && peer.links.values().all(|link| link.credits_in_use == 0);
        is_stuck.then(|| Vec::from_iter(peer.links.values().map(|link| (link.read_bytes, link.write_bytes))))
    };
    after.peers.iter().filter_map(move |(name, peer)| {
        let waiting = count(peer.waiting_descriptors as usize, "descriptor");
        (stuck_at(before.peers.get(name)?)? == stuck_at(peer)?)
            .then(|| format!("{name}: {waiting} waiting and none in flight; try `weir ping`"))
    })
}

/// The counters that the table does not show, a few on each line.
fn events(report: &Report) -> Vec<String> {
    let is_news = |name: &str| {
        let in_table = [".read_bytes", ".write_bytes", ".served_bytes", ".completed", ".failed"];
        let is_shown = !name.starts_with("device.") && in_table.iter().any(|end| name.ends_with(end));
        !is_shown && (!is_gauge(name) || !name.contains(".credits_"))
    };
    let counters = report.counters.iter().filter(|&(name, &value)| value > 0 && is_news(name));
    let counters = Vec::from_iter(counters.map(|(name, value)| format!("{name} {value}")));
    counters.chunks(4).map(|some| some.join(", ")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(uptime_seconds: f64, peers: &[(&str, u64, u64)]) -> Report {
        let peer = |&(name, read_bytes, credits_in_use): &(&str, u64, u64)| {
            let figures = Figures { read_bytes, credits_in_use, ..Figures::default() };
            (name.into(), PeerReport { links: [("tcp".into(), figures)].into(), ..PeerReport::default() })
        };
        Report { uptime_seconds, peers: peers.iter().map(peer).collect(), ..Report::default() }
    }

    #[test]
    fn a_stalled_peer_comes_before_the_busiest_and_no_name_steers_the_terminal() {
        let before = report(1.0, &[("busy", 1_000_000, 1), ("stuck\x1b[2J", 9, 5)]);
        let after = report(3.0, &[("busy", 9_000_000, 1), ("just begun", 0, 3), ("stuck\x1b[2J", 9, 5)]);
        let lines = draw(&before, &after, 2);
        let starts = |line: usize| Vec::from_iter(lines[line].split_whitespace().take(3));
        assert_eq!([starts(3), starts(4)], [["stuck\\u{1b}[2J", "tcp", "-"], ["busy", "tcp", "4.0"]]);
        assert_eq!(lines[5], "and 1 more; see --top");
        assert!(lines[7].contains("nothing moved") && !lines.concat().contains('\x1b'), "{lines:?}");
    }

    #[test]
    fn work_that_waits_for_a_connection_is_pointed_out() {
        let [before, after] = [(1.0, 5), (2.0, 6)].map(|(uptime, read_bytes)| {
            let mut report = report(uptime, &[("cut off", 9, 0), ("moving", read_bytes, 0)]);
            report.peers.values_mut().for_each(|peer| peer.waiting_descriptors = 3);
            report
        });
        assert_eq!(
            draw(&before, &after, 9)[6..],
            ["cut off: 3 descriptors waiting and none in flight; try `weir ping`"]
        );
    }

    #[test]
    fn rates_start_again_when_the_engine_has() {
        let lines = draw(&report(90.0, &[("a", 50_000_000, 0)]), &report(2.0, &[("a", 6_000_000, 0)]), 9);
        assert_eq!(lines[3].split_whitespace().nth(2), Some("3.0"));
    }
}
