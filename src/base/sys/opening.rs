//! Keeps Weir's fds off 0, 1 and 2 when the host has closed those.
//!
//! A socket with the number 2 would carry log lines to a peer, and the host's next `dup2` would close it.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;

use super::errno::check;
use super::fork::{self, between_forks};
use super::per_process::PerProcess;
use crate::base::sync::lock;

const STANDARD: RangeInclusive<RawFd> = 0..=2;

/// Fds that take the closed numbers while any thread opens something. Like a closed one, they can be
/// neither read nor written.
#[derive(Default)]
struct Placeholders {
    fds: Vec<RawFd>,
    users: usize,
}

static PLACEHOLDERS: PerProcess<Mutex<Placeholders>> = PerProcess::new(Mutex::default);

/// `None` if it is closed.
fn flags(fd: RawFd) -> Option<libc::c_int> {
    // SAFETY: the call takes no memory and changes nothing.
    check(unsafe { libc::fcntl(fd, libc::F_GETFL) }).ok()
}

struct User;

impl User {
    fn new() -> Self {
        let mut placeholders = lock(&PLACEHOLDERS);
        placeholders.users += 1;
        while STANDARD.clone().any(|fd| flags(fd).is_none())
            && let Ok(file) = File::options().read(true).custom_flags(libc::O_PATH).open("/")
            && STANDARD.contains(&file.as_raw_fd())
        {
            placeholders.fds.push(file.into_raw_fd());
        }
        Self
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let mut placeholders = lock(&PLACEHOLDERS);
        placeholders.users -= 1;
        while placeholders.users == 0
            && let Some(fd) = placeholders.fds.pop()
        {
            // The host may have put a file of its own there meanwhile.
            if flags(fd).is_some_and(|flags| flags & libc::O_PATH != 0) {
                // SAFETY: it is the placeholder, which nothing else owns.
                unsafe { libc::close(fd) };
            }
        }
    }
}

/// For a call that opens fds and may take long, such as a look-up.
pub fn above_standard<T>(call: impl FnOnce() -> T) -> T {
    let _user = User::new();
    call()
}

/// For a short call that opens fds, such as one into a library.
pub fn opening<T>(call: impl FnOnce() -> T) -> T {
    between_forks(|| above_standard(call))
}

/// For a call that gives one fd. This also covers a number that the host closes during the call.
pub fn open<T: Into<OwnedFd>>(call: impl FnOnce() -> io::Result<T>) -> io::Result<OwnedFd> {
    let fd = opening(call)?.into();
    // The standard library numbers a copy from 3.
    if STANDARD.contains(&fd.as_raw_fd()) { fd.try_clone() } else { Ok(fd) }
}

/// Opens an fd that a forked child closes. Its owner must call `fork::forget` before it closes it.
pub(super) fn open_unshared<T: Into<OwnedFd>>(call: impl FnOnce() -> io::Result<T>) -> io::Result<OwnedFd> {
    between_forks(|| open(call).inspect(|fd| fork::close_in_children(fd.as_raw_fd())))
}
