//! Keeps calls that name a file in order with the background jobs that name it too, and with Files opened by a name.
//!
//! Looking a path up may take a network's round trip, so that is put off until a call could conflict with a job.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use gpusluice_fork::{Mutex, PerProcess};

use super::file_jobs::FileJobs;
use super::file_keys::{FileKey, keys_of};
use super::job::Job;
use crate::memory::Direction;
use crate::{Location, Result};

static JOBS: PerProcess<Mutex<AllJobs>> = PerProcess::new();
/// Until a job has named a file, a File's calls need not take the lock.
static HAS_HAD_ANY: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct AllJobs {
    by_key: HashMap<FileKey, Jobs>,
    /// Jobs whose paths have yet to be looked up, oldest first. All are later than those of `by_key`.
    recent: Vec<(Job, Direction, Vec<PathBuf>)>,
    /// The writes by name that may be running.
    writes: Vec<Job>,
    /// The jobs of the Files that may write.
    writable_files: Vec<Weak<FileJobs>>,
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

    fn is_over(&mut self) -> bool {
        self.named_before(Direction::Write).next().is_none()
            && self.of_files.iter().all(|jobs| jobs.strong_count() == 0)
    }
}

impl AllJobs {
    fn has_named_write(&mut self) -> bool {
        while self.writes.pop_if(|write| write.done()).is_some() {}
        !self.writes.is_empty()
    }

    /// Whether a call on `count` paths may have any job to follow.
    fn may_conflict(&mut self, direction: Direction, count: usize) -> bool {
        if direction == Direction::Read {
            while self.writable_files.pop_if(|jobs| jobs.strong_count() == 0).is_some() {}
            return self.has_named_write() || !self.writable_files.is_empty();
        }
        self.look_up_recent();
        // A sweep costs less than looking up that many paths.
        if self.by_key.len() <= 16 * count {
            self.by_key.retain(|_, known| !known.is_over());
        }
        !self.by_key.is_empty()
    }

    /// Moves the jobs of `recent` to `by_key`.
    fn look_up_recent(&mut self) {
        for (job, direction, paths) in std::mem::take(&mut self.recent).into_iter().filter(|(job, ..)| !job.done()) {
            for key in paths.iter().flat_map(|path| keys_of(path)) {
                let Jobs { write, reads, .. } = self.of(key);
                match direction {
                    Direction::Read => push_and_sweep(reads, job.clone(), Job::done),
                    Direction::Write => (*write, *reads) = (Some(job.clone()), Vec::new()),
                }
            }
        }
    }

    /// Forgets what is over only when the map would grow, and then leaves as much room again, so that the cost stays linear.
    fn of(&mut self, key: FileKey) -> &mut Jobs {
        if self.by_key.len() == self.by_key.capacity() {
            self.by_key.retain(|_, known| !known.is_over());
            self.by_key.reserve(self.by_key.len());
        }
        self.by_key.entry(key).or_default()
    }
}

/// As [`AllJobs::of`] does, for a list.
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
    let keys: Vec<_> = paths.flat_map(keys_of).collect();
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
    if !HAS_HAD_ANY.load(SeqCst) {
        return Vec::new();
    }
    let (mut jobs, mut earlier) = (JOBS.get().lock(), Vec::new());
    if direction == Direction::Write || jobs.has_named_write() {
        jobs.look_up_recent();
        for key in keys {
            earlier.extend(jobs.by_key.get_mut(key).into_iter().flat_map(|known| known.named_before(direction)));
        }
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
    push_and_sweep(&mut jobs.recent, (job.clone(), direction, paths), |(job, ..)| job.done());
    if direction == Direction::Write {
        push_and_sweep(&mut jobs.writes, job.clone(), Job::done);
    }
}

/// Makes calls that name a File follow its jobs.
pub(super) fn add_file(keys: &[FileKey], own: &Arc<FileJobs>, is_writable: bool) {
    let (mut jobs, own) = (JOBS.get().lock(), Arc::downgrade(own));
    let known = keys.first().and_then(|key| jobs.by_key.get(key));
    if known.is_some_and(|known| known.of_files.iter().any(|other| other.ptr_eq(&own))) {
        return;
    }
    let is_dropped = |jobs: &Weak<FileJobs>| jobs.strong_count() == 0;
    keys.iter().for_each(|key| push_and_sweep(&mut jobs.of(key.clone()).of_files, own.clone(), is_dropped));
    if is_writable {
        push_and_sweep(&mut jobs.writable_files, own, is_dropped);
    }
}
