//! A peer on this host: a child process, and lines of JSON on a socket pair.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::control::{Control, Setup};
use super::target::lend;
use crate::tool::engine::{Engine, LOOPBACK};
use crate::tool::failure::{Failure, Result, failure};
use crate::tool::link::Link;

/// A dying process closes its sockets a moment before it can be reaped.
const DYING_TIME: Duration = Duration::from_secs(1);

struct Lines(BufReader<UnixStream>);

impl Lines {
    fn write(&mut self, line: &str) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes())
    }

    fn read(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(line) }
    }
}

/// Dropping this kills the process. So does the end of the thread that started it.
pub struct Process {
    child: Child,
    lines: Lines,
    timeout: Duration,
}

impl Process {
    pub fn start(program: &[OsString], setup: &Setup) -> Result<Self> {
        Self::spawn(program, setup).map_err(|why| {
            failure!(Failed, "cannot start the peer process: {why}; check `ulimit -u` and `ulimit -n`")
        })
    }

    fn spawn(program: &[OsString], setup: &Setup) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let timeout = setup.shape.timeout();
        ours.set_read_timeout(Some(timeout))?;
        let child = Command::new(&program[0])
            .args(&program[1..])
            .arg("bench-peer")
            // Shared memory takes both sides, so the peer alone can rule it out.
            .env("WEIR_SAME_HOST", if setup.link == Link::Tcp { "off" } else { "on" })
            .env_remove("WEIR_METRICS_PORT")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { child, lines: Lines(BufReader::new(ours)), timeout })
    }

    fn lost(&mut self, why: &io::Error) -> Failure {
        let (id, seconds) = (self.child.id(), self.timeout.as_secs());
        self.death().unwrap_or_else(|| match why.kind() {
            ErrorKind::WouldBlock => failure!(
                Failed,
                "the peer process ({id}) gave no answer in {seconds} s; check that the machine is not swapping"
            ),
            _ => failure!(Failed, "lost the peer process ({id}): {why}; WEIR_LOG=info may show why"),
        })
    }
}

impl Control for Process {
    fn send_text(&mut self, json: &str) -> Result<()> {
        self.lines.write(json).map_err(|why| self.lost(&why))
    }

    fn receive_text(&mut self) -> Result<String> {
        self.lines.read().map_err(|why| self.lost(&why))
    }

    fn death(&mut self) -> Option<Failure> {
        let start = Instant::now();
        while start.elapsed() < DYING_TIME {
            if let Some(status) = self.child.try_wait().ok()? {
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

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The child's end.
impl Control for Lines {
    fn send_text(&mut self, json: &str) -> Result<()> {
        self.write(json).map_err(no_command)
    }

    fn receive_text(&mut self) -> Result<String> {
        self.read().map_err(no_command)
    }
}

fn no_command(why: io::Error) -> Failure {
    failure!(Failed, "the peer cannot reach `weir bench`, which must be the one to start it: {why}")
}

/// What the child does.
pub fn lend_to_parent() -> Result<()> {
    // The closed socket would end this process too, but not while it is busy or stopped.
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(no_command)?;
    let control: &mut dyn Control = &mut Lines(BufReader::new(socket.into()));
    let Setup { link, shape } = control.receive()?;
    let outcome = Engine::start(LOOPBACK, link).and_then(|engine| lend(&engine, shape, control));
    control.send(&outcome)
}
