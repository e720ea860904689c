//! How many requests one server has in flight.
//!
//! The limit doubles with each round trip for as long as requests wait for it and take no longer than they did when there
//! were few. Once they take much longer, the link or the server is full, and it falls. Throttling halves it.
//!
//! A [long GET](crate::stretches) counts against that limit only for its first step. Long GETs also have a fixed limit of their own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpusluice_fork::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const FIRST: usize = 32;
const LEAST: usize = 4;
const MOST: usize = 256;
/// The limit grows while requests take less than this many times their best time.
const UNHURRIED: f64 = 2.0;
/// It falls while they take more than this many times.
const CROWDED: f64 = 4.0;
/// Requests that were sent together are throttled together, which counts once.
const BETWEEN_HALVINGS: Duration = Duration::from_millis(200);
/// The limit does not grow for this long after throttling.
const AFTER_HALVING: Duration = Duration::from_secs(2);
/// Where a request takes longer than this, in seconds, the link is full, and long GETs would only add connections.
const QUICK: f64 = 0.25;

#[derive(Debug)]
pub(crate) struct Limiter {
    free: Semaphore,
    long_gets: Arc<Semaphore>,
    most: usize,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    limit: usize,
    /// In use or free. After a fall there are more than the limit, until enough have come back.
    permits: usize,
    /// For each power of four in length: the moving mean of requests' times, and the least that this has been.
    times: [Option<(f64, f64)>; 32],
    halved_at: Option<Instant>,
}

pub(crate) struct Permit<'a> {
    limiter: &'a Limiter,
    since: Instant,
}

impl Limiter {
    /// A connection is a descriptor, so by default they take at most a quarter of those.
    pub(crate) fn new(most: Option<usize>) -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let most = most.unwrap_or(descriptors.map_or(MOST, |limit| MOST.min(limit as usize / 4))).max(1);
        let limit = FIRST.min(most);
        let state = Mutex::new(State { limit, permits: limit, times: [None; 32], halved_at: None });
        Self { free: Semaphore::new(limit), long_gets: Semaphore::new(MOST).into(), most, state }
    }

    /// False where the program, or its limit on descriptors, has asked for few connections, or the server
    /// cannot answer many at once.
    pub(crate) fn allows_long_gets(&self) -> bool {
        self.most >= MOST && !self.long_gets.is_closed()
    }

    pub(crate) fn stop_long_gets(&self) {
        self.long_gets.close();
    }

    /// A place for a long GET that is read `bytes` at a time, if such requests have been quick.
    pub(crate) fn admit_long_get(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        let state = self.state.lock();
        let is_quick = state.times[class_of(bytes)].is_some_and(|(mean, _)| mean < QUICK);
        (is_quick && !state.was_halved_within(AFTER_HALVING))
            .then(|| self.long_gets.clone().try_acquire_owned().ok())?
    }

    pub(crate) async fn admit(&self) -> Permit<'_> {
        // It is never closed.
        _ = self.free.acquire().await.map(|permit| permit.forget());
        Permit { limiter: self, since: Instant::now() }
    }

    fn note(&self, bytes: u64, seconds: f64) {
        let state = &mut *self.state.lock();
        let (mean, best) = state.times[class_of(bytes)].get_or_insert((seconds, seconds));
        *mean += (seconds - *mean) / 8.0;
        *best = best.min(*mean);
        if *mean > *best * CROWDED {
            state.limit = state.limit.min((state.limit - 1).max(FIRST / 2));
        } else if *mean < *best * UNHURRIED
            && self.free.available_permits() == 0
            && !state.was_halved_within(AFTER_HALVING)
        {
            state.limit = self.most.min(state.limit + 1);
        }
    }

    pub(crate) fn halve(&self) {
        let mut state = self.state.lock();
        if !state.was_halved_within(BETWEEN_HALVINGS) {
            (state.limit, state.halved_at) = (state.limit.min((state.limit / 2).max(LEAST)), Some(Instant::now()));
        }
    }
}

fn class_of(bytes: u64) -> usize {
    bytes.max(1).ilog(4) as usize
}

impl State {
    fn was_halved_within(&self, time: Duration) -> bool {
        self.halved_at.is_some_and(|then| then.elapsed() < time)
    }
}

impl Permit<'_> {
    pub(crate) fn succeeded(self, bytes: u64) {
        self.limiter.note(bytes, self.since.elapsed().as_secs_f64());
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut state = self.limiter.state.lock();
        let freed = (state.limit + 1).saturating_sub(state.permits);
        state.permits = state.permits + freed - 1;
        self.limiter.free.add_permits(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_time_that_requests_take() {
        let limiter = Limiter::new(Some(100));
        let limit_after = |seconds| {
            (0..200).for_each(|_| limiter.note(1 << 20, seconds));
            limiter.state.lock().limit
        };
        assert_eq!(limit_after(0.03), FIRST, "nothing waits for it");
        limiter.free.forget_permits(FIRST);
        assert_eq!([0.03, 0.09].map(limit_after), [100, 100]);
        limiter.halve();
        limiter.halve();
        assert_eq!([0.03, 0.5].map(limit_after), [50, FIRST / 2]);
    }
}
