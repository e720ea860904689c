//! How much of a file is in the page cache, by the best means that the kernel offers this caller.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::time::SystemTime;

use rustix::fs::{Advice, fadvise, fstatfs};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::{Mapping, page_bytes, reopen};

const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const HUGETLBFS: u32 = 0x9584_58f6;
pub(crate) const OVERLAYFS: u32 = 0x794c_7630;
pub(crate) const FUSE: u32 = 0x6573_5546;
const SYS_CACHESTAT: libc::c_long = 451;

/// An offset past the end of every file, so that no page is cached there.
const BEYOND_THE_END: u64 = 1 << 60;
/// Places that an estimate looks at.
const SAMPLES: u64 = 8;
/// Pages that `mincore` looks at in each place.
const SAMPLE_PAGES: u64 = 32;
/// A shorter range is not worth the wait for the drive that [`Means::Faults`] can cost.
const WORTH_A_FAULT: u64 = 4 << 20;

pub(super) fn is_ext4_or_xfs(file: &File) -> bool {
    [0xef53, 0x5846_5342].contains(&kind_of(file))
}

pub(crate) fn kind_of(file: &File) -> u32 {
    match fstatfs(file).map_or(0, |facts| facts.f_type as u32) {
        // That is only where a device's name is kept.
        TMPFS | RAMFS if file.metadata().is_ok_and(|facts| facts.file_type().is_block_device()) => 0,
        kind => kind,
    }
}

/// Whether the file system has no drive behind it.
pub fn is_in_memory(file: &File) -> bool {
    is_memory_kind(kind_of(file))
}

/// Whether its file system is known to be this machine's alone, so that all who use a file share its pages and its locks.
pub fn is_of_this_machine(file: &File) -> bool {
    // ext4, XFS, btrfs, F2FS, ZFS and bcachefs.
    const ON_DRIVES: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e];
    let kind = kind_of(file);
    ON_DRIVES.contains(&kind) || kind == OVERLAYFS || is_memory_kind(kind)
}

pub(super) fn is_memory_kind(kind: u32) -> bool {
    matches!(kind, TMPFS | RAMFS | HUGETLBFS)
}

/// Writes `file` back and drops it from the page cache. Pages that are mapped anywhere stay.
pub fn evict(file: &File) -> io::Result<()> {
    file.sync_data()?;
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}

/// The resident part of a range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// From 0 to 1.
    pub resident: f64,
    /// Whether only a sample of the pages was looked at.
    pub estimated: bool,
}

/// Answers questions about one file.
#[derive(Debug)]
pub struct Residency(Means);

#[derive(Debug)]
enum Means {
    InMemory,
    Cachestat,
    Mincore,
    /// For a file that the caller neither owns nor may write: `cachestat` refuses it and `mincore` claims all of it.
    Probe(File),
    /// For such a file where reads that may not wait are refused, as on overlayfs and FUSE: a container image's, or
    /// shared read-only data.
    Faults,
    Unknown,
}

impl Means {
    fn probe_of(file: &File) -> Self {
        let Ok(file) = reopen(file, false, 0) else { return Self::Unknown };
        // A probe fetches what it misses: keep that to one page.
        let _ = fadvise(&file, 0, None, Advice::Random);
        Self::Probe(file)
    }
}

impl Residency {
    /// Picks the means for `file`.
    pub fn of(file: &File) -> Self {
        Self::of_kind(file, kind_of(file))
    }

    pub(super) fn of_kind(file: &File, kind: u32) -> Self {
        Self(match kind {
            _ if is_memory_kind(kind) => Means::InMemory,
            // On a stacked file system `cachestat` counts the upper inode, which holds no pages.
            kind if !matches!(kind, OVERLAYFS | FUSE) && cachestat(file, 0..1).is_some() => Means::Cachestat,
            _ if mincore_tells_the_truth(file) => Means::Mincore,
            // Such a kernel counts no page faults either.
            _ if mincore_claims_every_page() => Means::Unknown,
            // A probe opens the file again, which under FUSE empties its cache unless the daemon says KEEP_CACHE.
            kind if kind != FUSE && takes_reads_that_may_not_wait(file) => Means::probe_of(file),
            _ => Means::Faults,
        })
    }

    /// Whether answers are exact, and cheap enough to ask for range by range.
    pub fn is_exact(&self) -> bool {
        matches!(self.0, Means::InMemory | Means::Cachestat)
    }

