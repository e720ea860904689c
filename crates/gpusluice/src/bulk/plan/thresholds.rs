//! Every figure that steers a plan, with the benchmark row that set it (docs/performance.md).

/// Below this, one resident range is read and copied at once: tasks and workers would cost more (B8).
pub(super) const SINGLE_READ_BYTES: u64 = 64 << 10;
/// Below this, registering a chunk costs more than the copy that it saves (B1).
pub(in crate::bulk) const WORTH_PINNING: u64 = 4 << 20;
/// A chunk that is less resident than this is not pinned, since that would read the rest (B1).
pub(in crate::bulk) const RESIDENT_ENOUGH: f64 = 0.99;
/// A range that is less resident than this is read from the drive (B5).
pub(super) const COLD_SHARE: f64 = 0.5;
/// Below this, a write is left to the page cache, which can join it to its neighbours (B6).
pub(in crate::bulk) const LARGE_WRITE: u64 = 256 << 10;
/// One question about residency costs as much as counting this many bytes' pages (B7).
pub(super) const QUESTION_BYTES: u64 = 256 << 10;

/// From this many pieces on, a list is not sorted if its chunks are resident (B7).
pub(super) const LONG_LIST_PIECES: usize = 1024;
/// Longer pieces are worth sorting, so that neighbours in the file share a system call (B7).
pub(super) const LONG_LIST_MEAN_PIECE: u64 = 8 << 10;
/// Above this many system calls a task, copying out of a mapping is quicker (B7).
pub(super) const EXTENTS_FOR_VIEW: usize = 200;
/// Above this many, workers contend for one descriptor, and a ring's worker spends its time on calls (B7).
pub(super) const MANY_EXTENTS: usize = 4;

/// A list of at least this many pieces may be copied on a guess that it is resident (D2).
pub(super) const GUESS_PIECES: usize = 8;
/// The most that its pieces may average (D2).
pub(super) const GUESS_MEAN_PIECE: u64 = 16 << 10;
/// The most that it may hold. Above this, more workers are worth starting (D2).
pub(super) const GUESS_BYTES: u64 = 1 << 20;
/// How many pieces must have been resident in a row. A wrong guess waits for each missing page in turn (D2).
pub(super) const GUESS_TRUSTED_FROM: usize = 1024;

/// Smaller tasks cost more in calls than they gain in workers (B9).
pub(super) const LEAST_TASK_BYTES: u64 = 256 << 10;
/// From here on, the copy out of the page cache costs more than the one over the link (B9).
pub(super) const LONG_EXTENT: u64 = 64 << 10;
/// The most pieces in one task.
pub(in crate::bulk) const MOST_PIECES: usize = 1024;
/// The most slots that one part takes.
pub(super) const CALL_SLOTS: usize = 32;
/// The most that the parts of one call take together (A1).
pub(super) const MOST_SLOTS: usize = 64;
/// The fewest that each of several parts takes, to keep its drive busy.
pub(super) const LEAST_SLOTS: usize = 4;
/// The most chunks that one call has in flight. That many always fit in the budget.
pub(in crate::bulk) const CHUNKS_IN_FLIGHT: usize = 4;
/// With this many cores, copying a warm file is quicker than pinning and unpinning it (B10).
pub(super) const COPYING_CORES: usize = 12;
/// This many workers saturate PCIe (C1).
pub(super) const SATURATING_WORKERS: usize = 8;
/// Where a call has many parts, each of its workers should have this much of one.
pub(super) const BYTES_A_WORKER: u64 = 8 << 20;
/// A file of up to this many bytes shares its tasks and its copies with others (F1).
pub(in crate::bulk) const SMALL_FILE_BYTES: u64 = 4 << 20;
/// So many files to open or examine repay waking another thread (F1).
pub(in crate::bulk) const FILES_A_WORKER: usize = 8;
/// So many URLs are opened at a time, whatever the cores.
pub(crate) const URLS_AT_ONCE: usize = 64;
/// A long remote read takes this much of a stretch at a time, so that a slot serves two connections (R1).
pub(super) const STEP_BYTES: u64 = crate::memory::SLOT_BYTES / 2;
/// Longer stretches would leave a slow connection busy long after the others (R1).
pub(super) const MOST_STRETCH_STEPS: usize = 32;
/// The workers of a background read, where a blocking one has all 16. With fewer cores it takes the same share (O1, K3).
pub(super) const BACKGROUND_WORKERS: usize = 7;
/// The slots of a background job's worker. The more there are, the more kernels are launched together (O1).
pub(super) const BACKGROUND_SLOTS: usize = 4;
/// A background job copies out of pinned chunks only if its pieces are this long, since no kernel is then needed (O1).
pub(super) const LONG_PIECE: u64 = 256 << 10;
/// Buffered writes take turns at the inode's lock, and four rings keep any drive busy (B6).
pub(in crate::bulk) const FEW_WORKERS: usize = 4;
/// Under FUSE, the fewest bytes that repay another stream from an object store.
pub(super) const LEAST_RUN_BYTES: u64 = 8 << 20;
/// Longer runs would leave one worker busy long after the others.
pub(super) const MOST_RUN_TASKS: usize = 64;
