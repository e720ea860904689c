//! Reading or writing any number of files in one call, with few of them open at a time.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpusluice_io::local::{Inode, LocalFile, mapped_files};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::context::mailbox::MOST_WORKERS;
use super::file::{File, preload_kernels};
use super::job::{Job, require_filled};
use super::named_jobs;
use super::open::OpenFile;
use super::options::FileOptions;
use super::plan::thresholds::{FILES_A_WORKER, SMALL_FILE_BYTES, URLS_AT_ONCE};
use super::run::map_side_by_side;
use super::small_files::{STRIDE, SmallFile, SmallFiles};
use super::transfers::Transfers;
use crate::memory::{Direction, EarlierWork, MayCallCuda, OUTSIDE, wait_for};
use crate::record::Recording;
use crate::{Buffer, Device, Error, ErrorKind, Location, Mode, Place, Receipt, Result, Route, RouteRequest, Stream};

/// Files by name or already open, each with one buffer, for [`FileOptions::read_many`] and its like.
///
/// ```
/// use gpusluice::{FileOptions, ManyFiles};
///
/// let (mut first, mut second) = (vec![0; 9], vec![0; 5]);
/// let mut files = ManyFiles::new();
/// files.add("Cargo.toml", &mut first, 0);
/// files.add("build.rs", &mut second, 4);
/// assert_eq!(FileOptions::new().read_many(files)?.bytes, 14);
/// assert_eq!(second, std::fs::read("build.rs")?[4..9]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct ManyFiles<'a> {
    open: Transfers<'a>,
    named: Vec<Named<'a>>,
    /// Of the buffers of `named`.
    streams: EarlierWork,
    /// The memory of each entry of `open`, and its file's name.
    open_memory: Vec<(Range<u64>, PathBuf)>,
    /// The local files of `open`.
    open_inodes: Vec<Inode>,
}

#[derive(Debug)]
struct Named<'a> {
    location: Location,
    buffer: Buffer<'a>,
    offset: u64,
}

/// What is found out about an entry before anything moves.
#[derive(Clone, Copy)]
struct Found {
    /// None for a source that is not a local file.
    drive: Option<u64>,
    /// None for a file that is yet to be created.
    inode: Option<u64>,
}

impl<'a> ManyFiles<'a> {
    /// A list of nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pairs `buffer` with the bytes at `offset` of a file that the call opens. A write replaces the whole file, as the
    /// mode `w` does, so its offset must be 0.
    pub fn add(&mut self, location: impl Into<Location>, buffer: impl Into<Buffer<'a>>, offset: u64) {
        let buffer = buffer.into();
        self.streams.add(&buffer);
        self.named.push(Named { location: location.into(), buffer: buffer.unordered(), offset });
    }

    /// Pairs `buffer` with the bytes at `offset` of a file that is open, whose own settings apply.
    pub fn add_open(&mut self, file: &File, buffer: impl Into<Buffer<'a>>, offset: u64) -> Result<()> {
        let buffer = buffer.into();
        self.open_memory.push((span_of(&buffer), file.path().into()));
        self.open_inodes.extend(file.source()?.local().map(LocalFile::inode));
        self.open.add_whole(file, buffer, offset)
    }

    fn refuse_overlap(&self, direction: Direction) -> Result<()> {
        let named = self.named.iter().map(|entry| (span_of(&entry.buffer), entry.location.name()));
        let all = named.chain(self.open_memory.iter().map(|(span, name)| (span.clone(), &**name)));
        let mut filled: Vec<_> = all.filter(|(span, _)| direction == Direction::Read && !span.is_empty()).collect();
        filled.sort_unstable_by_key(|(span, _)| span.start);
        filled.windows(2).find(|pair| pair[0].0.end > pair[1].0.start).map_or(Ok(()), |pair| {
            Err(Error::invalid(format!("its buffer overlaps that of {}", pair[0].1.display())).on(pair[1].1))
        })
    }
}

