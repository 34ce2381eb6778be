//! The hidden command `selftest-end`: the only part of a selftest that touches a NIC or a GPU.

mod buffer;
mod errands;
mod orders;
mod sender;
mod survey;
mod timing;
mod usage;

use std::sync::mpsc;

use super::messages::{Role, SMALL_QUEUE_DEPTH};
use crate::base::settings::log_level;
use crate::base::sys;
use crate::link::rdma::sysfs::Sysfs;
use crate::tool::control::{Control, process};
use crate::tool::environment;
use crate::tool::failure::Result;
use crate::tool::link::Link;

/// # Safety
/// The process has one thread.
pub unsafe fn run() -> Result<()> {
    let mut parent = process::parent()?;
    let control: &mut dyn Control = &mut parent;
    let (host, role): (String, Role) = control.receive()?;
    let (is_target, is_cramped) = (matches!(role, Role::Target(_)), matches!(role, Role::Cramped(_)));
    let setup = match role {
        Role::Host => return control.send(&survey::host()),
        Role::Nic(name) => return control.send(&survey::nic(&name)),
        Role::Gpus => return control.send(&survey::gpus()),
        Role::Target(setup) | Role::Initiator(setup) | Role::Cramped(setup) => setup,
    };
    let depth = SMALL_QUEUE_DEPTH.to_string();
    let mut set = vec![("WEIR_SAME_HOST", if setup.link == Link::Shm { "on" } else { "off" })];
    // Packed pieces would take few entries of the queue.
    set.extend(
        [("WEIR_CQ_DEPTH", depth.as_str()), ("WEIR_PACK_BYTES", "0")].into_iter().filter(|_| is_cramped),
    );
    // The checks cause failures on purpose, so only someone who asks for details gets their warnings.
    set.extend((log_level() == Ok(Some(log::LevelFilter::Warn))).then_some(("WEIR_LOG", "error")));
    // SAFETY: the same contract.
    unsafe { environment::prepare(&[], &set) };

    // A server keeps its memory and threads on its NIC's NUMA node, and so does this.
    let node = if let [nic] = &setup.place.nics[..] { Sysfs::default().nic(nic).node } else { None };
    let (placed, wait) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let (_, control): (_, &mut dyn Control) = (wait.recv(), &mut parent);
        let outcome = orders::live(&host, &setup, is_target, control);
        let _ = control.send(&outcome);
    });
    node.map(|node| sys::keep_on(&thread, &Sysfs::default().cpus_of(node)));
    drop(placed);
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    Ok(())
}
