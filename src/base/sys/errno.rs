//! A system call's failure as an `io::Error`.

use std::io;

/// Turns -1 into the thread's `errno`.
pub fn check<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(super) fn uninterrupted(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match check(call()) {
            Err(failure) if failure.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(|count| count as usize),
        }
    }
}
