//! Keeps calls that name a file in order with the background jobs that name it too, and with Files opened by a name.
//!
//! Looking a path up may take a network's round trip, so that is put off until a call could conflict with a job.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use gpusluice_fork::{Mutex, PerProcess};

use super::file_jobs::FileJobs;
use super::file_keys::{FileKey, keys_of};
use super::job::Job;
use crate::memory::Direction;
use crate::{Location, Result};

/// A write first drops finished jobs from the map, which may spare it the lookups, if that has at most this many keys a path.
const KEYS_SWEPT_A_LOOKUP: usize = 16;

static JOBS: PerProcess<Mutex<AllJobs>> = PerProcess::new();
/// Until a job has named a file, a File's calls need not take the lock.
static HAS_HAD_ANY: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct AllJobs {
    by_key: HashMap<FileKey, Jobs>,
    /// Jobs whose paths have yet to be looked up, oldest first. All are later than those of `by_key`.
    recent: VecDeque<Arc<NamedJob>>,
    /// The writes by name that may be running.
    writes: Vec<Job>,
    /// For each File that has had a job, whether it may still write.
    writers: Vec<Weak<AtomicBool>>,
}

struct NamedJob {
    job: Job,
    direction: Direction,
    paths: Vec<PathBuf>,
    keys: OnceLock<Vec<FileKey>>,
}

#[derive(Default)]
struct Jobs {
    /// The last write by name, and the reads by name since.
    write: Option<Job>,
    reads: Vec<Job>,
    /// Those of the Files that have this key.
    of_files: Vec<Weak<FileJobs>>,
}

impl Jobs {
    fn named_before(&mut self, direction: Direction) -> impl Iterator<Item = Job> {
        self.write.take_if(|write| write.done());
        let reads = match direction {
            Direction::Read => &[][..],
            Direction::Write => {
                self.reads.retain(|read| !read.done());
                &self.reads
            }
        };
        self.write.iter().chain(reads).cloned()
    }

    fn is_over(&self) -> bool {
        self.write.iter().chain(self.reads.iter().rev()).all(Job::done) && self.of_files.iter().all(is_dropped)
    }
}

fn is_dropped(jobs: &Weak<FileJobs>) -> bool {
    jobs.strong_count() == 0
}

fn writes_no_more(may_write: &Weak<AtomicBool>) -> bool {
    may_write.upgrade().is_none_or(|may_write| !may_write.load(Relaxed))
}

impl AllJobs {
    fn has_named_write(&mut self) -> bool {
        while self.writes.pop_if(|write| write.done()).is_some() {}
        !self.writes.is_empty()
    }

    /// Whether a call on `count` paths may have any job to follow.
    fn may_conflict(&mut self, direction: Direction, count: usize) -> bool {
        if direction == Direction::Read {
            while self.writers.pop_if(|writer| writes_no_more(writer)).is_some() {}
            return self.has_named_write() || !self.writers.is_empty();
        }
        if self.by_key.len() <= KEYS_SWEPT_A_LOOKUP * count {
            self.by_key.retain(|_, known| !known.is_over());
        }
        !(self.by_key.is_empty() && self.recent.is_empty())
    }

    fn insert(&mut self, key: &FileKey, NamedJob { job, direction, .. }: &NamedJob) {
        let Jobs { write, reads, .. } = self.of(key.clone());
        match direction {
            Direction::Read => push_and_sweep(reads, job.clone(), Job::done),
            Direction::Write => (*write, *reads) = (Some(job.clone()), Vec::new()),
        }
    }

    /// The jobs of `key`, added if it is new. A full map is swept first, as [`push_and_sweep`] sweeps a list.
    fn of(&mut self, key: FileKey) -> &mut Jobs {
        if self.by_key.len() == self.by_key.capacity() {
            self.by_key.retain(|_, known| !known.is_over());
            self.by_key.reserve(self.by_key.len());
        }
        self.by_key.entry(key).or_default()
    }
}

