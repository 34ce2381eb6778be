//! Runs the `weir` command as a user would, with small caches. Speed is never asserted.

mod bench;
mod bench_gpu;
mod doctor;
mod keygen;
mod peers;
mod selftest;

use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

const TEMPORARY: &str = env!("CARGO_TARGET_TMPDIR");

/// The folder of a CUDA driver with two GPUs.
static CUDA: LazyLock<String> = LazyLock::new(|| {
    let (out, tests) = (format!("{TEMPORARY}/command"), concat!(env!("CARGO_MANIFEST_DIR"), "/c_tests"));
    let library = "doubles/cuda-13000/libcuda.so.1";
    let mut make = Command::new("make");
    run(0, make.args(["-C", tests, &format!("OUT={out}/doubles"), &format!("{out}/{library}")]));
    format!("{out}/doubles/cuda-13000")
});

fn weir(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    // The filter hides any RDMA device, so that every machine gives the same rows.
    command.args(arguments.split_whitespace()).env_clear().env("MC_TE_FILTERS", "none");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Standard output and standard error.
fn ended_with(code: i32, output: Output) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}{err}");
    (out, err)
}

fn run(code: i32, command: &mut Command) -> (String, String) {
    ended_with(code, command.output().unwrap())
}

fn json(code: i32, command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&run(code, command.arg("--json")).0).unwrap()
}

fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(20), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn signal(id: i32, signal: i32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::kill(id, signal) }, 0);
}
