//! The engine's figures: as a report, as each NIC's load, and in the log for `MC_TE_METRIC`.

use std::fmt::Write;
use std::time::{Duration, Instant};

use super::context::Context;
use crate::base::metrics::{Figures, LinkKind, Report};
use crate::base::runtime::sleep;

pub struct NicLoad {
    pub name: String,
    pub bytes_in_flight: u64,
    /// As in Mooncake, the port's speed until there is a measurement.
    pub bytes_per_second: f64,
}

/// Takes no lock that a transfer needs, so it answers while a link is stuck.
pub fn report(context: &Context) -> Report {
    Report {
        engine: context.own.name.clone(),
        uptime_seconds: context.started.elapsed().as_secs_f64(),
        metrics_port: context.notes.metrics_port.get().copied(),
        ..Report::of(&context.counters)
    }
}

pub fn nic_loads(context: &Context) -> Vec<NicLoad> {
    let nics = context.rdma().into_iter().flat_map(|rdma| rdma.listing().1);
    nics.map(|(_, nic)| {
        let meter = &context.counters.metrics().link_metrics(Some(LinkKind::Rdma), Some(&nic.name)).meter;
        NicLoad {
            name: nic.name.clone(),
            bytes_in_flight: meter.bytes_in_flight(),
            bytes_per_second: meter.bytes_per_second().map_or(nic.speed_gbps * 1e9 / 8.0, |rate| rate as f64),
        }
    })
    .collect()
}

pub fn start_log(context: &Context) {
    let Some(interval) = context.settings.metrics_log_interval else { return };
    let counters = context.counters.clone();
    let (mut before, mut since) = (Report::of_links(&counters), Instant::now());
    context.runtime.spawn(async move {
        loop {
            sleep(interval).await;
            let (report, now) = (Report::of_links(&counters), Instant::now());
            summarise(&before, &report, now - since).inspect(|line| log::info!("{line}"));
            (before, since) = (report, now);
        }
    });
}

/// Starts as Mooncake's line does, which is what people search their logs for. `None` if nothing happened.
fn summarise(before: &Report, after: &Report, time: Duration) -> Option<String> {
    let rate = |bytes: u64| bytes as f64 / time.as_secs_f64() / f64::from(1 << 20);
    let (mut links, mut moved) = (String::new(), 0);
    for (link, figures) in &after.links {
        let change = figures.since(before.links.get(link).unwrap_or(&Figures::default()));
        let own_bytes = change.read_bytes + change.write_bytes;
        if own_bytes + change.served_bytes + change.failed() + change.credits_in_use == 0 {
            continue;
        }
        moved += own_bytes;
        let _ = write!(links, " | {link}: {:.2} MB/s, {} transfers", rate(own_bytes), change.latency.count());
        for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
            let seconds = change.latency.quantile(share, &after.latency_bounds_seconds);
            seconds.inspect(|seconds| _ = write!(links, ", {name} {:.0}us", seconds * 1e6));
        }
        let _ = write!(
            links,
            ", {} credits in use, {:.3}s waiting for credit",
            change.credits_in_use, change.credit_wait_seconds
        );
        if change.served_bytes > 0 {
            let _ = write!(links, ", served {:.2} MB/s", rate(change.served_bytes));
        }
        change.failures.iter().for_each(|(cause, count)| _ = write!(links, ", {count} failed ({cause})"));
    }
    let seconds = time.as_secs();
    (!links.is_empty()).then(|| {
        format!(
            "[Metrics] Transfer Engine Stats (over last {seconds}s): Throughput: {:.2} MB/s{links}",
            rate(moved)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::counters::Counters;
    use crate::base::error::ErrorKind;

    #[test]
    fn the_log_line_has_only_what_happened_since_the_last() {
        let counters = Counters::default();
        let meter = &counters.metrics().link_metrics(Some(LinkKind::Tcp), None).meter;
        meter.count_moved(true, 1 << 30);
        meter.count_failures(ErrorKind::Refused, 9);
        let (before, time) = (Report::of_links(&counters), Duration::from_secs(2));
        assert_eq!(summarise(&before, &before, time), None);
        meter.count_moved(false, 5 << 20);
        meter.count_transfer(Duration::from_micros(100));
        meter.count_failures(ErrorKind::Timeout, 3);
        assert_eq!(
            summarise(&before, &Report::of_links(&counters), time).unwrap(),
            "[Metrics] Transfer Engine Stats (over last 2s): Throughput: 2.50 MB/s | tcp: 2.50 MB/s, 1 transfers, \
             p50 96us, p99 127us, 0 credits in use, 0.000s waiting for credit, 3 failed (timeout)"
        );
    }
}
