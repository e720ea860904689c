//! An open checkpoint, and loading from it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::background::wait_for_own_writes;
use super::index::Index;
use super::naming::{self, Found};
use super::remote::Listing;
use super::shard::Shard;
use super::slice::Runs;
use super::{Metadata, Tensor};
use crate::format::malformed;
use crate::format::safetensors::Header;
use crate::memory::{Direction, MayCallCuda};
use crate::provenance::Operation;
use crate::record::{Recorder, Recording};
use crate::{
    Buffer, Device, Error, ErrorKind, File, FileOptions, Location, Memory, Receipt, Result, Transfers, Url, interrupt,
};

/// A thin slice has a range for every row, and lists longer than this would take more memory than they move.
const RANGES_IN_A_CALL: u64 = 1 << 18;

/// Opening starts again whenever a save replaces the checkpoint meanwhile.
const MOST_ATTEMPTS: usize = 1000;
/// Fewer at a URL, where each attempt takes several requests.
const MOST_REMOTE_ATTEMPTS: usize = 10;

fn replaced_too_often(name: &Path) -> Error {
    Error::from(ErrorKind::Changed("it is being replaced faster than it can be opened".into())).on(name)
}

/// Memory that is to receive a tensor, or a part of one, in C order.
#[derive(Debug)]
pub struct Target<'a> {
    name: String,
    slice: Vec<Range<u64>>,
    buffer: Buffer<'a>,
}

impl<'a> Target<'a> {
    /// All of the tensor `name`, into a buffer of just its length.
    pub fn new(name: impl Into<String>, buffer: impl Into<Buffer<'a>>) -> Self {
        Self { name: name.into(), slice: Vec::new(), buffer: buffer.into() }
    }

    /// Only these indices of the leading dimensions. Only their bytes are read.
    #[must_use]
    pub fn slice(self, slice: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self { slice: slice.into_iter().collect(), ..self }
    }
}

/// A checkpoint whose index and headers have been read and checked. Any thread may load from it.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    options: FileOptions,
    shards: Vec<Shard>,
    tensors: Vec<Tensor>,
    /// Each tensor's place in `tensors`, and its file's in `shards`.
    places: HashMap<String, (usize, usize)>,
    metadata: Option<Metadata>,
    recorder: Recorder,
}

