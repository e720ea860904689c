//! A file's jobs that are running, or whose failure nobody has seen.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice_fork::InheritedLock;

use super::job::Job;
use crate::Result;
use crate::memory::Direction;

/// Adding a job, or finding those on some bytes, takes hardly longer for there being many.
#[derive(Debug, Default)]
pub(super) struct FileJobs(InheritedLock<State>);

#[derive(Debug, Default)]
struct State {
    /// By the order of their calls.
    all: BTreeMap<u64, Entry>,
    /// Reads and writes that a later call may have to wait for.
    by_start: [Index; 2],
    next: u64,
    /// The length at which settled jobs are next looked for.
    sweep_at: usize,
    /// How many entries searches have looked at since the last sweep. Once that costs more than a sweep, one is made.
    passed: AtomicUsize,
}

#[derive(Clone, Debug)]
struct Entry {
    job: Job,
    direction: Direction,
    start: u64,
}

#[derive(Debug, Default)]
struct Index {
    /// The end of each job's bytes, by their start and the job's number.
    ends: BTreeMap<(u64, u64), u64>,
    longest: u64,
}

impl Index {
    /// Those that may overlap `bytes`. They do if they end after its start.
    fn near(&self, bytes: &Range<u64>) -> impl Iterator<Item = ((u64, u64), u64)> {
        self.ends.range((bytes.start.saturating_sub(self.longest), 0)..(bytes.end, 0)).map(|(&key, &end)| (key, end))
    }
}

impl FileJobs {
    /// The jobs that must end before a call on `bytes`: one of the two writes where the other works.
    pub(super) fn before(&self, direction: Direction, bytes: &Range<u64>) -> Vec<Job> {
        let state = self.0.read();
        let sides = if direction == Direction::Write {
            &state.by_start[..]
        } else {
            &state.by_start[Direction::Write as usize..]
        };
        let mut count = 0;
        let keys = sides
            .iter()
            .flat_map(|index| index.near(bytes))
            .inspect(|_| count += 1)
            .filter(|(_, end)| *end > bytes.start);
        let jobs = keys.filter_map(|((_, number), _)| Some(state.all.get(&number)?.job.clone())).collect();
        if count > 0 && state.passed.fetch_add(count, Relaxed) > 8 * state.all.len() {
            drop(state);
            self.forget_settled();
        }
        jobs
    }

    /// `comes_last` says that it waits for the jobs [`FileJobs::before`] it. A write then stands for those that it covers.
    pub(super) fn add(&self, job: Job, (direction, bytes): (Direction, Range<u64>), comes_last: bool) {
        let mut state = self.0.write();
        for index in state.by_start.iter_mut().filter(|_| comes_last && direction == Direction::Write) {
            let covered = index.near(&bytes).filter(|((start, _), end)| bytes.start <= *start && *end <= bytes.end);
            covered.collect::<Vec<_>>().iter().for_each(|(key, _)| _ = index.ends.remove(key));
        }
        let number = state.next;
        state.next += 1;
        state.all.insert(number, Entry { job, direction, start: bytes.start });
        let index = &mut state.by_start[direction as usize];
        index.longest = index.longest.max(bytes.end - bytes.start);
        index.ends.insert((bytes.start, number), bytes.end);
        if state.all.len() > state.sweep_at {
            drop(state);
            self.forget_settled();
        }
    }

    fn forget_settled(&self) {
        // Asking a job, or dropping it, may call CUDA, which the lock's holder must not.
        let mut settled = self.0.read().all.clone();
        settled.retain(|_, entry| entry.job.is_settled());
        let mut state = self.0.write();
        for (number, Entry { direction, start, .. }) in &settled {
            state.all.remove(number);
            state.by_start[*direction as usize].ends.remove(&(*start, *number));
        }
        state.by_start.iter_mut().filter(|index| index.ends.is_empty()).for_each(|index| index.longest = 0);
        (state.sweep_at, state.passed) = (2 * state.all.len() + 3, 0.into());
    }

    /// Waits for every job, and gives the first failure that nobody has seen. The outer error is an interrupt, which
    /// leaves all failures for the next call.
    pub(super) fn settle(&self) -> Result<Result<()>> {
        let mut jobs: Vec<_> = self.0.read().all.values().map(|entry| entry.job.clone()).collect();
        jobs.retain(|job| !job.is_settled());
        jobs.iter().try_for_each(Job::wait_for_end)?;
        let results: Vec<_> = jobs.iter().map(Job::wait).collect();
        self.forget_settled();
        Ok(results.into_iter().try_for_each(|result| result.map(drop)))
    }
}
