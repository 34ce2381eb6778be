//! Explains failures that come from the locked-memory limit, which regions and queues count against.

use std::io;

/// The limit, what is used of it and, if `cause` can come from it, how to raise it.
pub fn explain(cause: &io::Error) -> String {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` outlives the call, which cannot fail with these arguments.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY {
        return "the locked-memory limit (RLIMIT_MEMLOCK) is unlimited".into();
    }
    let mut text = format!("the locked-memory limit (RLIMIT_MEMLOCK) is {} bytes", limit.rlim_cur);
    if let Some(bytes) = pinned_bytes() {
        text += &format!(", with {bytes} in use");
    }
    if matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN)) {
        text += ": raise it with `ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's \
                 `LimitMEMLOCK=infinity`";
    }
    text
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}
