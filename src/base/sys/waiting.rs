//! Sleeping until an fd is ready, and waking a thread that does.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::eventfd::EfdFlags;

use super::opening::open;

/// Rounded up, so that a wait does not end just before its time and spin.
fn poll_milliseconds(limit: Duration) -> i32 {
    limit.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32
}

/// Waits up to `limit` for one of `poll`'s `events`. A signal ends the wait.
pub fn is_ready(fd: RawFd, events: libc::c_short, limit: Duration) -> bool {
    let mut watched = libc::pollfd { fd, events, revents: 0 };
    // SAFETY: the pointer and the count describe `watched`.
    unsafe { libc::poll(&raw mut watched, 1, poll_milliseconds(limit)) > 0 }
}

/// A wake-up that is kept until it is cleared.
pub struct EventFd(File);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        open(|| Ok(nix::sys::eventfd::EventFd::from_flags(flags)?)).map(|fd| Self(fd.into()))
    }

    /// Safe in a signal handler.
    pub fn ring(&self) {
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    /// Sleeps until it is rung, one of `others` turns readable or `limit` passes. Clears the wake-up.
    pub fn wait(&self, others: &[RawFd], limit: Option<Duration>) {
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut fds: Vec<_> = [self.0.as_raw_fd()].iter().chain(others).map(watch).collect();
        // SAFETY: the pointer and the count describe `fds`.
        unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, limit.map_or(-1, poll_milliseconds)) };
        if fds[0].revents != 0 {
            self.clear();
        }
    }

    pub fn clear(&self) {
        let _ = (&self.0).read(&mut [0; 8]);
    }

    /// Readable from a ring until the next `clear`.
    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
