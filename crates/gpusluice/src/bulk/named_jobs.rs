//! Keeps calls that name a file in order with the background jobs that name it too, and with Files opened by that name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use gpusluice_fork::{Mutex, PerProcess};

use super::file_jobs::FileJobs;
use super::job::Job;
use crate::memory::Direction;
use crate::{Location, Result};

/// By absolute path.
static JOBS: PerProcess<Mutex<HashMap<PathBuf, Jobs>>> = PerProcess::new();
/// Until a job has named a file, a File's calls need not take the lock.
static HAS_HAD_ANY: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Jobs {
    /// The last write by name, and the reads by name since.
    write: Option<Job>,
    reads: Vec<Job>,
    /// Those of the Files that were opened by this path.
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

/// The jobs that a call on `paths` must follow.
pub(super) fn before<'a>(direction: Direction, paths: impl Iterator<Item = &'a Path>) -> Vec<Job> {
    let (mut jobs, mut earlier, mut of_files) = (JOBS.get().lock(), Vec::new(), Vec::new());
    if jobs.is_empty() {
        return earlier;
    }
    for path in paths.filter_map(|path| std::path::absolute(path).ok()) {
        let Some(known) = jobs.get_mut(&path) else { continue };
        earlier.extend(known.named_before(direction));
        of_files.extend(known.of_files.iter().filter_map(Weak::upgrade));
    }
    drop(jobs);
    earlier.extend(of_files.iter().flat_map(|jobs| jobs.before(direction, &(0..u64::MAX))));
    earlier
}

/// Waits for the jobs that are writing any of `locations`.
pub(crate) fn wait_for_writes(locations: &[Location]) -> Result<()> {
    before(Direction::Read, locations.iter().map(Location::name)).iter().try_for_each(Job::wait_for_end)
}

/// The jobs by name that a File must follow. `path` is absolute.
pub(super) fn before_file(direction: Direction, path: &Path) -> Vec<Job> {
    if !HAS_HAD_ANY.load(SeqCst) {
        return Vec::new();
    }
    JOBS.get().lock().get_mut(path).map_or(Vec::new(), |known| known.named_before(direction).collect())
}

/// Waits for the jobs that [`before_file`] gives.
pub(super) fn wait_before_file(direction: Direction, path: &Path) -> Result<()> {
    before_file(direction, path).iter().try_for_each(Job::wait_for_end)
}

/// `job` follows all that [`before`] gave.
pub(super) fn add(job: &Job, direction: Direction, paths: Vec<PathBuf>) {
    if paths.is_empty() {
        return;
    }
    HAS_HAD_ANY.store(true, SeqCst);
    let mut jobs = JOBS.get().lock();
    make_room(&mut jobs, paths.len());
    for path in paths {
        let Jobs { write, reads, .. } = jobs.entry(path).or_default();
        if direction == Direction::Write {
            (*write, *reads) = (Some(job.clone()), Vec::new());
            continue;
        }
        if reads.len() == reads.capacity() {
            reads.retain(|read| !read.done());
            reads.reserve(reads.len());
        }
        reads.push(job.clone());
    }
}

/// Makes calls that name `path` follow a File's jobs. `path` is absolute.
pub(super) fn add_file(path: &Path, own: &Arc<FileJobs>) {
    let (mut jobs, own) = (JOBS.get().lock(), Arc::downgrade(own));
    if !jobs.get(path).is_some_and(|known| known.of_files.iter().any(|other| other.ptr_eq(&own))) {
        make_room(&mut jobs, 1);
        let of_files = &mut jobs.entry(path.into()).or_default().of_files;
        of_files.retain(|other| other.strong_count() > 0);
        of_files.push(own);
    }
}

/// Forgets what is over only when the map would grow, and then leaves as much room again, so that the cost stays linear.
fn make_room(jobs: &mut HashMap<PathBuf, Jobs>, more: usize) {
    if jobs.len() + more > jobs.capacity() {
        jobs.retain(|_, known| !known.is_over());
        jobs.reserve(jobs.len() + more);
    }
}