    /// Whether a question fetches pages that it finds missing, so that only the first answer about them is true.
    pub fn fetches(&self) -> bool {
        matches!(self.0, Means::Probe(_) | Means::Faults)
    }

    /// The resident share of `range` of `file`, if it can be known. The range lies inside the file.
    pub fn share(&self, file: &File, range: Range<u64>) -> Option<Share> {
        if range.is_empty() {
            return None;
        }
        let pages = range.start / page_bytes()..range.end.div_ceil(page_bytes());
        let (resident, seen) = match &self.0 {
            Means::InMemory => return Some(Share { resident: 1.0, estimated: false }),
            Means::Cachestat => (cachestat(file, range)?, pages.end - pages.start),
            Means::Mincore => mincore(file, pages.clone())?,
            Means::Probe(file) => probe(file, pages.clone())?,
            Means::Faults if range.end - range.start >= WORTH_A_FAULT => faults(file, pages.clone())?,
            Means::Faults | Means::Unknown => return None,
        };
        Some(Share { resident: (resident as f64 / seen as f64).min(1.0), estimated: seen < pages.end - pages.start })
    }
}

fn cachestat(file: &File, range: Range<u64>) -> Option<u64> {
    let asked = [range.start, range.end - range.start];
    let mut counts = [0_u64; 5];
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`, whose first field is the cached pages.
    let status = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), asked.as_ptr(), counts.as_mut_ptr(), 0) };
    (status == 0).then_some(counts[0])
}

/// Linux claims every page of a file that the caller neither owns nor may write, even one that cannot exist.
fn mincore_tells_the_truth(file: &File) -> bool {
    let page = BEYOND_THE_END / page_bytes();
    mincore(file, page..page + 1) == Some((0, 1))
}

/// gVisor's does, even for memory that was never touched.
fn mincore_claims_every_page() -> bool {
    let mut flag = 1_u8;
    // SAFETY: a new mapping of one page, which is only asked about, and one flag for it.
    unsafe {
        if let Ok(page) = mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE) {
            libc::mincore(page, 1, &mut flag);
            let _ = munmap(page, 1);
        }
    }
    flag & 1 == 1
}

fn takes_reads_that_may_not_wait(file: &File) -> bool {
    let read = preadv2(file, &mut [IoSliceMut::new(&mut [0])], BEYOND_THE_END, ReadWriteFlags::NOWAIT);
    matches!(read, Ok(_) | Err(Errno::AGAIN))
}

/// Splits `pages` into at most [`SAMPLES`] even parts.
fn parts(pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let count = pages.end - pages.start;
    let parts = count.min(SAMPLES);
    (0..parts).map(move |part| pages.start + count * part / parts..pages.start + count * (part + 1) / parts)
}

/// Pages found resident, and pages looked at.
fn mincore(file: &File, pages: Range<u64>) -> Option<(u64, u64)> {
    let page = page_bytes();
    let mapping = Mapping::new(file, pages.start * page..pages.end * page).ok()?;
    parts(0..pages.end - pages.start).try_fold((0, 0), |(resident, seen), part| {
        let count = (part.end - part.start).min(SAMPLE_PAGES);
        let mut flags = [0_u8; SAMPLE_PAGES as usize];
        let start = mapping.as_ptr().wrapping_add((part.start * page) as usize);
        // SAFETY: `count` pages inside the mapping, and a flag for each.
        let status = unsafe { libc::mincore(start as _, (count * page) as usize, flags.as_mut_ptr()) };
        (status == 0).then(|| (resident + flags.iter().map(|flag| u64::from(flag & 1)).sum::<u64>(), seen + count))
    })
}

/// One page of each part. Looking at a page fetches it, so the places differ from those of every earlier look,
/// whichever object or process took it.
fn fresh_places(pages: Range<u64>) -> impl Iterator<Item = u64> {
    let random = RandomState::new();
    let time = SystemTime::now();
    parts(pages).map(move |part| part.start + random.hash_one((time, part.start)) % (part.end - part.start))
}

fn thread_usage() -> Option<libc::rusage> {
    // SAFETY: `rusage` is plain data, and the pointer is to a local.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_THREAD, &mut usage) == 0).then_some(usage)
    }
}

/// How often this thread has touched a mapped page and had to wait for the drive.
pub fn drive_waits() -> Option<u64> {
    thread_usage().map(|usage| usage.ru_majflt as u64)
}

/// Like [`mincore`], by whether touching a page has to wait for the drive. It gives up at the second such wait.
fn faults(file: &File, pages: Range<u64>) -> Option<(u64, u64)> {
    let page = page_bytes();
    let mapping = Mapping::new(file, pages.start * page..pages.end * page).ok()?;
    // SAFETY: the whole mapping; the advice only keeps a fault to one page.
    unsafe { libc::madvise(mapping.as_ptr() as _, mapping.bytes(), libc::MADV_RANDOM) };
    mapping.arm();
    let places: Vec<u64> = fresh_places(0..pages.end - pages.start).collect();
    let (mut resident, mut seen) = (0, 0);
    while seen < places.len() && seen - resident < 2 {
        // From both halves in turn, so that giving up early favours neither.
        let place = places[seen / 2 + seen % 2 * places.len().div_ceil(2)];
        let before = drive_waits()?;
        // SAFETY: inside the mapping, which is armed.
        unsafe { mapping.as_ptr().add((place * page) as usize).read_volatile() };
        (resident, seen) = (resident + usize::from(drive_waits()? == before), seen + 1);
    }
    mapping.is_intact().then_some((resident as u64, seen as u64))
}

/// Like [`mincore`], by reads that may not wait.
fn probe(file: &File, pages: Range<u64>) -> Option<(u64, u64)> {
    fresh_places(pages).try_fold((0, 0), |(resident, seen), place| {
        let (offset, before) = (place * page_bytes(), thread_usage()?);
        match preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
            // A miss starts a fetch, and succeeds too if the drive answers before the kernel looks again.
            Ok(1) if thread_usage()?.ru_inblock == before.ru_inblock => Some((resident + 1, seen + 1)),
            Ok(_) | Err(Errno::AGAIN) => Some((resident, seen + 1)),
            Err(_) => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use gpusluice_testing::skip;

    use super::*;

    const LEN: u64 = 16 << 20;

    fn file_on_a_drive() -> Option<File> {
        let file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        if is_in_memory(&file) {
            skip("the build folder is in memory, so nothing can be evicted");
            return None;
        }
        Some(file)
    }

    #[test]
    fn every_means_tells_a_resident_half_from_an_evicted_one() {
        let Some(file) = file_on_a_drive() else { return };
        let probe = Means::probe_of(&file);
        for residency in [Residency::of(&file), Residency(Means::Mincore), Residency(probe), Residency(Means::Faults)] {
            file.write_all_at(&vec![1; LEN as usize], 0).unwrap();
            evict(&file).unwrap();
            file.write_all_at(&vec![2; LEN as usize / 2], 0).unwrap();
            let Some(warm) = residency.share(&file, 0..LEN / 2) else {
                skip(format_args!("this file system does not support {residency:?}"));
                continue;
            };
            assert_eq!(warm.resident, 1.0, "{residency:?}");
            assert_eq!(warm.estimated, !residency.is_exact());
            assert!(residency.share(&file, LEN / 2..LEN).unwrap().resident < 0.5, "{residency:?}");
        }
    }

    #[test]
    fn a_probe_does_not_count_the_page_that_it_has_fetched_itself() {
        let Some(file) = file_on_a_drive() else { return };
        let (truth, probe) = (Residency(Means::Mincore), Residency(Means::probe_of(&file)));
        file.write_all_at(&vec![1; LEN as usize], 0).unwrap();
        evict(&file).unwrap();
        for offset in (0..LEN).step_by(32 << 10) {
            let before = truth.share(&file, offset..offset + 1).unwrap();
            let Some(probed) = probe.share(&file, offset..offset + 1) else {
                return skip("this file system refuses reads that may not wait");
            };
            assert!(probed.resident <= before.resident, "at {offset}");
        }
    }

    #[test]
    fn mincore_is_trusted_for_a_file_of_our_own() {
        let Some(file) = file_on_a_drive() else { return };
        assert_ne!(mincore_tells_the_truth(&file), mincore_claims_every_page());
    }

    #[test]
    fn a_look_avoids_the_pages_that_the_last_one_fetched() {
        let first: Vec<u64> = fresh_places(0..1 << 40).collect();
        assert_eq!(first.len() as u64, SAMPLES);
        assert!(fresh_places(0..1 << 40).all(|place| place < 1 << 40 && !first.contains(&place)));
    }
}
