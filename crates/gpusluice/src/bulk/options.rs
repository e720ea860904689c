//! The settings of a [`File`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::precedence::Precedence;
use crate::judging::Judge;
use crate::{File, Mode, Policy, Result, RouteRequest};

/// How to open a [`File`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FileOptions {
    pub(super) mode: Mode,
    pub(crate) route: RouteRequest,
    pub(crate) judge: Judge,
    pub(crate) pinned: Option<u64>,
    pub(super) staging: Option<u64>,
    pub(super) threads: Option<usize>,
    pub(super) deadline: Duration,
    pub(super) is_read_once: bool,
    pub(super) precedence: Option<Arc<Precedence>>,
}

impl Default for FileOptions {
    fn default() -> Self {
        let deadline = Duration::from_secs(60);
        Self {
            mode: Mode::Read,
            route: RouteRequest::Auto,
            judge: Judge::default(),
            pinned: None,
            staging: None,
            threads: None,
            is_read_once: false,
            precedence: None,
            deadline,
        }
    }
}

impl FileOptions {
    /// Reading, by whichever route suits each range.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the file is opened for.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// A named route is used, or the call fails with the reason.
    pub fn route(self, route: RouteRequest) -> Self {
        Self { route, ..self }
    }

    /// Judges every call. One that is excluded fails with [`ErrorKind::Excluded`](crate::ErrorKind::Excluded), before
    /// it moves data where that is certain. One that is flagged says so in its receipt.
    pub fn policy(self, policy: impl Into<Arc<Policy>>) -> Self {
        self.judged_by(Judge::new(policy))
    }

    pub(crate) fn judged_by(self, judge: Judge) -> Self {
        Self { judge, ..self }
    }

    /// The most bytes of the page cache to keep pinned; by default [`default_pinned_budget`](crate::default_pinned_budget).
    pub fn pinned(self, bytes: u64) -> Self {
        Self { pinned: Some(bytes), ..self }
    }

    /// Gives the file staging of its own, of at most `bytes` (and at least 2 MiB), in place of the process's. Blocking
    /// and stream-ordered calls each have that much.
    pub fn staging(self, bytes: u64) -> Self {
        Self { staging: Some(bytes), ..self }
    }

    /// The most threads that one call uses; by default one for each core, up to 16.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How long a stream-ordered call may hold its stream without moving a byte; by default a minute.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Says that pinned pages would not be used again, so that `auto` pins only where cores are too few to copy.
    pub(crate) fn read_once(self) -> Self {
        Self { is_read_once: true, ..self }
    }

    /// Makes writes give way to reads, among the files that are opened with these options or their clones.
    pub(crate) fn reads_first(self) -> Self {
        Self { precedence: Some(Arc::default()), ..self }
    }

    /// Opens `path`.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        File::with(path.as_ref(), self).map_err(|error| error.on(path.as_ref()))
    }
}
