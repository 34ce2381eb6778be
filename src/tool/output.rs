//! What the command prints: lines, JSON, failures, tables, and quantities with their units.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use serde::Serialize;

use crate::base::error::printable;
use crate::tool::failure::{Failure, Kind, Result, failure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

/// `println!` would panic once the reader has gone.
pub fn line(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|why| match why.kind() {
        ErrorKind::BrokenPipe => failure!(OutputClosed, "standard output is closed"),
        _ => failure!(Failed, "cannot write to standard output: {why}"),
    })
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string(value).expect("reports have only string keys"))
}

/// Gives the exit code.
pub fn report(failure: &Failure, format: Format) -> u8 {
    // A reader such as `head` leaves on purpose.
    if failure.kind != Kind::OutputClosed {
        // A part of it may be a peer's.
        let _ = writeln!(io::stderr(), "error: {}", printable(&failure.message));
        if format == Format::Json && !failure.is_reported {
            let _ = json(&serde_json::json!({"error": failure}));
        }
    }
    failure.kind as u8
}

/// Lines up the rows' cells: the first `words` of them to the left, and the rest to the right.
pub fn table(rows: &[Vec<String>], words: usize) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
        if column < words { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
    };
    let join = |row: &Vec<String>| Vec::from_iter(row.iter().zip(&widths).enumerate().map(pad)).join("  ");
    rows.iter().map(join).collect()
}

/// "1 peer", "2 peers".
pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes as f64 / 1024.0 {
        ..1.0 => format!("{bytes} B"),
        kibibytes @ ..1024.0 => format!("{kibibytes:.0} KiB"),
        kibibytes @ ..1048576.0 => format!("{:.1} MiB", kibibytes / 1024.0),
        kibibytes => format!("{:.2} GiB", kibibytes / 1048576.0),
    }
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.2} s"),
        seconds @ 1e-3.. => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{:.1} us", seconds * 1e6),
    }
}

pub fn age(seconds: f64) -> String {
    let seconds = Duration::try_from_secs_f64(seconds).unwrap_or_default().as_secs();
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
