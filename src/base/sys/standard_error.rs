//! Writes to standard error without waiting for its reader.
//!
//! Its flags are shared with the host and with other processes, so it cannot be made non-blocking.

use std::fs::File;
use std::io::{self, Write};
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::FromRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use libc::STDERR_FILENO;
use nix::sys::signal::{SIGPIPE, SigSet, SigmaskHow};

use super::errno::uninterrupted;
use super::{is_ready, opening, vector};

/// Gives how many bytes were taken.
pub fn write_to_standard_error(bytes: &[u8]) -> io::Result<usize> {
    // SAFETY: it is never closed, and if the host has closed it each call only fails.
    let mut shared = ManuallyDrop::new(unsafe { File::from_raw_fd(STDERR_FILENO) });
    if shared.metadata()?.is_file() {
        return shared.write(bytes);
    }
    without_sigpipe(|| {
        let whole = vector(bytes.as_ptr(), bytes.len());
        // SAFETY: the one vector is `bytes`.
        match uninterrupted(|| unsafe { libc::pwritev2(STDERR_FILENO, &whole, 1, -1, libc::RWF_NOWAIT) }) {
            // Terminals and named pipes lack that flag, and so do all pipes before Linux 6.4.
            Err(why) if matches!(why.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL | libc::EPERM)) => {
            }
            result => return result,
        }
        let mut options = File::options();
        options.write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        match opening(|| options.open("/proc/self/fd/2").map(|mut own| own.write(bytes))) {
            Ok(result) => result,
            // It may be another user's. This write waits only if the room runs out meanwhile.
            Err(_) if is_ready(STDERR_FILENO, libc::POLLOUT, Duration::ZERO) => shared.write(bytes),
            Err(_) => Err(io::ErrorKind::WouldBlock.into()),
        }
    })
}

/// Runs `write`, and drops the SIGPIPE that it raises if its pipe has no reader.
fn without_sigpipe(write: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    let pipe = SigSet::from(SIGPIPE);
    let before = pipe.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = write();
    // If the host blocks it too, a pending one may be the host's own.
    if !before.contains(SIGPIPE) {
        // SAFETY: the set and the time of zero outlive the call.
        unsafe { libc::sigtimedwait(pipe.as_ref(), std::ptr::null_mut(), &zeroed()) };
        let _ = before.thread_set_mask();
    }
    result
}
