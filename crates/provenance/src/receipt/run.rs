//! What is known of a program under `gpusluice run`, besides its legs.

use serde::{Deserialize, Serialize};

/// A program that ran under `gpusluice run`, with its child processes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct RunFacts {
    /// The command's first word. Its arguments are left out, since they may be secret.
    pub program: String,
    /// Its exit status, unless a signal ended it.
    pub status: Option<i32>,
    /// The signal that ended it.
    pub signal: Option<i32>,
    /// From its start to its end. The receipt's own `seconds` pass only while a cuFile call is in flight.
    pub seconds: f64,
    /// Those of its processes that called cuFile.
    pub processes: u64,
    /// Whether some of its processes were still running when it ended. What they did afterwards is missing.
    pub left_running: bool,
    /// The calls that never ended, because their process did first. With any, the receipt's `seconds` is an upper bound.
    pub unfinished_calls: u64,
    /// The cuFile calls and batch entries that failed.
    pub failed_calls: u64,
    /// Why the first of them did.
    pub first_failure: Option<String>,
    /// The bytes that its system calls read, by the kernel's count. Reads through a mapping are not among them.
    pub kernel_read_bytes: Option<u64>,
    /// At least this many of those were not for cuFile.
    pub read_outside_cufile_bytes: Option<u64>,
}

impl RunFacts {
    /// What went wrong, or makes the receipt's figures less than whole.
    pub fn troubles(&self) -> Vec<String> {
        let all = [
            self.signal.map(|signal| format!("signal {signal} ended the program")),
            self.status.filter(|&status| status != 0).map(|status| format!("the program's status was {status}")),
            (self.failed_calls > 0).then(|| format!("{} of its cuFile calls failed", self.failed_calls)),
        ];
        all.into_iter().flatten().chain(self.gaps().map(String::from)).collect()
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = &'static str> {
        let all = [
            (self.left_running, "some of its processes were still running, and their later calls are missing"),
            (self.unfinished_calls > 0, "some calls never ended, so the time is an upper bound"),
        ];
        all.into_iter().filter_map(|(holds, words)| holds.then_some(words))
    }
}
