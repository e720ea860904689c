//! What this process has done since it started, or was forked. Each cause of a fallback or a failure is logged once.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice_fork::{Mutex, PerProcess};
use gpusluice_provenance::{Fallback, Operation, Receipt, Route};
use serde::Serialize;

use crate::{Error, ErrorKind};

static TOTALS: PerProcess<Totals> = PerProcess::new();

/// The totals of this process. None of them ever falls, but for `pinned_bytes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Of all operations together.
    #[serde(flatten)]
    pub all: Work,
    /// Of each operation that has been used.
    pub operations: BTreeMap<Operation, Work>,
    /// Each cause of a fallback.
    pub fallbacks: Vec<FallbackCount>,
    /// Requests to servers, retries included.
    pub remote_requests: u64,
    /// Those that repeated or resumed one which had failed.
    pub remote_retries: u64,
    /// Look-ups in the cache of a Table, a Volume or an index that found their line.
    pub cache_hits: u64,
    /// Those that had to fetch it.
    pub cache_misses: u64,
    /// The bytes of files that it holds pinned now.
    pub pinned_bytes: u64,
}

/// The totals of some calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Work {
    /// The bytes delivered.
    pub bytes: u64,
    /// Those bytes, by the route that moved them.
    pub routes: BTreeMap<Route, u64>,
    /// The calls that have ended, well or not.
    pub calls: u64,
    /// Those that failed.
    pub failed_calls: u64,
    /// The failed calls, by their cause.
    pub failures: BTreeMap<&'static str, u64>,
    /// The sum of the calls' times. Calls that overlap each count in full.
    pub seconds: f64,
}

/// How many calls, Tables and Volumes have met one cause of a fallback.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FallbackCount {
    /// The route that was planned.
    pub from: Route,
    /// The route that was taken.
    pub to: Route,
    /// The cause, as a receipt has it.
    pub reason: Cow<'static, str>,
    /// How often.
    pub count: u64,
}

/// A call that goes well only adds to atomics.
#[derive(Default)]
pub(crate) struct Totals {
    operations: [Counters; Operation::ALL.len()],
    remote_requests: AtomicU64,
    remote_retries: AtomicU64,
    cache_hits: AtomicU64,
    cache_misses: AtomicU64,
    causes: Mutex<Causes>,
}

#[derive(Default)]
struct Counters {
    calls: AtomicU64,
    nanoseconds: AtomicU64,
    bytes: [AtomicU64; Route::ALL.len()],
}

