//! The calls of a [`File`].

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gpusluice_device::{Device, Stream, release_retired};
use gpusluice_io::Source;
use gpusluice_provenance::Operation;

use super::context::Context;
use super::context::mailbox::{FEED, SCATTER};
use super::file_jobs::FileJobs;
use super::file_keys::{FileKey, keys_of};
use super::job::{Job, Owned, require_filled};
use super::named_jobs;
use super::open::OpenFile;
use super::options::FileOptions;
use super::part::Part;
use super::route::Transfer;
use super::run::Call;
use crate::handle::InheritedHandle;
use crate::memory::{Direction, MayCallCuda, OUTSIDE, refuse_capture};
use crate::record::Recording;
use crate::{Buffer, ByteRange, Location, Mode, Receipt, Result, interrupt};

/// A file that is read into, and written from, device or host memory. Any thread may call it, for any device.
///
/// ```
/// use gpusluice::{Device, DeviceChoice, File, Memory};
///
/// let file = File::open("Cargo.toml")?;
/// let memory = Memory::new(Device::open(DeviceChoice::Auto)?, file.len()? as usize)?;
/// let receipt = file.read_into(&memory, 0)?;
/// assert_eq!(memory.to_vec()?, std::fs::read("Cargo.toml")?);
/// println!("{receipt}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct File(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    handle: InheritedHandle<OpenFile>,
    mode: Mode,
    jobs: Arc<FileJobs>,
    /// The background jobs among `jobs`. A stream-ordered call waits only for these, and need not search the rest.
    background_jobs: FileJobs,
    /// How `named_jobs` knows it. None for a URL, and for a file that the library opens for itself.
    keys: Option<Vec<FileKey>>,
    /// Tells `named_jobs` whether reads may have to wait for it. False for a reader, and once `close` has ended its jobs.
    may_write: Arc<AtomicBool>,
    progress: Arc<AtomicU64>,
}

pub(super) fn whole(buffer: &Buffer, file_offset: u64) -> [ByteRange; 1] {
    [ByteRange { file_offset, buffer_offset: 0, len: buffer.len() as u64 }]
}

impl FileOptions {
    /// Opens a file.
    pub fn open(&self, location: impl Into<Location>) -> Result<File> {
        let location = location.into();
        self.open_as(&location, location.name())
    }

    /// Errors will call it `name`.
    pub(super) fn open_as(&self, location: &Location, name: &Path) -> Result<File> {
        let is_named = matches!(location, Location::Path(_)) && !self.settings.is_for_parts;
        let look_up = || is_named.then(|| keys_of([name]));
        let direction = if self.mode == Mode::Create { Direction::Write } else { Direction::Read };
        let mut keys = look_up();
        let waited = keys.iter().try_for_each(|keys| named_jobs::wait_before_file(direction, keys));
        let open = waited.and_then(|()| OpenFile::new(location, self)).map_err(|error| error.on(name))?;
        Device::in_use().for_each(preload_kernels);
        // A file that has only now been created had no inode before.
        if !matches!(keys.as_deref(), Some([.., FileKey::Inode(_)])) {
            keys = look_up();
        }
        Ok(File::over(open, name, keys))
    }
}

/// Loading waits for running kernels, which a job should not. A failure shows at the launch.
pub(super) fn preload_kernels(device: Device) {
    let _ = device.preload(&FEED).and_then(|()| device.preload(&SCATTER));
}

/// What a blocking call must wait for.
pub(super) struct Waits {
    /// Those whose work may still use the buffers.
    streams: Vec<Stream>,
    /// This file's jobs on the same bytes.
    jobs: Vec<Job>,
}

impl Waits {
    fn wait(&self) -> Result<()> {
        self.streams.iter().try_for_each(interrupt::wait_for_stream)?;
        self.jobs.iter().try_for_each(Job::wait_for_end)
    }
}

impl File {
    pub(super) fn over(open: OpenFile, name: &Path, keys: Option<Vec<FileKey>>) -> Self {
        let (mode, jobs, progress) = (open.options.mode, Arc::default(), open.progress.clone());
        let (handle, background_jobs) = (InheritedHandle::new(name.into(), open), FileJobs::default());
        let may_write = Arc::new(mode.is_writable().into());
        Self(Arc::new(Shared { handle, mode, jobs, background_jobs, keys, may_write, progress }))
    }

