//! Freeing what was made on a device that may have been removed.
//!
//! The kernel frees all of a removed device's objects itself, and answers each later call with EIO. But it gives EIO
//! from before it has begun, and mlx5 also gives it for a firmware command that has failed. So EIO proves nothing alone.

use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::library::check;
use crate::base::sys;

/// The fd of a completion channel that is older than every queue pair and MR of its context, and has no queue.
///
/// The kernel frees objects from the newest to the oldest, so they are gone once it has closed this. It shows that from
/// Linux 5.7 on.
#[derive(Clone, Copy)]
pub struct Sentinel(pub RawFd);

impl Sentinel {
    fn has_closed_within(self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            // With no events asked for, only an error is reported.
            if sys::is_ready(self.0, 0, deadline.saturating_duration_since(Instant::now())) {
                return true;
            } else if Instant::now() >= deadline {
                return false;
            }
        }
    }

    /// Reads the return code of a call that frees something. A removal that is under way gets `patience` to end.
    pub fn check_freed(self, code: c_int, patience: Duration) -> io::Result<()> {
        match check(code) {
            Err(cause) if cause.raw_os_error() == Some(libc::EIO) && self.has_closed_within(patience) => {
                Ok(())
            }
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn eio_counts_as_freed_only_once_the_kernel_has_closed_the_sentinel() {
        // The writing end of a pipe reports an error once the other has gone, as a closed channel does.
        let (kernel, channel) = io::pipe().unwrap();
        let is_freed = |code, wait_ms| {
            Sentinel(channel.as_raw_fd()).check_freed(code, Duration::from_millis(wait_ms)).is_ok()
        };
        assert_eq!([is_freed(0, 0), is_freed(libc::EIO, 0), is_freed(libc::EIO, 2)], [true, false, false]);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                std::thread::sleep(Duration::from_millis(5));
                drop(kernel);
            });
            assert!(is_freed(libc::EIO, 60_000));
        });
        assert_eq!([is_freed(-libc::EIO, 0), is_freed(libc::EBUSY, 0)], [true, false]);
    }
}
