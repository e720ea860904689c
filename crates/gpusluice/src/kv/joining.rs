//! Opening a store: making or migrating its files, and joining those who have it open.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::directory::Directory;
use super::folders::{Folders, require_first};
use super::index::{Header, INDEX, Index, VERSION, word};
use super::locks::{Lock, Locks, MOST_MEMBERS};
use super::table::Table;
use super::{KvOptions, digest};
use crate::save::{make_folder, random_tag, sync_folder};
use crate::{Error, ErrorKind, Mode, Result};

pub(super) const DIRECTORY: &str = "kv-directory.bin";
const USUAL_CAPACITY: u64 = 64 << 30;
/// A link of the table has 32 bits.
const MOST_BLOCKS: u64 = u32::MAX as u64 - 1;

/// The files of an open store.
#[derive(Debug)]
pub(super) struct Disk {
    pub(super) index: Index,
    pub(super) folders: Folders,
    pub(super) locks: Locks,
    /// This opener's number.
    pub(super) member: u32,
}

/// `prepare` is given the paths of the blocks' files, and can still fail before anything has changed.
pub(super) fn join<T>(
    folders: &[PathBuf],
    options: &KvOptions,
    prepare: impl Fn(&Path) -> Result<T>,
) -> Result<(Disk, Directory, Vec<T>)> {
    require_first(folders)?;
    if !folders[0].join(INDEX).exists() {
        geometry(None, options)?;
        make_folder(&folders[0])?;
    }
    let index = Index::open(&folders[0])?;
    let locks = Locks::on(&index.file)?;
    locks.take(Lock::Directory)?;
    let stored = index.header()?;
    let (block_bytes, capacity) = geometry(stored.map(|header| (header.block_bytes, header.capacity)), options)?;
    let id = stored
        .map(|header| header.id)
        .filter(|&id| id != 0)
        .unwrap_or_else(|| word(&digest(random_tag().as_bytes()), 0));
    let (other_folders, element) = stored.map_or((folders.len() as u64 - 1, 0), |it| (it.other_folders, it.element));
    let header = Header { version: VERSION, block_bytes, capacity, id, other_folders, element };
    let is_alone = !(0..MOST_MEMBERS).any(|member| locks.is_alive(member));
    if stored.is_none() && !is_alone {
        return Err(lost_while_open(&index.path));
    }
    // Otherwise an empty file in a missing one's place would cost the other drives' blocks, or the other openers'.
    let may_start_afresh = stored.is_none() || (is_alone && folders.len() == 1);
    let blocks =
        Folders::open(folders, &header, stored.is_none(), if may_start_afresh { Mode::Create } else { Mode::Update })?;
    let prepared = blocks.files.iter().map(|(_, path)| prepare(path)).collect::<Result<_>>()?;
    let mut disk = Disk { member: locks.join()?, index, folders: blocks, locks };
    if stored != Some(header) {
        // From version 1, this one line is the whole migration.
        disk.index.write_header(header)?;
        sync_folder(&folders[0]).map_err(|error| disk.index.failed("write", error))?;
    }
    let path = folders[0].join(DIRECTORY);
    let shared = disk.locks.is_shared.then(|| disk.directory_in(Mode::Create.open(&path)?, &header, is_alone));
    let directory = match shared {
        Some(Ok(directory)) => directory,
        Some(Err(error)) if !(is_alone && gpusluice_io::local::is_out_of_room(error.raw_os_error())) => {
            return Err(error.on(&path));
        }
        _ => {
            // What this opener changes would be missing from it.
            match std::fs::remove_file(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    return Err(Error::io("remove it", error).on(&path));
                }
                _ => disk.locks.make_exclusive("its disk has no room for the file through which it is shared")?,
            }
            let memory = memfd_create(DIRECTORY, MemfdFlags::CLOEXEC).map_err(|error| Error::io("open it", error))?;
            disk.directory_in(memory.into(), &header, true)?
        }
    };
    disk.locks.release(Lock::Directory);
    Ok((disk, directory, prepared))
}

fn lost_while_open(path: &Path) -> Error {
    let problem = "it was removed or overwritten while others have the store open; open it once they have closed";
    Error::from(ErrorKind::Changed(problem.into())).on(path)
}