/// Moves the jobs of `recent` to `by_key`. The lock is not held while the file system is asked.
fn look_up_recent() {
    let recent = Vec::from_iter(JOBS.get().lock().recent.iter().cloned());
    for named in &recent {
        let running = named.paths.iter().take_while(|_| !named.job.done());
        let keys = named.keys.get_or_init(|| keys_of(running.map(PathBuf::as_path)));
        let mut jobs = JOBS.get().lock();
        if jobs.recent.front().is_some_and(|first| Arc::ptr_eq(first, named)) {
            jobs.recent.pop_front();
            keys.iter().for_each(|key| jobs.insert(key, named));
        }
    }
}

/// Adds `item`. If the list is full, it first drops what is over, and leaves as much room again, so the cost stays linear.
fn push_and_sweep<T>(list: &mut Vec<T>, item: T, is_over: impl Fn(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(|earlier| !is_over(earlier));
        list.reserve(list.len());
    }
    list.push(item);
}

/// The jobs that a call on `paths` must follow.
pub(super) fn before<'a>(direction: Direction, paths: impl ExactSizeIterator<Item = &'a Path>) -> Vec<Job> {
    if paths.len() == 0 || !JOBS.get().lock().may_conflict(direction, paths.len()) {
        return Vec::new();
    }
    let keys = keys_of(paths);
    let mut earlier = before_file(direction, &keys);
    let jobs = JOBS.get().lock();
    let known = keys.iter().filter_map(|key| jobs.by_key.get(key));
    let of_files: Vec<_> = known.flat_map(|known| &known.of_files).filter_map(Weak::upgrade).collect();
    drop(jobs);
    earlier.extend(of_files.iter().flat_map(|jobs| jobs.before(direction, &(0..u64::MAX))));
    earlier
}

/// Waits for the jobs that are writing any of `locations`.
pub(crate) fn wait_for_writes(locations: &[Location]) -> Result<()> {
    before(Direction::Read, locations.iter().map(Location::name)).iter().try_for_each(Job::wait_for_end)
}

/// The jobs by name that a File with these keys must follow.
pub(super) fn before_file(direction: Direction, keys: &[FileKey]) -> Vec<Job> {
    if !HAS_HAD_ANY.load(SeqCst) || direction == Direction::Read && !JOBS.get().lock().has_named_write() {
        return Vec::new();
    }
    look_up_recent();
    let (mut jobs, mut earlier) = (JOBS.get().lock(), Vec::new());
    for key in keys {
        earlier.extend(jobs.by_key.get_mut(key).into_iter().flat_map(|known| known.named_before(direction)));
    }
    earlier
}

/// Waits for the jobs that [`before_file`] gives.
pub(super) fn wait_before_file(direction: Direction, keys: &[FileKey]) -> Result<()> {
    before_file(direction, keys).iter().try_for_each(Job::wait_for_end)
}

/// `job` follows all that [`before`] gave. `paths` are absolute.
pub(super) fn add(job: &Job, direction: Direction, paths: Vec<PathBuf>) {
    if paths.is_empty() {
        return;
    }
    HAS_HAD_ANY.store(true, SeqCst);
    let mut jobs = JOBS.get().lock();
    while jobs.recent.front().is_some_and(|first| first.job.done()) {
        jobs.recent.pop_front();
    }
    jobs.recent.push_back(Arc::new(NamedJob { job: job.clone(), direction, paths, keys: OnceLock::new() }));
    if direction == Direction::Write {
        push_and_sweep(&mut jobs.writes, job.clone(), Job::done);
    }
}

/// Makes calls that name a File follow its jobs.
pub(super) fn add_file(keys: &[FileKey], own: &Arc<FileJobs>, may_write: &Arc<AtomicBool>) {
    let (mut jobs, own) = (JOBS.get().lock(), Arc::downgrade(own));
    let known = keys.first().and_then(|key| jobs.by_key.get(key));
    if known.is_some_and(|known| known.of_files.iter().any(|other| other.ptr_eq(&own))) {
        return;
    }
    keys.iter().for_each(|key| push_and_sweep(&mut jobs.of(key.clone()).of_files, own.clone(), is_dropped));
    push_and_sweep(&mut jobs.writers, Arc::downgrade(may_write), writes_no_more);
}