#[derive(Default)]
struct Causes {
    fallbacks: BTreeMap<(Route, Route, Cow<'static, str>), u64>,
    failures: BTreeMap<(Operation, &'static str), u64>,
    logged_failures: HashSet<(Operation, &'static str, Option<std::io::ErrorKind>)>,
}

impl Totals {
    #[inline]
    pub(crate) fn of_process() -> &'static Self {
        TOTALS.get()
    }

    /// Counts a call that has ended. Ctrl-C is no failure.
    #[inline]
    pub(super) fn add_call(&self, operation: Operation, error: Option<&Error>) {
        self.operations[operation as usize].calls.fetch_add(1, Relaxed);
        if let Some(error) = error.filter(|error| !matches!(error.kind(), ErrorKind::Interrupted)) {
            self.add_failure(operation, error);
        }
    }

    #[inline]
    pub(super) fn add_time(&self, operation: Operation, seconds: f64) {
        self.operations[operation as usize].nanoseconds.fetch_add((seconds * 1e9) as u64, Relaxed);
    }

    /// Adds what `receipt` has moved, and how.
    #[inline]
    pub(crate) fn add_transfer(&self, receipt: &Receipt) {
        for leg in &receipt.legs {
            self.operations[receipt.operation as usize].bytes[leg.route as usize].fetch_add(leg.bytes, Relaxed);
        }
        if let Some(cache) = &receipt.cache {
            self.cache_hits.fetch_add(cache.hits, Relaxed);
            self.cache_misses.fetch_add(cache.misses, Relaxed);
        }
        self.add_attempt(receipt);
    }

    /// Adds the fallbacks and requests of a transfer, which may have delivered nothing.
    #[inline]
    pub(super) fn add_attempt(&self, receipt: &Receipt) {
        self.add_requests(receipt);
        receipt.fallbacks.iter().for_each(|fallback| self.add_fallback(fallback));
    }

    #[inline]
    pub(crate) fn add_requests(&self, receipt: &Receipt) {
        if let Some(remote) = &receipt.remote {
            self.remote_requests.fetch_add(remote.requests, Relaxed);
            self.remote_retries.fetch_add(remote.retries, Relaxed);
        }
    }

    #[cold]
    fn add_fallback(&self, Fallback { from, to, reason, detail }: &Fallback) {
        let count =
            *self.causes.lock().fallbacks.entry((*from, *to, reason.clone())).and_modify(|n| *n += 1).or_insert(1);
        if count == 1 {
            tracing::warn!(target: "gpusluice", "fell back from {from} to {to} ({reason}): {detail}");
        }
    }

    #[cold]
    fn add_failure(&self, operation: Operation, error: &Error) {
        let (cause, kind) = cause_of(error);
        let mut causes = self.causes.lock();
        *causes.failures.entry((operation, cause)).or_default() += 1;
        let is_new = causes.logged_failures.insert((operation, cause, kind));
        drop(causes);
        if is_new {
            tracing::error!(target: "gpusluice", "{operation} failed ({cause}): {error}");
        }
    }

    pub(crate) fn read(&self, pinned_bytes: u64) -> Stats {
        let mut stats = Stats {
            remote_requests: self.remote_requests.load(Relaxed),
            remote_retries: self.remote_retries.load(Relaxed),
            cache_hits: self.cache_hits.load(Relaxed),
            cache_misses: self.cache_misses.load(Relaxed),
            pinned_bytes,
            ..Stats::default()
        };
        let causes = self.causes.lock();
        for (&(from, to, ref reason), &count) in &causes.fallbacks {
            stats.fallbacks.push(FallbackCount { from, to, reason: reason.clone(), count });
        }
        for (&operation, counters) in Operation::ALL.iter().zip(&self.operations) {
            let (mut own, bytes) = (Work::default(), counters.bytes.each_ref().map(|bytes| bytes.load(Relaxed)));
            let (calls, nanoseconds) = (counters.calls.load(Relaxed), counters.nanoseconds.load(Relaxed));
            for work in [&mut own, &mut stats.all] {
                for (&route, bytes) in Route::ALL.iter().zip(bytes).filter(|(_, bytes)| *bytes > 0) {
                    work.bytes += bytes;
                    *work.routes.entry(route).or_default() += bytes;
                }
                for ((_, cause), count) in causes.failures.iter().filter(|((of, _), _)| *of == operation) {
                    work.failed_calls += count;
                    *work.failures.entry(cause).or_default() += count;
                }
                work.calls += calls;
                work.seconds += nanoseconds as f64 / 1e9;
            }
            stats.operations.extend((own != Work::default()).then_some((operation, own)));
        }
        stats
    }
}

/// The cause's name, and for the system's errors which one it is.
fn cause_of(error: &Error) -> (&'static str, Option<std::io::ErrorKind>) {
    let name = match error.kind() {
        ErrorKind::Io { source, .. } => return ("io", Some(source.kind())),
        ErrorKind::PastEnd { .. } => "past-end",
        ErrorKind::Invalid(_) | ErrorKind::IdOutOfRange { .. } | ErrorKind::Closed => "bad-argument",
        ErrorKind::Format(_) => "bad-file",
        ErrorKind::RouteUnavailable { .. } => "route-unavailable",
        ErrorKind::Excluded(_) => "excluded",
        ErrorKind::Changed(_) => "file-changed",
        ErrorKind::TimedOut(_) => "timed-out",
        ErrorKind::Interrupted => "interrupted",
        ErrorKind::Device(_) => "device",
    };
    (name, None)
}