impl Disk {
    fn directory_in(&self, file: File, header: &Header, is_alone: bool) -> Result<Directory> {
        let failed = |error| Error::io("keep the store's directory in it", error);
        let mut directory = Directory::new(Table::over(file).map_err(failed)?, self.member);
        let (identity, capacity) =
            (self.identity(header.id)?, (header.capacity / header.block_bytes).min(MOST_BLOCKS) as usize);
        let is_valid =
            identity.is_some_and(|identity| identity == directory.head().identity.get()) && directory.table.is_whole();
        if !is_valid && !is_alone && identity.is_some() {
            return Err(lost_while_open(Path::new(DIRECTORY)).kind().clone().into());
        }
        let len = self.folders.ends()?.into_iter().chain([self.index.len()?]).min().unwrap_or(0);
        if is_alone && !(is_valid && directory.head().len.get() <= len.min(capacity) as u64) {
            self.shrink(len, capacity, is_valid.then_some(&directory))?;
            directory.table.clear().map_err(failed)?;
            let stale = directory.load(len.min(capacity), |batch| self.index.read(batch))?;
            self.index.write(stale.iter().map(|&number| (number, None)))?;
            stale.into_iter().for_each(|number| directory.empty(number));
            directory.head().identity.set(identity.unwrap_or(0));
        }
        directory.table.enter().map_err(failed)?;
        let head = directory.head();
        if head.is_changing.get() != 0 {
            directory.link_all();
        }
        head.is_changing.set(1);
        head.capacity.set(capacity as u64);
        head.element.set(header.element);
        directory.remove_dead(|member| member == self.member || !self.locks.is_alive(member));
        directory.join();
        head.is_changing.set(0);
        Ok(directory)
    }

    /// After a restart of the machine, or in a copy of the folder, the directory may have only some of its pages. None
    /// where Linux does not name the boot.
    fn identity(&self, id: u64) -> Result<Option<u64>> {
        let inode = self.index.file.metadata().map_err(|error| self.index.failed("look at", error))?.ino();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        Ok(boot.map(|boot| word(&digest(format!("{VERSION} {id} {inode} {boot}").as_bytes()), 0) | 1))
    }

    /// Cuts the files of `len` blocks to `capacity`, having moved the most recently used blocks to the front. After a
    /// kill each is at its old place, its new one, or both.
    fn shrink(&self, len: usize, capacity: usize, directory: Option<&Directory>) -> Result<()> {
        let mut records = self.index.read(0..if len > capacity { len } else { 0 })?;
        for (number, record) in &mut records {
            record.used =
                directory.and_then(|directory| directory.last_use(*number, &record.key)).unwrap_or(record.used);
        }
        directory.inspect(|directory| directory.head().identity.set(0));
        if !records.is_empty() {
            records.sort_unstable_by_key(|(number, record)| (std::cmp::Reverse(record.used), *number));
            // A block that a killed opener has left in both places needs room only once.
            let mut seen = HashSet::new();
            records.retain(|(_, record)| seen.insert(record.key));
            records.truncate(capacity);
            let mut front = vec![None; capacity];
            records
                .extract_if(.., |(number, _)| *number < capacity)
                .for_each(|(number, record)| front[number] = Some(record));
            self.index.write(front.iter().copied().enumerate())?;
            self.index.sync()?;
            records.sort_unstable_by_key(|(number, _)| *number);
            let moves: Vec<_> = (0..capacity).filter(|&number| front[number].is_none()).zip(records).collect();
            let mut bytes = vec![0; self.folders.block_bytes as usize];
            for &(to, (from, _)) in &moves {
                crate::interrupt::check()?;
                self.folders.copy(from, to, &mut bytes)?;
            }
            self.folders.sync()?;
            self.index.write(moves.into_iter().map(|(to, (_, record))| (to, Some(record))))?;
            self.index.sync()?;
        }
        self.index.trim(len.min(capacity)).and_then(|()| self.folders.trim(len.min(capacity)))
    }

    /// Makes room for these blocks, or for none of them.
    pub(super) fn grow(&self, numbers: std::ops::Range<usize>) -> Result<()> {
        let grown = self.index.grow(numbers.clone()).map_err(|error| self.index.failed("lengthen", error));
        grown.and_then(|()| self.folders.grow(numbers.clone())).inspect_err(|_| self.trim(numbers.start))
    }

    pub(super) fn trim(&self, len: usize) {
        _ = self.index.trim(len).and_then(|()| self.folders.trim(len));
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.folders.sync()?;
        self.index.sync()?;
        super::folders::path_now(&self.index.file, &self.index.path)?;
        let lost = || ErrorKind::Changed("it was overwritten while the store was open, so its blocks are lost".into());
        self.index.header().ok().flatten().map(drop).ok_or_else(|| Error::from(lost()).on(&self.index.path))
    }
}

/// What the options make of the stored length of a block and capacity.
fn geometry(stored: Option<(u64, u64)>, options: &KvOptions) -> Result<(u64, u64)> {
    let (old_bytes, old_capacity) = stored.unzip();
    let capacity = options.capacity.or(old_capacity).unwrap_or(USUAL_CAPACITY).min(i64::MAX as u64);
    Err(Error::invalid(match (options.block_bytes.or(old_bytes), old_bytes) {
        (None, _) => "there is no store here, and a new one needs block_bytes".into(),
        (Some(bytes), Some(old)) if bytes != old => format!("its blocks have {old} bytes, not {bytes}"),
        (Some(0), _) => "block_bytes must be above zero".into(),
        (Some(bytes), _) if capacity < bytes => format!("a capacity of {capacity} bytes holds no block of {bytes}"),
        (Some(bytes), _) => return Ok((bytes, capacity)),
    }))
}
