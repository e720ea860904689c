//! Progress on standard error, where that is a terminal. It is wiped when the work ends.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Work that ends within the first of these shows nothing.
const TICK: Duration = Duration::from_millis(100);

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// Runs `work` under a bar that shows `done` of `total` bytes.
pub(crate) fn bytes<T>(verb: &'static str, total: u64, done: impl Fn() -> u64 + Send, work: impl FnOnce() -> T) -> T {
    let template = "{prefix} [{wide_bar}] {bytes} of {total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    watch(styled(ProgressBar::new(total), template), verb, done, work)
}

/// Runs `work` under a bar that shows `done` of `total` things.
pub(crate) fn items<T>(verb: &'static str, total: u64, done: impl Fn() -> u64 + Send, work: impl FnOnce() -> T) -> T {
    watch(
        styled(ProgressBar::new(total), "{prefix} [{wide_bar}] {human_pos} of {human_len}, {eta} left"),
        verb,
        done,
        work,
    )
}

fn watch<T>(bar: ProgressBar, verb: &'static str, done: impl Fn() -> u64 + Send, work: impl FnOnce() -> T) -> T {
    if bar.is_hidden() {
        return work();
    }
    std::thread::scope(|scope| {
        // Dropping the sender ends the thread, however `work` ends.
        let (_working, ended) = mpsc::channel::<()>();
        // Without a thread there is no bar, and the work goes on.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            let mut unnamed = Some(verb);
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                unnamed.take().into_iter().for_each(|verb| bar.set_prefix(verb));
                bar.set_position(done());
            }
        });
        work()
    })
}

/// Runs `work`, which names its stages as they start. Nothing ticks meanwhile, since the work measures CPU time.
pub(crate) fn stages<T>(work: impl FnOnce(&dyn Fn(&str)) -> T) -> T {
    let line = styled(ProgressBar::no_length(), "[{elapsed}] {wide_msg}");
    work(&|stage| line.set_message(format!("{stage} ...")))
}
