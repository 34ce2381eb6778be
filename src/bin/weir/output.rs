//! Writing for people: lines on standard output, and quantities with their units.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use crate::failure::{Result, failure};

/// `println!` would panic once the reader has gone.
pub fn line(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|why| match why.kind() {
        ErrorKind::BrokenPipe => failure!(OutputClosed, "standard output is closed"),
        _ => failure!(Failed, "cannot write to standard output: {why}"),
    })
}

pub fn size(bytes: u64) -> String {
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    if mebibytes < 1024.0 { format!("{mebibytes:.1} MiB") } else { format!("{:.2} GiB", mebibytes / 1024.0) }
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds @ 1e-3.. => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{:.1} us", seconds * 1e6),
    }
}