fn span_of(buffer: &Buffer) -> Range<u64> {
    buffer.address()..buffer.address() + buffer.len() as u64
}

impl FileOptions {
    /// Fills each buffer from its file, and keeps every drive busy at once. A file that is missing or too short is an
    /// error that names it, before any file that is given by name has been read.
    pub fn read_many(&self, files: ManyFiles) -> Result<Receipt> {
        self.many(Direction::Read, files)
    }

    /// Writes each buffer to its file, and keeps every drive busy at once. Like a [`File`]'s, the writes are not yet
    /// durable.
    pub fn write_many(&self, files: ManyFiles) -> Result<Receipt> {
        self.many(Direction::Write, files)
    }

    /// [`FileOptions::read_many`] on the terms of [`Transfers::read_in_background`].
    pub fn read_many_in_background(&self, files: ManyFiles<'static>) -> Result<Job> {
        self.many_in_background(Direction::Read, files)
    }

    /// [`FileOptions::write_many`] on the terms of [`Transfers::read_in_background`].
    pub fn write_many_in_background(&self, files: ManyFiles<'static>) -> Result<Job> {
        self.many_in_background(Direction::Write, files)
    }

    fn many(&self, direction: Direction, files: ManyFiles) -> Result<Receipt> {
        files.refuse_overlap(direction)?;
        let (open, cuda) = (files.open.check(direction)?, MayCallCuda::as_caller());
        open.record(Some(&self.settings), |recording| {
            let earlier = named_jobs::before(direction, files.named.iter().map(|entry| entry.location.name()));
            recording.leaving_out(|| earlier.iter().try_for_each(Job::wait_for_end))?;
            let found = self.examine(direction, &files.named, &files.open_inodes, recording)?;
            recording.leaving_out(|| files.streams.0.iter().try_for_each(|stream| wait_for(stream, OUTSIDE)))?;
            files.streams.0.iter().filter(|_| direction == Direction::Write).try_for_each(require_filled)?;
            open.wait_and_run(cuda, recording)?;
            self.move_named(direction, &files.named, &found, cuda, recording)
        })
    }

    fn many_in_background(&self, direction: Direction, files: ManyFiles<'static>) -> Result<Job> {
        files.refuse_overlap(direction)?;
        let ManyFiles { open, mut named, streams, open_inodes, .. } = files;
        // The program may change its working folder before the job starts.
        let (folder, mut paths) = (std::env::current_dir().unwrap_or_default(), Vec::new());
        streams.0.iter().map(Stream::device).chain(Device::in_use()).for_each(preload_kernels);
        for Named { location, .. } in &mut named {
            if let Location::Path(path) = location {
                *path = folder.join(&path);
                paths.push(path.clone());
            }
        }
        let options = self.clone();
        let rest = move |cuda, recording: &mut Recording| {
            let found = options.examine(direction, &named, &open_inodes, recording)?;
            options.move_named(direction, &named, &found, cuda, recording)
        };
        open.check(direction)?.in_background(Some(self.settings.clone()), (streams, paths), rest)
    }

