//! `enableGracefulShutdown`: the only signal handlers that Weir has, installed only on request.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};

use super::handles;
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, EventFd, PerProcess};

static EVENT_FD: AtomicPtr<EventFd> = AtomicPtr::new(std::ptr::null_mut());
/// The process that has the watching thread. A forked child inherits the handler without it.
static WATCHED: AtomicU32 = AtomicU32::new(0);
static CAUGHT: AtomicI32 = AtomicI32::new(0);

fn exit_for(signal: c_int) -> ! {
    // SAFETY: it takes no memory. Unlike `exit`, it runs no destructors under the host's other threads.
    unsafe { libc::_exit(128 + signal) }
}

extern "C" fn on_signal(signal: c_int) {
    // SAFETY: the pointer is NULL or comes from `Box::leak` below.
    match unsafe { EVENT_FD.load(SeqCst).as_ref() } {
        // A second signal does not wait.
        Some(event_fd) if WATCHED.load(SeqCst) == std::process::id() && CAUGHT.swap(signal, SeqCst) == 0 => {
            event_fd.ring()
        }
        _ => exit_for(signal),
    }
}

fn watch(event_fd: &EventFd) {
    while CAUGHT.load(SeqCst) == 0 {
        event_fd.wait(&[], None);
    }
    handles::destroy_all();
    exit_for(CAUGHT.load(SeqCst));
}

pub fn enable() -> Result<()> {
    static ONE_AT_A_TIME: PerProcess<Mutex<()>> = PerProcess::new(Mutex::default);
    let _turn = lock(&ONE_AT_A_TIME);
    let failed = |why| error!(Internal, "cannot watch for signals: {why}");
    if WATCHED.load(SeqCst) != std::process::id() {
        let event_fd: &'static EventFd = Box::leak(Box::new(EventFd::new().map_err(failed)?));
        sys::spawn_thread("weir-signals", || watch(event_fd)).map_err(failed)?;
        EVENT_FD.store(std::ptr::from_ref(event_fd).cast_mut(), SeqCst);
        WATCHED.store(std::process::id(), SeqCst);
    }
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(signal, on_signal as extern "C" fn(c_int) as libc::sighandler_t) };
    }
    Ok(())
}
