//! Child processes, ports and folders that end with the test that made them.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use crate::node::Outsider;
use crate::server::Kind;
use crate::{TIMEOUT, assert_no_password};

pub struct Process(pub Child);

impl Process {
    /// Output is added to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        // SAFETY: `prctl` is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                weir::internal::base::sys::check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)).map(drop)
            })
        };
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self(child.unwrap_or_else(|why| {
            panic!("cannot run {:?}: {why}; install what tests/stores/main.rs lists", command.get_program())
        }))
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe {
            libc::kill(self.0.id() as i32, libc::SIGSTOP);
            libc::waitpid(self.0.id() as i32, std::ptr::null_mut(), libc::WUNTRACED);
        }
    }

    pub fn thaw(&self) {
        // SAFETY: as in `freeze`.
        unsafe { libc::kill(self.0.id() as i32, libc::SIGCONT) };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

const BLOCK_PORTS: u16 = 16;

/// Ports that no other run of these tests takes while this process lives, even when nothing listens on
/// them. They lie below those that the kernel hands out, and above Mooncake's.
pub fn reserve_ports() -> std::ops::Range<u16> {
    static NEXT: AtomicU16 = AtomicU16::new(24_000);
    loop {
        let first = NEXT.fetch_add(BLOCK_PORTS, Relaxed);
        assert!(first < 32_000, "no free ports");
        let name = SocketAddr::from_abstract_name(format!("weir-test-ports-{first}")).unwrap();
        if let Ok(claim) = UnixListener::bind_addr(&name)
            && (first..first + BLOCK_PORTS).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        {
            std::mem::forget(claim);
            return first..first + BLOCK_PORTS;
        }
    }
}

pub fn reserve_port() -> u16 {
    reserve_ports().start
}

/// A new path in the running case's temporary folder.
pub fn scratch(name: &str) -> PathBuf {
    static COUNT: AtomicU16 = AtomicU16::new(0);
    folder().join(format!("{}-{name}", COUNT.fetch_add(1, Relaxed)))
}

pub fn folder() -> PathBuf {
    env::var_os("WEIR_TEST_FOLDER").expect("this runs only under `for_each`").into()
}

/// The folder that holds Mooncake's programs.
pub fn mooncake() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("WEIR_TEST_MOONCAKE").map(PathBuf::from).unwrap_or_else(|| {
            let mut tool = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/stock-mooncake"));
            let output = tool.arg("0.3.13.post1").output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Path::new(String::from_utf8(output.stdout).unwrap().trim()).join("python/mooncake")
        })
    });
    &FOLDER
}

struct Case {
    kind: Kind,
    process: Process,
    folder: PathBuf,
}

impl Drop for Case {
    fn drop(&mut self) {
        let _ = self.process.0.kill();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Runs `body`, a closure written in the test itself, for all `kinds` at once, each in a process of its own.
///
/// As in a C host, SIGPIPE is fatal there. Everything is logged, and the log must hold no password.
/// Every proxy variable names a closed port.
pub fn for_each(kinds: &[Kind], body: impl Fn(Kind)) {
    if let Ok(index) = env::var("WEIR_TEST_CASE") {
        // SAFETY: this sets no handler, only the default action.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        weir::internal::base::logging::start();
        return Outsider::act().unwrap_or_else(|| body(kinds[index.parse::<usize>().unwrap()]));
    }
    let test =
        std::any::type_name_of_val(&body).trim_start_matches("stores::").trim_end_matches("::{{closure}}");
    static PROXY: LazyLock<String> = LazyLock::new(|| format!("http://127.0.0.1:{}", reserve_port()));
    let start = |(index, &kind): (usize, &Kind)| {
        let folder =
            env::temp_dir().join(format!("weir-{}-{}-{index}", process::id(), test.replace(':', "-")));
        fs::create_dir(&folder).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args([test, "--exact", "--nocapture"])
            .env("WEIR_TEST_CASE", index.to_string())
            .env("WEIR_TEST_FOLDER", &folder)
            .env("WEIR_TEST_MOONCAKE", mooncake())
            .env("WEIR_LOG", "trace")
            .env("SSL_CERT_FILE", folder.join("trusted.pem"))
            .envs(["http_proxy", "https_proxy", "ALL_PROXY"].map(|name| (name, &*PROXY)));
        for name in ["SSL_CERT_DIR", "no_proxy", "NO_PROXY"] {
            command.env_remove(name);
        }
        Case { kind, process: Process::start(&mut command, &folder.join("log")), folder }
    };
    for mut case in kinds.iter().enumerate().map(start).collect::<Vec<_>>() {
        // Longer than any wait within the case, which can say what it waited for.
        let deadline = Instant::now() + 2 * TIMEOUT;
        while case.process.0.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
        let status = case.process.0.try_wait().unwrap();
        let log = String::from_utf8_lossy(&fs::read(case.folder.join("log")).unwrap()).into_owned();
        let passed = status.is_some_and(|status| status.success()) && log.contains(" 1 passed");
        assert!(passed, "{:?} ended with {status:?}:\n{log}", case.kind);
        assert_no_password(&log);
    }
}
