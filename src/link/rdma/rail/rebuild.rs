//! Replacing a completion queue that has failed, and with it every queue pair of the rail.

use std::time::{Duration, Instant};

use super::Rail;
use crate::base::counters::Counter;
use crate::base::error::{Error, Result, error};
use crate::flow::PathId;
use crate::link::worker::Pace;

/// Between attempts, while the device gives no new queue.
const REBUILD_PAUSE: Duration = Duration::from_millis(100);

impl Rail {
    /// Stops all use of the completion queue. The next turn rebuilds it.
    pub(super) fn lose_queue(&mut self, why: Error) {
        if self.is_sound() {
            self.counters.add(Counter::RdmaCqErrors, 1);
            log::error!("{why}; rebuilding the queue and its queue pairs. Please report it");
            self.queue_failure = Some(error!(Device, "{why}, and its posted work was lost; submit it again"));
        }
    }

    /// Completions may have been lost, so posted work fails from our own records. Queued work goes on.
    pub(super) fn rebuild(&mut self, now: Instant) -> Pace {
        let lanes: Vec<PathId> = self.attempts.values().copied().collect();
        self.close(now, &lanes);
        let Err(why) = self.replace_queue() else {
            self.queue_failure = None;
            self.reopen(&lanes);
            return Pace::Moved;
        };
        if self.queue_failure.replace(why.clone()).as_ref() != Some(&why) {
            log::error!("{why}; this NIC's transfers fail until its completion queue can be rebuilt");
        }
        self.bury(now, &why);
        self.pool.drop_claims();
        self.events_due = None;
        Pace::Asleep(Some(REBUILD_PAUSE))
    }

    fn replace_queue(&mut self) -> Result<()> {
        self.cq.rebuild()?;
        let (name, granted, needed) = (&self.nic.info().name, self.cq.depth(), self.queue_depth);
        if granted < needed {
            return Err(error!(Device, "{name} now grants a completion queue of {granted}, not {needed}"));
        }
        // A new queue that fails at once would be rebuilt again without pause.
        self.cq.poll(&mut Vec::new()).and_then(|()| self.cq.arm())
    }
}