    /// `call` of each of `entries`, on several threads, and those threads' CPU time. For URLs they mostly wait.
    pub(crate) fn for_each_file<I: Sync, T: Send>(
        &self,
        entries: &[I],
        location_of: impl Fn(&I) -> &Location,
        call: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<(Vec<T>, Duration)> {
        let urls = entries.iter().filter(|entry| matches!(location_of(entry), Location::Url(_))).count();
        let threads = self.threads.unwrap_or_else(|| gpusluice_device::cores_of_rank() as usize);
        let threads = threads.min(entries.len().div_ceil(FILES_A_WORKER)).clamp(1, MOST_WORKERS);
        map_side_by_side(entries, threads.max(urls.min(URLS_AT_ONCE)), call)
    }

    /// Fails for the first entry that is certain to fail.
    fn examine(
        &self,
        direction: Direction,
        named: &[Named],
        open: &[Inode],
        recording: &mut Recording,
    ) -> Result<Vec<Found>> {
        let examine = |entry: &Named| entry.examine(direction).map_err(|error| error.on(entry.location.name()));
        let (found, cpu) = self.for_each_file(named, |entry| &entry.location, examine)?;
        recording.add_cpu(Some(cpu));
        let mut seen: HashSet<_> = open.iter().map(|inode| (Some(inode.device()), Ok(inode.number()))).collect();
        for (entry, found) in named.iter().zip(&found).filter(|_| direction == Direction::Write) {
            let name = entry.location.name();
            let new_name = || (name.parent().and_then(|folder| folder.join(".").canonicalize().ok()), name.file_name());
            if !seen.insert((found.drive, found.inode.ok_or_else(new_name))) {
                return Err(Error::invalid("two entries both write it").on(name));
            }
        }
        if direction == Direction::Write {
            refuse_mappings_of_targets(named, &found)?;
        }
        Ok(found)
    }

    fn move_named(
        &self,
        direction: Direction,
        named: &[Named],
        found: &[Found],
        cuda: MayCallCuda,
        recording: &mut Recording,
    ) -> Result<()> {
        let options = self.for_parts().mode(if direction == Direction::Read { Mode::Read } else { Mode::Create });
        let may_share = direction == Direction::Read
            && matches!(self.settings.route, RouteRequest::Auto | RouteRequest::Buffered)
            && self.settings.judge.policy().is_none_or(|policy| policy.welcomes(Route::Buffered));
        let (mut small, mut large) = (BTreeMap::<u64, Vec<&Named>>::new(), BTreeMap::<_, Vec<&Named>>::new());
        for (entry, found) in named.iter().zip(found) {
            match found.drive.filter(|_| may_share && entry.buffer.len() as u64 <= SMALL_FILE_BYTES) {
                Some(drive) => small.entry(drive).or_default().push(entry),
                None => large.entry(found.drive).or_default().push(entry),
            }
        }
        read_small(&small, &options, cuda, recording)?;
        // One of each drive in turn, so that every batch has them all.
        let longest = large.values().map(Vec::len).max().unwrap_or(0);
        let dealt: Vec<_> =
            (0..longest).flat_map(|rank| large.values().filter_map(move |entries| entries.get(rank))).collect();
        // Each may take a second descriptor for O_DIRECT, and one of its workers a ring.
        for batch in dealt.chunks((spare_descriptors() / 4).max(1)) {
            let open = |entry: &&&Named| options.open(&entry.location);
            let (files, cpu) = self.for_each_file(batch, |entry| &entry.location, open)?;
            recording.add_cpu(Some(cpu));
            let mut transfers = Transfers::new();
            batch
                .iter()
                .zip(&files)
                .try_for_each(|(entry, file)| transfers.add_whole(file, entry.buffer.lend(), entry.offset))?;
            transfers.run(direction, cuda, recording)?;
            files.iter().try_for_each(|file| file.with_open(|open| open.check_close()))?;
        }
        cuda.release_retired();
        Ok(())
    }
}

/// A file is emptied before it is written, so a buffer that maps it, as numpy's memmap does, would lose its bytes first.
fn refuse_mappings_of_targets(named: &[Named], found: &[Found]) -> Result<()> {
    let targets: HashSet<_> = found.iter().filter_map(|found| found.drive.zip(found.inode)).collect();
    let on_host = || named.iter().filter(|entry| entry.buffer.place() == Place::Host && !entry.buffer.is_empty());
    if targets.is_empty() || on_host().next().is_none() {
        return Ok(());
    }
    let (mut mapped, inodes) = (mapped_files(), HashSet::<u64>::from_iter(targets.iter().map(|target| target.1)));
    let is_target = |path: &Path| path.metadata().is_ok_and(|facts| targets.contains(&(facts.dev(), facts.ino())));
    mapped.retain(|file| inodes.contains(&file.inode) && is_target(&file.path));
    on_host().map(|entry| span_of(&entry.buffer)).try_for_each(|span| {
        match mapped.get(mapped.partition_point(|file| file.addresses.end <= span.start)) {
            Some(file) if file.addresses.start < span.end => {
                Err(Error::invalid("a buffer is a mapping of it, which writing would empty; copy that buffer")
                    .on(&file.path))
            }
            _ => Ok(()),
        }
    })
}

/// How many descriptors one call may have open.
fn spare_descriptors() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize / 4).min(512)
}

