//! The peer process's own work: it lends a cache, and fills or checks it when told.

use std::io;
use std::os::fd::AsFd;

use super::LOOPBACK;
use super::cache::Cache;
use super::control::{Control, Order, Ready, Setup};
use super::shape::Side;
use crate::engine::Engine;
use crate::failure::{Failure, Result, failure};

pub fn serve() -> Result<()> {
    // The closed socket would end this process too, but not while it is busy or stopped.
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(no_command)?;
    let mut control = Control::new(socket.into());
    let outcome = lend(&mut control);
    control.send(&outcome).map_err(no_command)
}

/// The result is the last answer: to `Order::Release`, or to whatever failed.
fn lend(control: &mut Control) -> Result<()> {
    let Setup { link, shape } = control.receive().map_err(no_command)?;
    let engine = Engine::start(LOOPBACK, link)?;
    let mut cache = Cache::allocate(&engine, shape, Side::Target)?;
    let ready = Ready { name: engine.name()?, addresses: cache.addresses() };
    control.send(&Result::Ok(ready)).map_err(no_command)?;
    while let Order::Perform(chore) = control.receive().map_err(no_command)? {
        control.send(&cache.perform(chore)).map_err(no_command)?;
    }
    cache.release()
}

fn no_command(why: io::Error) -> Failure {
    failure!(Failed, "the peer cannot reach `weir bench`, which must be the one to start it: {why}")
}
