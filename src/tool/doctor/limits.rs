//! The process's limits on locked memory and open files.

use crate::tool::finding::{Finding, Level};
use crate::tool::kernel::read;
use crate::tool::output::size;

/// Each peer takes a few fds, so Linux's usual 1,024 run out at a few hundred.
const OPEN_FILES_MIN: u64 = 4096;

pub fn check(has_nics: bool) -> [Finding; 2] {
    let [mut locked, mut files] = [libc::rlimit { rlim_cur: 0, rlim_max: 0 }; 2];
    // SAFETY: the results outlive the calls, which cannot fail with these arguments.
    unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut locked);
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut files);
    }
    [locked_memory(locked.rlim_cur, may_lock_freely(), has_nics), open_files(files.rlim_cur)]
}

/// `CAP_IPC_LOCK` lifts the limit, but not from inside a user namespace.
fn may_lock_freely() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = read("/proc/self/status").unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let is_host =
        read("/proc/self/uid_map").is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    is_host && capabilities.is_some_and(|bits| bits & CAP_IPC_LOCK != 0)
}

fn locked_memory(limit: u64, is_lifted: bool, has_nics: bool) -> Finding {
    let (subject, bytes) = ("memlock", size(limit));
    let fix = "`ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, systemd's `LimitMEMLOCK=infinity`, or CAP_IPC_LOCK";
    if limit == libc::RLIM_INFINITY {
        Finding::ok(subject, "locked memory is unlimited")
    } else if is_lifted {
        Finding::ok(subject, format!("CAP_IPC_LOCK lifts the limit of {bytes}"))
    } else if !has_nics {
        Finding::ok(subject, format!("the limit is {bytes}, which only RDMA would run into"))
    } else {
        // No KV cache is smaller than this.
        let level = if limit < 1 << 30 { Level::Fail } else { Level::Warn };
        Finding::new(
            level,
            subject,
            format!("RDMA can pin only {bytes}, and each NIC counts a region again"),
            fix,
        )
    }
}

fn open_files(limit: u64) -> Finding {
    if limit >= OPEN_FILES_MIN {
        return Finding::ok("files", format!("{limit} may be open"));
    }
    let fix = "`ulimit -n 65536`, Docker's `--ulimit nofile=65536`, or systemd's `LimitNOFILE=65536`";
    Finding::new(Level::Warn, "files", format!("only {limit} may be open, and each peer takes a few"), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_locked_memory_limit_counts_only_where_it_binds() {
        let level = |limit, is_lifted, has_nics| locked_memory(limit, is_lifted, has_nics).level;
        assert_eq!([level(8 << 20, false, true), level(64 << 30, false, true)], [Level::Fail, Level::Warn]);
        assert_eq!(
            [level(8 << 20, true, true), level(8 << 20, false, false), level(u64::MAX, false, true)],
            [Level::Ok; 3]
        );
    }
}