/// Reads the small files of each drive as one source.
fn read_small(
    drives: &BTreeMap<u64, Vec<&Named>>,
    options: &FileOptions,
    cuda: MayCallCuda,
    recording: &mut Recording,
) -> Result<()> {
    let (mut transfers, mut sources) = (Transfers::new(), Vec::new());
    for (&drive, entries) in drives {
        let first = entries[0].location.name();
        let small = |entry: &&Named| SmallFile::new(entry.location.name().into(), entry.offset, entry.buffer.len());
        let files = entries.iter().map(small).collect();
        let sample = Mode::Read.open(first)?;
        let source = Arc::new(SmallFiles::new(files, spare_descriptors() / drives.len(), &sample));
        let file = File::over(OpenFile::of_many(source.clone(), options, drive, sample), first, None);
        (0..)
            .zip(entries)
            .try_for_each(|(number, entry)| transfers.add_whole(&file, entry.buffer.lend(), number * STRIDE))?;
        sources.push(source);
    }
    let result = transfers.run(Direction::Read, cuda, recording);
    sources.iter().for_each(|source| recording.resident.add(*source.resident.lock()));
    result.map_err(|error| sources.iter().find_map(|source| source.failure.get().cloned()).unwrap_or(error))
}

/// The folder in which a file that does not exist would be made, through any links that lead nowhere yet.
fn folder_of_new(path: &Path) -> PathBuf {
    let folder = if path.as_os_str().as_encoded_bytes().ends_with(b"/") { path } else { path.parent().unwrap_or(path) };
    path.read_link().map_or_else(|_| folder.join("."), |target| folder_of_new(&folder.join(target)))
}

impl Named<'_> {
    fn examine(&self, direction: Direction) -> Result<Found> {
        let range = self.offset..self.offset.saturating_add(self.buffer.len() as u64);
        match direction {
            Direction::Read => self.buffer.require_writable()?,
            Direction::Write if self.offset > 0 => {
                return Err(Error::invalid(
                    "a file that is given by name is written whole; to write at an offset, open it",
                ));
            }
            Direction::Write => {}
        }
        match self.location {
            Location::Source(..) => return Ok(Found { drive: None, inode: None }),
            Location::Url(_) if direction == Direction::Read => return Ok(Found { drive: None, inode: None }),
            _ => {}
        }
        let (path, unopenable) = (self.location.local_path()?, |error| Error::io("open it", error));
        let may_write = |path: &Path| match direction {
            Direction::Read => Ok(()),
            Direction::Write => {
                accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).map_err(|it| unopenable(it.into()))
            }
        };
        match path.metadata() {
            Ok(facts) if direction == Direction::Read && facts.file_type().is_block_device() => {
                Ok(Found { drive: None, inode: None })
            }
            Ok(facts) if !facts.is_file() => Mode::Read.open(path).and(Err(Error::invalid("it is not a regular file"))),
            Ok(facts) if direction == Direction::Read && facts.len() < range.end && !range.is_empty() => {
                Err(ErrorKind::PastEnd { range, len: facts.len() }.into())
            }
            Ok(facts) => may_write(path).map(|()| Found { drive: Some(facts.dev()), inode: Some(facts.ino()) }),
            Err(error) if direction == Direction::Write && error.kind() == std::io::ErrorKind::NotFound => {
                let folder = folder_of_new(path);
                let drive = folder.metadata().map_err(unopenable)?.dev();
                may_write(&folder).map(|()| Found { drive: Some(drive), inode: None })
            }
            Err(error) => Err(unopenable(error)),
        }
    }
}
