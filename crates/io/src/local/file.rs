//! An ordinary file as a source.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use gpusluice_fork::{Mutex, Process};

use super::events::Subscription;
use super::inode::InodeState;
use super::residency::{FUSE, is_memory_kind, kind_of};
use super::{DescriptorChannel, Direct, Inode, Residency, Share, Stamp, check_close, length_of, link_to};
use crate::{Channel, Origin, Source, Version};

/// An open regular file or block device, and what is known about its file system.
#[derive(Debug)]
pub struct LocalFile {
    file: File,
    is_writable: bool,
    /// The magic number of its file system.
    kind: u32,
    pub(super) state: Arc<InodeState>,
    process: Process,
    /// Whether closing may have a failed write to report.
    was_written: AtomicBool,
    residency: OnceLock<Residency>,
    direct: OnceLock<Result<Direct, (io::ErrorKind, String)>>,
    /// Its events, and how often they have told of a write.
    events: OnceLock<Option<Mutex<(Subscription, u64)>>>,
}

impl LocalFile {
    /// Takes `file`, which is open for reading, and for writing too if `is_writable`.
    pub fn new(file: File, is_writable: bool) -> io::Result<Self> {
        Ok(Self {
            is_writable,
            kind: kind_of(&file),
            state: InodeState::of(Stamp::of(&file)?.inode),
            process: Process::current(),
            was_written: AtomicBool::new(false),
            residency: OnceLock::new(),
            direct: OnceLock::new(),
            events: OnceLock::new(),
            file,
        })
    }

    /// The same file with none of this one's locks, for a forked child.
    pub fn duplicate(&self) -> io::Result<Self> {
        Self::new(self.file.try_clone()?, self.is_writable)
    }

    /// Its descriptor.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Which file it is.
    pub fn inode(&self) -> Inode {
        self.state.inode
    }

    /// Whether this process has a [`Claim`](super::Claim) on it, whose holder would not see a write.
    pub fn is_claimed(&self) -> bool {
        self.state.claims.load(SeqCst) > 0
    }

    /// Its path now.
    pub fn name(&self) -> Option<PathBuf> {
        link_to(&self.file).read_link().ok()
    }

    /// Its length now, which is cheaper to ask for than its version.
    #[expect(clippy::len_without_is_empty, reason = "the length is asked of the system, and may fail")]
    pub fn len(&self) -> io::Result<u64> {
        length_of(&self.file)
    }

    /// Whether its file system has no drive behind it.
    pub fn is_in_memory(&self) -> bool {
        is_memory_kind(self.kind)
    }

    /// Whether a program in user space serves it.
    pub fn is_fuse(&self) -> bool {
        self.kind == FUSE
    }

    /// The means of asking what the page cache holds of it.
    pub fn residency(&self) -> &Residency {
        self.residency.get_or_init(|| Residency::of_kind(&self.file, self.kind))
    }

    /// The resident share of `range`, if it can be known.
    pub fn share(&self, range: Range<u64>) -> Option<Share> {
        self.residency().share(&self.file, range)
    }

    /// Its descriptor for O_DIRECT, which the first call opens.
    pub fn direct(&self) -> io::Result<&Direct> {
        let known = match self.direct.get() {
            Some(known) => known,
            None => match Direct::open(&self.file, self.is_writable) {
                // A shortage passes, so the next call asks again.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
                    return Err(error);
                }
                opened => self.direct.get_or_init(|| opened.map_err(|error| (error.kind(), error.to_string()))),
            },
        };
        known.as_ref().map_err(|(kind, why)| io::Error::new(*kind, why.clone()))
    }

    /// From now on the end of another process's write also gives a new version. Linux stamps only a write's start, so
    /// pages that are pinned during a long direct write would otherwise pass for current after it.
    pub fn notice_ends_of_writes(&self) {
        self.events.get_or_init(|| Subscription::new(&self.file).map(|events| Mutex::new((events, 0))));
    }

    fn writes_noticed(&self) -> u64 {
        let Some(Some(events)) = self.events.get() else { return 0 };
        let (events, count) = &mut *events.lock();
        *count += u64::from(events.take().is_none_or(|events| events.written));
        *count
    }

    /// Runs `change`, which alters the file, so that no version from before or during it is ever seen again.
    pub fn changing<T>(&self, change: impl FnOnce() -> T) -> T {
        self.was_written.store(true, Relaxed);
        self.state.changes.fetch_add(1, SeqCst);
        let _beside_other_writers = self.state.length.read();
        let result = change();
        self.state.changes.fetch_add(1, SeqCst);
        result
    }

    /// Undoes a failed write's growth from `old_len`, unless another writer is at work or the file has grown past `end`.
    pub fn cut_back(&self, old_len: u64, end: u64) {
        let Some(_alone) = self.state.length.try_write() else { return };
        if self.len().is_ok_and(|len| (old_len..=end).contains(&len)) {
            let _ = self.file.set_len(old_len);
            self.state.changes.fetch_add(1, SeqCst);
        }
    }

    /// Fails if the file system reports, on closing, that a write has failed. The file stays open.
    pub fn check_close(&self) -> io::Result<()> {
        if !(self.was_written.swap(false, Relaxed) && self.process.is_current()) {
            return Ok(());
        }
        self.direct.get().into_iter().flatten().map(Direct::file).chain([&self.file]).try_for_each(check_close)
    }
}

impl Source for LocalFile {
    /// It also differs after a change of mode or name. A pinned mapping may be used only at the version at which it was
    /// made: it holds pages, not the file, and goes on showing them after a direct write or a truncation.
    fn version(&self) -> io::Result<Version> {
        let (changes, stamp) = (self.state.changes.load(SeqCst) + self.writes_noticed(), Stamp::of(&self.file)?);
        let tag = u128::from(changes) << 64 | u128::from(stamp.changed.as_nanos() as u64);
        Ok(Version { len: stamp.len, tag, is_settled: stamp.is_settled() })
    }

    fn channel(&self, _at: Version) -> io::Result<Box<dyn Channel + '_>> {
        Ok(Box::new(DescriptorChannel::new(&self.file, Origin::Buffered)))
    }

    fn local(&self) -> Option<&LocalFile> {
        Some(self)
    }
}
