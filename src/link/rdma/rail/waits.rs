//! How long a path may stay silent.

use std::time::{Duration, Instant};

use super::endpoint::{Endpoint, Failure};
use super::health::Health;
use crate::link::rdma::nic::NicInfo;

/// From a path's last answer until its probe.
const QUIET: Duration = Duration::from_millis(4);
/// For that probe's answer: what a switch takes at `FAST_GBPS` to empty a buffer of 32 MB.
const PATIENCE: Duration = Duration::from_millis(10);
/// Below this, both grow as the port's rate falls.
const FAST_GBPS: f64 = 25.0;
/// A software NIC does not serve its queue pairs in turn, and its port's rate says nothing.
const SOFTWARE_PATIENCE: Duration = Duration::from_secs(2);
/// So many of the path's round trips are waited for, if that is longer.
const ROUND_TRIPS: u32 = 4;
/// For a probe of a path that is down. Nothing waits for it, and it may find out that the round trip is long.
const PATIENCE_WHILE_DOWN: Duration = Duration::from_millis(400);
/// For one queue pair of a path that answers. By then a ConnectX has sent a lost packet again.
const STUCK: Duration = Duration::from_millis(500);
/// Where no probe can tell, a queue pair is taken to get at least one part in so many of its port.
const PORT_PARTS: f64 = 4096.0;

/// The waits that suit one NIC.
#[derive(Clone, Copy)]
pub struct Waits {
    pub quiet: Duration,
    patience: Duration,
    least_bytes_per_second: f64,
    /// Of a path whose work has another way. It leaves that work time before its deadline.
    longest: Duration,
}

/// What is due for an endpoint unless it is answered first.
pub enum Step {
    Probe,
    Fail(Failure),
}

impl Waits {
    pub fn new(nic: &NicInfo, timeout: Duration) -> Self {
        let speed_gbps = nic.speed_gbps.max(0.01);
        let slowness = (FAST_GBPS / speed_gbps).max(1.0);
        let longest = Duration::from_secs(2).max(timeout / 4).min(timeout / 2);
        Self {
            quiet: QUIET.mul_f64(slowness).min(longest / 2),
            patience: if nic.is_software { SOFTWARE_PATIENCE } else { PATIENCE.mul_f64(slowness) },
            least_bytes_per_second: speed_gbps * 1e9 / 8.0 / PORT_PARTS,
            longest,
        }
    }

    /// The first thing that is due, and when.
    pub fn next(self, endpoint: &Endpoint, health: &Health, may_go_down: bool) -> Option<(Instant, Step)> {
        let oldest = || {
            let time_for = |bytes| Duration::from_secs_f64(bytes as f64 / self.least_bytes_per_second);
            endpoint
                .qps
                .iter()
                .filter_map(move |qp| Some((qp.heard_at, time_for(qp.chains.front()?.burst.bytes()))))
        };
        let bounded = |wait: Duration| if may_go_down { wait.min(self.longest) } else { wait };
        // Data has been answered since, so the path works, and the probe's packet may only have been dropped.
        let lost_probe = endpoint.probe.as_ref().filter(|probe| probe.at < endpoint.answered_at);
        // The path has lost its other way since. The probe's credit would be held until the NIC gives up.
        let unwatched =
            endpoint.probe.as_ref().filter(|_| !may_go_down).map(|probe| (probe.at, self.patience));
        let probe = lost_probe.map(|probe| (probe.at, Duration::ZERO)).or(unwatched);
        // It doubles, so that a path that is only slow gets through in the end.
        let stuck = oldest().chain(probe).map(|(since, time)| {
            let wait = bounded((STUCK + time) * (1 << health.failures.min(6)));
            (since + wait, Step::Fail(Failure::Stuck(wait)))
        });
        let least = if health.is_down() { PATIENCE_WHILE_DOWN } else { Duration::ZERO };
        let patience = self.patience.max(ROUND_TRIPS * health.round_trip()).max(least);
        let unprobed = oldest().map(|oldest| self.quiet + patience + oldest.1).min();
        let silent = match endpoint.probe.as_ref().filter(|_| lost_probe.is_none()) {
            Some(probe) => Some((probe.at, patience)),
            None => unprobed.map(|wait| (endpoint.answered_at, wait)),
        }
        .map(|(since, wait)| (since + bounded(wait), Step::Fail(Failure::Silent(bounded(wait)))));
        let probe = (unprobed.is_some() && endpoint.probe.is_none() && !health.wants_probe)
            .then_some((endpoint.answered_at + self.quiet, Step::Probe));
        probe.into_iter().chain(silent).filter(|_| may_go_down).chain(stuck).min_by_key(|step| step.0)
    }
}