impl Checkpoint {
    /// Opens a safetensors file, an index, or a folder that holds either, at a path or a URL. A [`Location::Source`] is one file.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        Self::open_with(location, &FileOptions::new())
    }

    /// [`Checkpoint::open`], with the route and the other settings of `options` but not its mode.
    pub fn open_with(location: impl Into<Location>, options: &FileOptions) -> Result<Self> {
        let location = location.into();
        wait_for_own_writes(std::slice::from_ref(&location))?;
        let opened = match &location {
            Location::Path(path) => Self::open_path(path, options),
            Location::Url(url) => Self::open_url(url, options),
            other => Self::open_listed(std::slice::from_ref(other), options),
        };
        Recorder::new(&options.settings).count_failure(Operation::Read, opened)
    }

    /// Opens just these files, as one checkpoint. Of two tensors with one name, that of the later file counts.
    pub fn open_files(files: &[Location], options: &FileOptions) -> Result<Self> {
        wait_for_own_writes(files)?;
        Recorder::new(&options.settings).count_failure(Operation::Read, Self::open_listed(files, options))
    }

    fn open_listed(files: &[Location], options: &FileOptions) -> Result<Self> {
        let first = files.first().ok_or_else(|| Error::invalid("the list of a checkpoint's files is empty"))?;
        let mut checkpoint = Self::empty(first.name(), options);
        checkpoint.add_all(&Vec::from_iter(files.iter().map(|file| (file.clone(), Wanted::Replacing))))?;
        checkpoint.shards.iter().for_each(Shard::wait_for_next_tick);
        Ok(checkpoint)
    }

    fn open_path(path: &Path, options: &FileOptions) -> Result<Self> {
        for _ in 0..MOST_ATTEMPTS {
            // A save may be renaming files while the folder is listed, so a failure counts only if it repeats.
            let found = naming::find(path).or_else(|_| naming::find(path))?;
            // Keeping it open stops a new file from reusing its inode number.
            let head = std::fs::OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(found.head());
            let opened = Self::open_found(path, &found, options);
            // A save replaces or removes that file before it touches any shard.
            let is_same = match head {
                Ok(head) => naming::is_file_at(&head, found.head()),
                Err(error) => error.kind() != std::io::ErrorKind::NotFound || !found.head().exists(),
            };
            if is_same && naming::find(path).is_ok_and(|now| now == found) {
                return opened.inspect(|checkpoint| checkpoint.shards.iter().for_each(Shard::wait_for_next_tick));
            }
        }
        Err(replaced_too_often(path))
    }

    fn open_url(url: &Url, options: &FileOptions) -> Result<Self> {
        for _ in 0..MOST_REMOTE_ATTEMPTS {
            let (listing, mut checkpoint) = (Listing::at(url, &options.settings)?, Self::empty(url.name(), options));
            let files = listing
                .files
                .iter()
                .map(|(file, names)| (file.clone(), names.as_deref().map_or(Wanted::All, Wanted::Listed)));
            let added = checkpoint.add_all(&Vec::from_iter(files));
            if listing.is_current(&options.settings)? {
                return added.map(|()| checkpoint);
            }
        }
        Err(replaced_too_often(url.name()))
    }

    fn empty(path: &Path, options: &FileOptions) -> Self {
        Self {
            path: path.into(),
            options: options.clone(),
            shards: Vec::new(),
            tensors: Vec::new(),
            places: HashMap::new(),
            metadata: None,
            recorder: Recorder::summing(&options.settings, Operation::Read),
        }
    }

    fn open_found(path: &Path, found: &Found, options: &FileOptions) -> Result<Self> {
        let mut checkpoint = Self::empty(path, options);
        match found {
            Found::Files(files) => {
                checkpoint.add_all(&Vec::from_iter(files.iter().map(|file| (file.into(), Wanted::All))))
            }
            Found::Index(index) => {
                let (folder, index) = (index.parent().unwrap_or(Path::new("")), Index::at(index)?);
                let files = index.0.iter().map(|(file, names)| (folder.join(file).into(), Wanted::Listed(names)));
                checkpoint.add_all(&Vec::from_iter(files))
            }
        }?;
        Ok(checkpoint)
    }

    /// URLs are opened side by side. Local files are opened in turn, since each decides whether to stay open.
    fn add_all(&mut self, files: &[(Location, Wanted)]) -> Result<()> {
        let open_if_remote = |(location, _): &(Location, Wanted)| {
            matches!(location, Location::Url(_)).then(|| Shard::open(location, &self.options, 0)).transpose()
        };
        let (opened, _) = self.options.for_each_file(files, |(location, _)| location, open_if_remote)?;
        for ((location, wanted), opened) in files.iter().zip(opened) {
            interrupt::check()?;
            let opened = opened.map_or_else(|| Shard::open(location, &self.options, self.shards.len()), Ok)?;
            self.add(opened, location.name(), *wanted)?;
        }
        Ok(())
    }

    fn add(&mut self, (shard, mut header): (Shard, Header), path: &Path, wanted: Wanted) -> Result<()> {
        if let Wanted::Listed(listed) = wanted {
            let mut wanted: HashSet<&str> = listed.iter().map(String::as_str).collect();
            header.tensors.retain(|tensor| wanted.remove(tensor.name.as_str()));
            if let Some(name) = wanted.iter().min() {
                return Err(malformed(format!("the index puts tensor {name:?} in this file, which lacks it")).on(path));
            }
        }
        for tensor in header.tensors {
            let (place, earlier) = self.places.get(&tensor.name).copied().unzip();
            self.places.insert(tensor.name.clone(), (place.unwrap_or(self.tensors.len()), self.shards.len()));
            match (place.zip(earlier), wanted) {
                (None, _) => self.tensors.push(tensor),
                (Some((place, _)), Wanted::Replacing) => self.tensors[place] = tensor,
                (Some((_, earlier)), _) => {
                    let (name, other) = (&tensor.name, self.shards[earlier].path.display());
                    let problem = format!("tensor {name:?} is also in {other}; name one file, or an index");
                    return Err(malformed(problem).on(path));
                }
            }
        }
        if let Some(metadata) = header.metadata {
            self.metadata.get_or_insert_default().extend(metadata);
        }
        self.shards.push(shard);
        Ok(())
    }

    /// The path by which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its tensors, in the order in which they are stored.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.places.get(name).map(|&(place, _)| &self.tensors[place])
    }

    /// The metadata of its files, joined.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// Loads every tensor, each into an allocation of its own.
    pub fn load(&self, device: Device) -> Result<BTreeMap<String, Memory>> {
        let allocate = |tensor: &Tensor| Ok((tensor.name.clone(), Memory::new(device, tensor.bytes as usize)?));
        let loaded: BTreeMap<_, _> = self.tensors.iter().map(allocate).collect::<Result<_>>()?;
        self.load_into(loaded.iter().map(|(name, memory)| Target::new(name, memory)).collect())?;
        Ok(loaded)
    }

    /// Fills `targets`, which may be on any devices. A target that does not fit is an error before any is touched.
    /// Where targets share memory, as tied weights and views of a fused weight do, the later one's bytes remain.
    pub fn load_into(&self, targets: Vec<Target>) -> Result<Receipt> {
        self.recorder.counting(Operation::Read, || {
            interrupt::check()?;
            let reads = self.plan(&targets).map_err(|error| error.on(&self.path))?;
            self.shards.iter().try_for_each(Shard::check)?;
            let load = |recording: &mut _| {
                without_overlaps(reads).into_iter().try_for_each(|batch| self.read(batch, recording))
            };
            self.recorder.measure(Operation::Read, load).map_err(|error| error.on(&self.path))
        })
    }

    fn read(&self, mut batch: Vec<Read>, recording: &mut Recording) -> Result<()> {
        // In file order, which is what the drive and the page cache like.
        batch.sort_by_cached_key(|read| (read.shard, read.runs.range(0).file_offset));
        let (mut transfers, mut in_use) = (Transfers::new(), Vec::<(&Shard, File)>::new());
        let mut groups = batch.chunk_by(|a, b| a.shard == b.shard).peekable();
        while let Some(group) = groups.next() {
            let shard = &self.shards[group[0].shard];
            let file = shard.file(&self.options)?;
            for Read { buffer, runs, .. } in group {
                for first in (0..runs.count()).step_by(RANGES_IN_A_CALL as usize) {
                    if transfers.pieces() as u64 >= RANGES_IN_A_CALL {
                        std::mem::take(&mut transfers).run(Direction::Read, MayCallCuda::as_caller(), recording)?;
                    }
                    let numbers = first..runs.count().min(first + RANGES_IN_A_CALL);
                    transfers.add(&file, buffer.lend(), numbers.map(|number| runs.range(number)))?;
                }
            }
            in_use.push((shard, file));
            if shard.is_reopened() || groups.peek().is_none() {
                interrupt::check()?;
                std::mem::take(&mut transfers).run(Direction::Read, MayCallCuda::as_caller(), recording)?;
                in_use.drain(..).try_for_each(|(shard, file)| shard.require_unchanged(&file))?;
            }
        }
        Ok(())
    }

    fn plan<'a>(&self, targets: &'a [Target]) -> Result<Vec<Read<'a>>> {
        let mut reads = Vec::with_capacity(targets.len());
        for Target { name, slice, buffer } in targets {
            let &(place, shard) =
                self.places.get(name).ok_or_else(|| Error::invalid(format!("it has no tensor {name:?}")))?;
            let runs = Runs::of(&self.tensors[place], slice)?;
            let (bytes, room) = (runs.bytes(), buffer.len());
            if bytes != room as u64 {
                return Err(Error::invalid(format!(
                    "tensor {name:?} gives {bytes} bytes, but its destination has {room}"
                )));
            }
            buffer
                .require_writable()
                .map_err(|_| Error::invalid(format!("the destination of tensor {name:?} is read-only")))?;
            if bytes > 0 {
                reads.push(Read { shard, runs, buffer });
            }
        }
        Ok(reads)
    }

    /// Accounts for every load so far. It also works after `close`.
    pub fn receipt(&self) -> Receipt {
        self.recorder.judge.marked(self.recorder.total())
    }

    /// Unpins its files' pages, and keeps them open.
    pub fn release(&self) {
        self.shards.iter().for_each(Shard::release);
    }

    /// Closes its files. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        self.shards.iter().map(|shard| shard.close()).fold(Ok(()), Result::and)
    }
}

/// Which of a file's tensors a checkpoint takes.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    All,
    /// All, in place of earlier files' tensors of the same names.
    Replacing,
    /// Those that an index lists.
    Listed(&'a [String]),
}

struct Read<'a> {
    shard: usize,
    runs: Runs,
    buffer: &'a Buffer<'a>,
}

/// Cuts `reads` into batches, to be loaded in order, within each of which no two destinations overlap. A read is
/// dropped if a later one has the very same destination.
fn without_overlaps(reads: Vec<Read>) -> Vec<Vec<Read>> {
    let span = |read: &Read| (read.buffer.address(), read.buffer.address() + read.buffer.len() as u64);
    let last: HashMap<_, _> = reads.iter().enumerate().map(|(number, read)| (span(read), number)).collect();
    let (mut batches, mut batch, mut ends) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (_, read) in reads.into_iter().enumerate().filter(|(number, read)| last[&span(read)] == *number) {
        let (start, end) = span(&read);
        if ends.range(..end).next_back().is_some_and(|(_, &earlier_end)| earlier_end > start) {
            batches.push(std::mem::take(&mut batch));
            ends.clear();
        }
        ends.insert(start, end);
        batch.push(read);
    }
    batches.push(batch);
    batches
}
