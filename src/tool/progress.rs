//! The progress bar, on standard error if that is a terminal.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Rare enough to take nothing measurable from the transfer.
const REDRAW_EVERY: Duration = Duration::from_millis(100);

fn bar(template: &str, label: String, total_bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).expect("the templates are fixed").progress_chars("=> ");
    ProgressBar::new(total_bytes).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// Shows `label` until the result is dropped.
pub fn announce(label: String) -> ProgressBar {
    let bar = bar("{msg}", label, 0);
    bar.tick();
    bar
}

/// Runs `work`, which blocks in the engine, while another thread draws what `done_bytes` gives.
pub fn follow<T>(
    label: String,
    total_bytes: u64,
    done_bytes: impl Fn() -> u64 + Send,
    work: impl FnOnce() -> T,
) -> T {
    let bar = bar("{msg} [{bar:30}] {bytes} of {total_bytes}", label, total_bytes);
    if bar.is_hidden() {
        return work();
    }
    bar.tick();
    thread::scope(|scope| {
        let (_working, finished) = mpsc::channel::<()>();
        // The work matters more than its bar, so a thread that cannot start is no failure.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while finished.recv_timeout(REDRAW_EVERY) == Err(RecvTimeoutError::Timeout) {
                bar.set_position(done_bytes().min(total_bytes));
            }
        });
        work()
    })
}