    /// Opens a file for reading. [`FileOptions`] has the other ways.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        FileOptions::new().open(location)
    }

    /// Creates a file, or empties it, for writing and reading.
    pub fn create(location: impl Into<Location>) -> Result<Self> {
        FileOptions::new().mode(Mode::Create).open(location)
    }

    /// Fills `buffer` from `offset`. A file that ends sooner is [`ErrorKind::PastEnd`], and the buffer is left alone.
    pub fn read_into<'a>(&self, buffer: impl Into<Buffer<'a>>, offset: u64) -> Result<Receipt> {
        let buffer = buffer.into();
        self.blocking(Direction::Read, &buffer, &whole(&buffer, offset))
    }

    /// Like [`File::read_into`], but stops at the end of the file. The receipt's `bytes` says how many came.
    pub fn read_up_to<'a>(&self, buffer: impl Into<Buffer<'a>>, offset: u64) -> Result<Receipt> {
        let buffer = buffer.into();
        // Queued writes may yet lengthen the file.
        let file_len = self.with_open(|open| {
            let part = Part::new(Direction::Read, &buffer, &whole(&buffer, offset))?;
            self.waits_of(&part, buffer.earlier_work())?.wait()?;
            open.len()
        })?;
        let len = file_len.saturating_sub(offset).min(buffer.len() as u64);
        self.read_ranges(buffer, &[ByteRange { file_offset: offset, buffer_offset: 0, len }])
    }

    /// Reads every range in one call. They may repeat and overlap in the file, but not in the buffer.
    pub fn read_ranges<'a>(&self, buffer: impl Into<Buffer<'a>>, ranges: &[ByteRange]) -> Result<Receipt> {
        self.blocking(Direction::Read, &buffer.into(), ranges)
    }

    /// Writes all of `buffer` at `offset`, lengthening the file if need be. [`File::sync`] makes it durable.
    pub fn write<'a>(&self, buffer: impl Into<Buffer<'a>>, offset: u64) -> Result<Receipt> {
        let buffer = buffer.into();
        self.blocking(Direction::Write, &buffer, &whole(&buffer, offset))
    }

    /// Writes every range in one call. They may overlap in the buffer, but not in the file.
    pub fn write_ranges<'a>(&self, buffer: impl Into<Buffer<'a>>, ranges: &[ByteRange]) -> Result<Receipt> {
        self.blocking(Direction::Write, &buffer.into(), ranges)
    }

    /// [`File::read_into`], after the work that is on `stream` and before any that follows. It returns at once.
    pub fn read_into_async(&self, buffer: impl Into<Buffer<'static>>, offset: u64, stream: &Stream) -> Result<Job> {
        let buffer = buffer.into();
        self.ordered(Direction::Read, &whole(&buffer, offset), buffer, stream)
    }

    /// [`File::read_ranges`] in stream order.
    pub fn read_ranges_async(
        &self,
        buffer: impl Into<Buffer<'static>>,
        ranges: &[ByteRange],
        stream: &Stream,
    ) -> Result<Job> {
        self.ordered(Direction::Read, ranges, buffer.into(), stream)
    }

    /// [`File::write`] in stream order.
    pub fn write_async(&self, buffer: impl Into<Buffer<'static>>, offset: u64, stream: &Stream) -> Result<Job> {
        let buffer = buffer.into();
        self.ordered(Direction::Write, &whole(&buffer, offset), buffer, stream)
    }

    /// [`File::write_ranges`] in stream order.
    pub fn write_ranges_async(
        &self,
        buffer: impl Into<Buffer<'static>>,
        ranges: &[ByteRange],
        stream: &Stream,
    ) -> Result<Job> {
        self.ordered(Direction::Write, ranges, buffer.into(), stream)
    }

    /// Waits for its jobs, and makes every write so far durable.
    pub fn sync(&self) -> Result<()> {
        self.with_open(|open| {
            self.wait_for_background_writes()?;
            let jobs = self.0.jobs.settle()?;
            open.recorder.count_failure(Operation::Write, open.sync().map_err(|error| error.on(self.path()))).and(jobs)
        })
    }

    /// Unpins the file's pages. Like freeing device memory, that waits for running kernels.
    pub fn release(&self) {
        let _ = self.with_open(Ok).inspect(|open| open.release());
        release_retired();
    }

    /// Waits for its jobs, unpins its pages, and reports the first failure that nobody has seen, or else one that the
    /// file system reports on closing. Closing again does nothing. Merely dropping a file leaves the unpinning to the
    /// process's next blocking call.
    pub fn close(&self) -> Result<()> {
        let open = self.0.handle.take();
        let jobs = self.0.jobs.settle().map_err(|error| error.on(self.path()))?;
        self.0.may_write.store(false, Relaxed);
        let closed = open.map_or(Ok(()), |open| {
            open.recorder.count_failure(Operation::Write, open.check_close().map_err(|error| error.on(self.path())))
        });
        release_retired();
        jobs.and(closed)
    }

    /// Its length in bytes, once the writes in the background have ended.
    #[expect(clippy::len_without_is_empty, reason = "the length is asked of the system, and may fail")]
    pub fn len(&self) -> Result<u64> {
        self.with_open(|open| self.wait_for_background_writes().and_then(|()| open.len()))
    }

    /// The path by which it was opened.
    pub fn path(&self) -> &Path {
        self.0.handle.path()
    }

    /// What it was opened for.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.0.handle.is_closed()
    }

    /// The bytes that all its calls have moved so far. Another thread may ask while one runs.
    pub fn progress(&self) -> u64 {
        self.0.progress.load(Relaxed)
    }

    /// Another reference to the same open file.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// The very bytes that are open, whatever its path leads to by now.
    pub(crate) fn source(&self) -> Result<Arc<dyn Source>> {
        self.with_open(|open| Ok(open.source.clone()))
    }

    /// Runs `call` on the open file, and puts the path in its error.
    pub(super) fn with_open<T>(&self, call: impl FnOnce(Arc<OpenFile>) -> Result<T>) -> Result<T> {
        self.0.handle.shared(call)
    }

    fn blocking(&self, direction: Direction, buffer: &Buffer, ranges: &[ByteRange]) -> Result<Receipt> {
        let receipt = self.with_open(|open| {
            let transfer = |recording: &mut Recording| {
                let part = Part::new(direction, buffer, ranges)?;
                open.admit(&part)?;
                self.wait_for_turn(&part, buffer.earlier_work(), recording)?;
                let call = Call { open: &open, part: &part, context: Context::Blocking(MayCallCuda::as_caller()) };
                Transfer { call, pinned: None, parts: 1 }.run(recording)
            };
            let (recorder, operation) = (&open.recorder, direction.operation());
            recorder
                .counting(operation, || recorder.measure(operation, transfer).map_err(|error| error.on(self.path())))
        });
        release_retired();
        receipt
    }

    /// The jobs that must end before a call on `bytes`: its own, and those that name its file.
    pub(super) fn jobs_before(&self, direction: Direction, bytes: &Range<u64>) -> Vec<Job> {
        let mut jobs = self.0.jobs.before(direction, bytes);
        jobs.extend(self.0.keys.iter().flat_map(|keys| named_jobs::before_file(direction, keys)));
        jobs
    }

    /// Waits for the background jobs among [`File::jobs_before`].
    fn wait_for_background(&self, direction: Direction, bytes: &Range<u64>) -> Result<()> {
        let Some(keys) = self.0.keys.as_ref().filter(|_| !bytes.is_empty()) else { return Ok(()) };
        self.0.background_jobs.before(direction, bytes).iter().try_for_each(Job::wait_for_end)?;
        named_jobs::wait_before_file(direction, keys)
    }

    fn wait_for_background_writes(&self) -> Result<()> {
        self.wait_for_background(Direction::Read, &(0..u64::MAX))
    }

    /// Lists `job` for later calls to wait for. A background job must itself follow all of [`File::jobs_before`].
    pub(super) fn add_job(&self, job: Job, bytes: (Direction, Range<u64>), is_background: bool) {
        self.0.jobs.add(job.clone(), bytes.clone(), is_background);
        let Some(keys) = &self.0.keys else { return };
        named_jobs::add_file(keys, &self.0.jobs, &self.0.may_write);
        if is_background {
            self.0.background_jobs.add(job, bytes, true);
        }
    }

    fn waits_of(&self, part: &Part, streams: impl IntoIterator<Item = Stream>) -> Result<Waits> {
        let mut waits = Waits { streams: Vec::new(), jobs: self.jobs_before(part.direction, &part.hull) };
        for stream in streams {
            refuse_capture(&stream, OUTSIDE)?;
            waits.streams.extend((!stream.is_idle()?).then_some(stream));
        }
        Ok(waits)
    }

    /// Waits for the work on `streams`, which may still use the buffers, and for this file's jobs on the same bytes.
    pub(super) fn wait_for_turn(
        &self,
        part: &Part,
        streams: impl IntoIterator<Item = Stream> + Clone,
        recording: &mut Recording,
    ) -> Result<()> {
        let waits = self.waits_of(part, streams.clone())?;
        if !(waits.streams.is_empty() && waits.jobs.is_empty()) {
            recording.leaving_out(|| waits.wait())?;
        }
        match part.direction {
            Direction::Write => streams.into_iter().try_for_each(|stream| require_filled(&stream)),
            Direction::Read => Ok(()),
        }
    }

    fn ordered(
        &self,
        direction: Direction,
        ranges: &[ByteRange],
        buffer: Buffer<'static>,
        stream: &Stream,
    ) -> Result<Job> {
        let part = Part::new(direction, &buffer, ranges).map_err(|error| error.on(self.path()))?;
        self.queue(part, Owned::Buffers(vec![buffer.without_stream()]), stream)
    }

    pub(super) fn queue(&self, part: Part, memory: Owned, stream: &Stream) -> Result<Job> {
        let bytes = (part.direction, part.hull.clone());
        let job = self.with_open(|open| {
            open.admit(&part)?;
            // Its workers cannot wait for a background job, whose CUDA calls may wait for their kernel.
            self.wait_for_background(part.direction, &part.hull)?;
            Job::queue(self.0.handle.path().clone(), open, part, memory, stream)
        })?;
        self.add_job(job.clone(), bytes, false);
        Ok(job)
    }
}
