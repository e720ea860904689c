//! Many small files as one source, so that they share tasks and copies. A file is open only while it is being read.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpusluice_fork::Mutex;
use gpusluice_io::local::{Share, is_fuse, is_in_memory, length_of, read_exact_at};
use gpusluice_io::{Channel, Geometry, Origin, Reply, Request, Source, Version};
use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::context::mailbox::MOST_WORKERS;
use crate::memory::{Direction, SLOT_BYTES};
use crate::record::ResidentBytes;
use crate::{Error, ErrorKind};

/// How far apart the files lie in the source. No task is longer, so none of them is cut for lying where it does.
pub(super) const STRIDE: u64 = 1 << 30;
const _: () = assert!(STRIDE >= SLOT_BYTES);

/// File number `n` starts at `n * STRIDE`, with the first byte that is wanted of it.
#[derive(Debug)]
pub(super) struct SmallFiles {
    files: Vec<SmallFile>,
    /// The most descriptors that one channel keeps open, for reads that are at the drive.
    descriptors: usize,
    is_in_memory: bool,
    /// Not under FUSE, whose reads may pass the page cache by. They would then fetch each byte again, and Linux would
    /// take a short answer to its own fetch for the end of the file.
    fetches_ahead: bool,
    pub(super) resident: Mutex<ResidentBytes>,
    /// The first failure, which names its own file and bytes.
    pub(super) failure: OnceLock<Error>,
}

#[derive(Debug)]
pub(super) struct SmallFile {
    path: PathBuf,
    /// Of the first byte that is wanted.
    offset: u64,
    /// The bytes that no request has had yet, and the descriptor that its requests share. Otherwise a file that is
    /// replaced meanwhile would give some bytes of each.
    rest: Mutex<(usize, Option<Arc<File>>)>,
}

impl SmallFile {
    pub(super) fn new(path: PathBuf, offset: u64, len: usize) -> Self {
        Self { path, offset, rest: Mutex::new((len, None)) }
    }

    fn open_for(&self, len: usize) -> io::Result<Arc<File>> {
        let (left, shared) = &mut *self.rest.lock();
        // Opening a pipe that has taken the file's name would otherwise wait.
        let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path).map(Arc::new);
        let file = shared.take().map_or_else(open, Ok)?;
        *left = left.saturating_sub(len);
        *shared = (*left > 0).then(|| file.clone());
        Ok(file)
    }
}

impl SmallFiles {
    /// `descriptors` is for all its channels together. `sample` is one of the files.
    pub(super) fn new(files: Vec<SmallFile>, descriptors: usize, sample: &File) -> Self {
        let is_in_memory = is_in_memory(sample);
        let fetches_ahead = !is_in_memory && !is_fuse(sample);
        let descriptors = (descriptors / MOST_WORKERS).max(1);
        Self { files, descriptors, is_in_memory, fetches_ahead, resident: Mutex::default(), failure: OnceLock::new() }
    }

    fn place_of(&self, request: &Request) -> (&SmallFile, u64) {
        let file = &self.files[(request.offset / STRIDE) as usize];
        (file, file.offset + request.offset % STRIDE)
    }

    fn reply(&self, request: Request, file: Option<&File>, result: io::Result<()>) -> Reply {
        let outcome = result.map(|()| Origin::Buffered).map_err(|error| {
            let (SmallFile { path, .. }, offset) = self.place_of(&request);
            let range = offset..offset + request.needed as u64;
            let error = match file.map(length_of) {
                Some(Ok(len)) if len < range.end => ErrorKind::PastEnd { range, len }.into(),
                Some(_) => Direction::Read.failed(range, error),
                None => Error::io("open it", error),
            };
            io::Error::other(self.failure.get_or_init(|| error.on(path)).clone())
        });
        request.reply(outcome)
    }
}

impl Source for SmallFiles {
    fn version(&self) -> io::Result<Version> {
        Ok(Version::new(self.files.len() as u64 * STRIDE, 0))
    }

    fn geometry(&self) -> Geometry {
        Geometry { channels: MOST_WORKERS, ..Geometry::default() }
    }

    fn channel(&self, _at: Version) -> io::Result<Box<dyn Channel + '_>> {
        Ok(Box::new(Reads { files: self, at_drive: Default::default(), resident: ResidentBytes::default() }))
    }
}

struct Reads<'a> {
    files: &'a SmallFiles,
    /// Those whose pages the kernel is fetching, oldest first, each with the bytes that it has had.
    at_drive: std::collections::VecDeque<(Request, Arc<File>, usize)>,
    resident: ResidentBytes,
}

impl Reads<'_> {
    /// # Safety
    /// The request's memory is valid.
    unsafe fn begin(&mut self, request: Request, replies: &mut Vec<Reply>) {
        let ((small, offset), len) = (self.files.place_of(&request), request.needed);
        let file = match small.open_for(len) {
            Ok(file) => file,
            Err(error) => return replies.push(self.files.reply(request, None, Err(error))),
        };
        let memory = request.payload.contiguous().unwrap_or(std::ptr::dangling_mut());
        // SAFETY: the caller's promise. A task's requests are each in one piece, of staging that nothing else uses.
        let slice = IoSliceMut::new(unsafe { std::slice::from_raw_parts_mut(memory, len) });
        let (had, resident) = match preadv2(&file, &mut [slice], offset, ReadWriteFlags::NOWAIT) {
            Ok(had) => (had, Some(had as f64 / len as f64)),
            Err(Errno::AGAIN) => (0, Some(0.0)),
            Err(_) => (0, self.files.is_in_memory.then_some(1.0)),
        };
        self.resident.count(len as u64, resident.map(|resident| Share { resident, estimated: had < len && had > 0 }));
        if had < len && self.files.fetches_ahead {
            let _ = fadvise(&file, offset + had as u64, ((len - had) as u64).try_into().ok(), Advice::WillNeed);
        }
        self.at_drive.push_front((request, file, had));
        if had == len || !self.files.fetches_ahead {
            self.finish_one(replies);
        } else {
            self.at_drive.rotate_left(1);
        }
    }

    /// Waits for the first of `at_drive`.
    fn finish_one(&mut self, replies: &mut Vec<Reply>) {
        let Some((request, file, had)) = self.at_drive.pop_front() else { return };
        let ((_, offset), len) = (self.files.place_of(&request), request.needed);
        let memory = request.payload.contiguous().unwrap_or(std::ptr::dangling_mut()).wrapping_add(had);
        // SAFETY: the rest of a request that has had no reply.
        let read = unsafe { read_exact_at(&file, memory, len - had, offset + had as u64) };
        // A truncation zeroes the tail of a page, and whoever is copying that page takes the zeros for data.
        let is_whole = |()| match length_of(&file)? >= offset + len as u64 {
            true => Ok(()),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        };
        replies.push(self.files.reply(request, Some(&file), read.and_then(is_whole)));
    }
}

impl Channel for Reads<'_> {
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        for request in requests.drain(..) {
            if self.at_drive.len() >= self.files.descriptors {
                self.finish_one(replies);
            }
            // SAFETY: the caller's promise.
            unsafe { self.begin(request, replies) };
        }
    }

    fn collect(&mut self, wanted: usize, _patience: Duration, replies: &mut Vec<Reply>) {
        (0..wanted).for_each(|_| self.finish_one(replies));
    }
}

impl Drop for Reads<'_> {
    fn drop(&mut self) {
        self.files.resident.lock().add(self.resident);
    }
}
