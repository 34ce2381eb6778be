//! A peer on this host: a child process, and lines of JSON on a socket pair.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::Control;
use crate::tool::failure::{Failure, Result, failure};

/// A dying process closes its sockets a moment before it can be reaped.
const DYING_TIME: Duration = Duration::from_secs(1);

pub struct Lines(BufReader<UnixStream>);

impl Lines {
    fn write(&mut self, line: &str) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes())
    }

    fn read(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(line) }
    }
}

/// What to call a child, and what to advise when it is lost.
#[derive(Clone, Copy)]
pub struct Words {
    pub name: &'static str,
    pub if_killed: &'static str,
    pub if_silent: &'static str,
}

/// Dropping this kills the process. So does the end of the thread that started it.
pub struct Process {
    child: Child,
    lines: Lines,
    words: Words,
    /// For each answer.
    pub timeout: Duration,
}

/// This command again, as its hidden `subcommand`.
pub fn command(program: &[OsString], subcommand: &str) -> Command {
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).arg(subcommand).env_remove("WEIR_METRICS_PORT").stdout(Stdio::null());
    command
}

impl Process {
    pub fn start(mut command: Command, words: Words, timeout: Duration) -> Result<Self> {
        let spawn = |(ours, theirs)| Ok((command.stdin(OwnedFd::from(theirs)).spawn()?, ours));
        let (child, ours) = UnixStream::pair().and_then(spawn).map_err(|why| {
            failure!(Failed, "cannot start {}: {why}; check `ulimit -u` and `ulimit -n`", words.name)
        })?;
        Ok(Self { child, lines: Lines(BufReader::new(ours)), words, timeout })
    }

    fn lost(&mut self, why: &io::Error) -> Failure {
        let (id, seconds, Words { name, if_silent, .. }) =
            (self.child.id(), self.timeout.as_secs(), self.words);
        self.death().unwrap_or_else(|| match why.kind() {
            ErrorKind::WouldBlock => {
                failure!(Failed, "{name} ({id}) gave no answer in {seconds} s; {if_silent}")
            }
            _ => failure!(Failed, "lost {name} ({id}): {why}; WEIR_LOG=info may show why"),
        })
    }
}

impl Control for Process {
    fn send_text(&mut self, json: &str) -> Result<()> {
        self.lines.write(json).map_err(|why| self.lost(&why))
    }

    fn receive_text(&mut self) -> Result<String> {
        let limited = self.lines.0.get_ref().set_read_timeout(Some(self.timeout));
        limited.and_then(|()| self.lines.read()).map_err(|why| self.lost(&why))
    }

    fn death(&mut self) -> Option<Failure> {
        let start = Instant::now();
        while start.elapsed() < DYING_TIME {
            if let Some(status) = self.child.try_wait().ok()? {
                let cure = match status.signal() {
                    Some(libc::SIGKILL) => self.words.if_killed,
                    _ => "WEIR_LOG=info may show why",
                };
                return Some(failure!(Failed, "{} died ({status}); {cure}", self.words.name));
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
    failure!(Failed, "this process cannot reach the `weir` command, which must be the one to start it: {why}")
}

/// In a child, the way to the command that started it.
pub fn parent() -> Result<Lines> {
    // The closed socket would end this process too, but not while it is busy or stopped.
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(no_command)?;
    Ok(Lines(BufReader::new(socket.into())))
}
