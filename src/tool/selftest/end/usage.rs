//! What this process holds and spends. A GPU's driver keeps threads and files of its own, which do not count.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::timing::until;
use crate::tool::failure::{Result, failure};
use crate::tool::kernel::read;
use crate::tool::selftest::messages::PROMPT;

/// Of one core. A thread that spins takes many times this, even on a busy host.
const IDLE_SHARE_MAX: f64 = 0.05;
const NAMES: [&str; 3] = ["threads", "file descriptors", "KiB of locked memory"];

/// In the order of `NAMES`.
pub struct Holdings([u64; 3]);

fn count(folder: &str, counts: impl Fn(PathBuf) -> bool) -> u64 {
    fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| counts(entry.path())).count() as u64
}

impl Holdings {
    pub fn now() -> Self {
        let is_weirs = |task: PathBuf| read(task.join("comm")).is_some_and(|name| name.starts_with("weir-"));
        let is_no_gpus =
            |fd| fs::read_link(fd).is_ok_and(|file| !file.to_string_lossy().starts_with("/dev/nvidia"));
        let status = read("/proc/self/status").unwrap_or_default();
        let locked = status.lines().filter(|line| line.starts_with("VmPin:") || line.starts_with("VmLck:"));
        let locked = locked.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum();
        Self([count("/proc/self/task", is_weirs), count("/proc/self/fd", is_no_gpus), locked])
    }

    pub fn await_return(&self) -> Result<()> {
        let mut kept = Vec::new();
        until(2 * PROMPT, || {
            let more =
                NAMES.iter().zip(Self::now().0.into_iter().zip(self.0)).filter(|(_, (now, then))| now > then);
            kept = more.map(|(name, (now, then))| format!("{} more {name}", now - then)).collect();
            Ok(kept.is_empty())
        })?
        .then_some(())
        .ok_or_else(|| failure!(Failed, "with its engine destroyed, the process has {}", kept.join(" and ")))
    }
}

fn cpu_seconds() -> f64 {
    let spent = getrusage(UsageWho::RUSAGE_SELF).map(|usage| usage.user_time() + usage.system_time());
    spent.map_or(0.0, |time| time.num_microseconds() as f64 / 1e6)
}

/// One quiet `span` is enough, because the engine may still be clearing up after the last check.
pub fn check_idle(span: Duration) -> Result<()> {
    let mut share = 0.0;
    until(2 * PROMPT, || {
        let (began, before) = (Instant::now(), cpu_seconds());
        std::thread::sleep(span);
        share = (cpu_seconds() - before) / began.elapsed().as_secs_f64();
        Ok(share <= IDLE_SHARE_MAX)
    })?
    .then_some(())
    .ok_or_else(|| failure!(Failed, "an idle engine uses {:.0}% of a core", 100.0 * share))
}
