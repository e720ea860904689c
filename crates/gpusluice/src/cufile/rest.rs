//! Waiting for threads that are not ours, and that offer no way to wait for them.

use std::path::Path;
use std::time::{Duration, Instant};

/// A thread of the program's may never rest, and must not keep the process alive.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

fn is_at_work(thread: &Path) -> bool {
    let status = std::fs::read(thread.join("stat")).unwrap_or_default();
    // The state follows the name, which may hold any byte.
    let state = status.iter().rposition(|&byte| byte == b')').and_then(|end| status.get(end + 2));
    matches!(state, Some(b'R' | b'D'))
}

/// Returns once every other thread has been seen asleep, and so has ended what it was doing at the call.
pub(super) fn wait_for_others_to_rest() {
    let (started, own) = (Instant::now(), rustix::thread::gettid().as_raw_nonzero().to_string());
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let mut others: Vec<_> = threads.filter(|thread| thread.file_name() != *own).map(|thread| thread.path()).collect();
    loop {
        others.retain(|thread| is_at_work(thread));
        if others.is_empty() || started.elapsed() > LONGEST_WAIT {
            return;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
