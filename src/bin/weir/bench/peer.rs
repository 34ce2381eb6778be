//! The command's hold on its peer process.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::control::{Control, Order, Ready, Setup};
use crate::failure::{Failure, Result, failure};
use crate::link::Link;

/// A dying process closes its sockets a moment before it can be reaped.
const DYING_TIME: Duration = Duration::from_secs(1);

/// Dropping this kills the process. So does the end of the thread that started it.
pub struct Peer {
    process: Child,
    control: Control,
    patience: Duration,
}

impl Peer {
    /// Returns at once, so that both sides prepare their caches at the same time.
    pub fn start(setup: &Setup) -> Result<Self> {
        let mut peer = Self::spawn(setup).map_err(|why| {
            failure!(Failed, "cannot start the peer process: {why}; check `ulimit -u` and `ulimit -n`")
        })?;
        peer.control.send(setup).map_err(|why| peer.lost(&why))?;
        Ok(peer)
    }

    fn spawn(setup: &Setup) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let patience = setup.shape.patience();
        ours.set_read_timeout(Some(patience))?;
        let process = Command::new(std::env::current_exe()?)
            .arg("bench-peer")
            // Shared memory takes both sides, so the peer alone can rule it out.
            .env("WEIR_SAME_HOST", if setup.link == Link::Tcp { "off" } else { "on" })
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { process, control: Control::new(ours), patience })
    }

    pub fn ready(&mut self) -> Result<Ready> {
        self.answer()
    }

    pub fn order(&mut self, order: &Order) -> Result<()> {
        self.control.send(order).map_err(|why| self.lost(&why))?;
        self.answer()
    }

    fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer: Result<T> = self.control.receive().map_err(|why| self.lost(&why))?;
        answer.map_err(|failure| failure.context("in the peer"))
    }

    fn lost(&mut self, why: &io::Error) -> Failure {
        let (id, seconds) = (self.process.id(), self.patience.as_secs());
        self.death().unwrap_or_else(|| match why.kind() {
            ErrorKind::WouldBlock => failure!(
                Failed,
                "the peer process ({id}) gave no answer in {seconds} s; check that the machine is not swapping"
            ),
            _ => failure!(Failed, "lost the peer process ({id}): {why}; WEIR_LOG=info may show why"),
        })
    }

    /// If the peer has died, that explains a failure better than its symptom does.
    pub fn death(&mut self) -> Option<Failure> {
        let start = Instant::now();
        while start.elapsed() < DYING_TIME {
            if let Some(status) = self.process.try_wait().ok()? {
                let cure = match status.signal() {
                    Some(libc::SIGKILL) => "if memory ran out, lower --tokens",
                    _ => "WEIR_LOG=info may show why",
                };
                return Some(failure!(Failed, "the peer process died ({status}); {cure}"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        None
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
