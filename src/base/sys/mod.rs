//! System calls that the standard library lacks, or makes in a way that can raise SIGPIPE.

mod errno;
mod fork;
mod interfaces;
mod opening;
mod per_process;
mod resolver;
mod socket;
mod socket_file;
mod socket_owner;
mod standard_error;
mod waiting;

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::SystemTime;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SigSet, SigmaskHow};

pub use errno::check;
use errno::uninterrupted;
pub use fork::{between_forks, get_or_init};
pub use interfaces::{InterfaceAddress, first_lan_address, interface_addresses, may_be_own_address};
use opening::open_unshared;
pub use opening::{open, opening};
pub use per_process::PerProcess;
pub use resolver::resolve;
pub use socket::*;
pub use socket_file::{FileId, SocketFile};
pub use socket_owner::{Owner, may_be_any_user, tcp_socket_owner};
pub use standard_error::write_to_standard_error;
pub use waiting::{EventFd, is_ready};

/// Unpredictable enough for identities and jitter, also in a forked child. Not for secrets.
pub fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// From the kernel's generator.
pub fn secret_random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    // SAFETY: the pointer and the length describe `bytes`.
    let count = uninterrupted(|| unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) })?;
    if count == bytes.len() { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// `ulimit -n`, which the host program may change at any time.
pub fn open_files_max() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize)
}

/// Starts a thread that leaves the host program's signals to the host's own threads.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF].into_iter().for_each(|fault| blocked.remove(fault));
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    let _ = before.thread_set_mask();
    thread
}

/// Confines a thread to those of `cpus` that the caller may use. With none of them, it does nothing.
pub fn keep_on(thread: &JoinHandle<()>, cpus: &[usize]) -> io::Result<()> {
    // SAFETY: both sets are plain data on this stack, each index is within them, and the handle has not been joined.
    unsafe {
        let (mut allowed, mut chosen): (libc::cpu_set_t, libc::cpu_set_t) = (zeroed(), zeroed());
        check(libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed))?;
        let usable =
            cpus.iter().filter(|&&cpu| cpu < 8 * size_of_val(&allowed) && libc::CPU_ISSET(cpu, &allowed));
        if usable.map(|&cpu| libc::CPU_SET(cpu, &mut chosen)).count() == 0 {
            return Ok(());
        }
        match libc::pthread_setaffinity_np(thread.as_pthread_t(), size_of_val(&chosen), &chosen) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}

/// The NUMA node of the page at each address. `None` for one that nobody has touched, or if the kernel does not say.
pub fn nodes_of_pages(addresses: &[usize]) -> Vec<Option<u32>> {
    let mut nodes: Vec<libc::c_int> = vec![-1; addresses.len()];
    let (count, no_move) = (addresses.len(), std::ptr::null::<libc::c_int>());
    // SAFETY: both lists have `count` entries. With no target nodes the call moves nothing and touches no page.
    unsafe {
        libc::syscall(libc::SYS_move_pages, 0, count, addresses.as_ptr(), no_move, nodes.as_mut_ptr(), 0)
    };
    nodes.into_iter().map(|node| node.try_into().ok()).collect()
}

/// A file in memory that only shows under /proc, and that no child process inherits.
pub struct MemoryFile(File);

impl MemoryFile {
    pub fn holding(name: &str, bytes: &[u8]) -> io::Result<Self> {
        let file = Self(open_unshared(|| Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC)?))?.into());
        (&file.0).write_all(bytes).map(|()| file)
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        fork::forget(self.0.as_raw_fd());
    }
}

pub fn page_bytes() -> usize {
    // SAFETY: the call has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether the CPU is known to be able to read `address`, found out without touching it.
pub fn is_readable(address: u64) -> bool {
    let mut byte = 0u8;
    let (ours, theirs) = (vector(&raw mut byte, 1), vector(address as *const u8, 1));
    // SAFETY: the kernel checks the address in both calls, and answers EFAULT if it is bad.
    unsafe {
        match uninterrupted(|| libc::process_vm_readv(libc::getpid(), &ours, 1, &theirs, 1, 0)) {
            // A sandbox may forbid that call.
            Err(failure) if failure.raw_os_error() != Some(libc::EFAULT) => {}
            result => return result.is_ok(),
        }
        let write = |pipe: &io::PipeWriter| uninterrupted(|| libc::write(pipe.as_raw_fd(), address as _, 1));
        opening(io::pipe).is_ok_and(|(_reader, writer)| write(&writer).is_ok())
    }
}

/// The same for all processes under one running kernel.
pub fn host_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// Tells the calling thread's from every other under this kernel.
pub fn network_namespace() -> Option<String> {
    std::fs::read_link("/proc/thread-self/ns/net").ok().map(|link| link.display().to_string())
}
