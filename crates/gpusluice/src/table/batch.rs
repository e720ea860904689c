//! Queues the kernels of one batch. The layouts are those of `kernels/batch.cuh`.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice_device::{Device, Grid, Kernel, Memory, Stream};

use super::ids::Ids;
use super::shards::Shards;
use crate::{ErrorKind, Result, Volume};

mod order {
    crate::kernels::kernels!("order":
        VALIDATE = gpusluice_validate, SIFT = gpusluice_sift, SCAN = gpusluice_scan, PLACE = gpusluice_place);
}
mod gather {
    crate::kernels::kernels!("gather":
        FETCH = gpusluice_fetch, FETCH_PLAINLY = gpusluice_fetch_plainly, FETCH_FEW = gpusluice_fetch_few,
        FINISH = gpusluice_finish);
}
mod fill {
    crate::kernels::kernels!("fill": STORE = gpusluice_store_rows, LOAD = gpusluice_load_rows);
}
use fill::{LOAD, STORE};
use gather::{FETCH, FETCH_FEW, FETCH_PLAINLY, FINISH};
use order::{PLACE, SCAN, SIFT, VALIDATE};

/// Longer lists are taken in parts, which bounds the scratch.
const MOST_IDS: u64 = 4 << 20;
/// For a gather below this, four more launches cost more than ordering gains.
const WORTH_ORDERING: u64 = 4096;
/// A gather within both limits reads a mapping directly. That is about as quick as hitting the cache, and twice as quick as
/// filling it (G4).
const UNCACHED_ROWS: u64 = 256;
const UNCACHED_BYTES: u64 = 128 << 10;
/// Finer buckets cost more to scan than they gain.
const MOST_BUCKETS: u64 = 1 << 16;
/// The most that the cpu device gathers on the caller's own thread.
const QUICK_BYTES: u64 = 1 << 20;
const THREADS: u32 = 256;

/// Scratch starts with the call's own bad id, and then its progress, whose first word lasts for the whole call.
const PROGRESS_AT: u64 = 60;
const PER_PART_AT: u64 = 64;
const SEEN_AT: u64 = 128;

/// The first id that was out of range, and which kinds of batch were stopped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BadId {
    is_set: u64,
    id: i64,
    position: u64,
    /// A bit for each purpose.
    stopped: u32,
}

impl BadId {
    /// What has been noted at `address`.
    ///
    /// # Safety
    /// `address` holds one, in the memory of `stream`'s device. The stream is idle, or this would spin until it was.
    pub(super) unsafe fn read(stream: &Stream, address: u64) -> Result<Self> {
        let mut bad = Self::default();
        // SAFETY: the caller's promise, and a local that outlives the wait.
        unsafe { stream.copy(&raw mut bad as u64, address, size_of::<Self>()) }?;
        stream.spin()?;
        Ok(bad)
    }

    pub(super) fn require_none(self, rows: &Rows) -> Result<()> {
        if self.is_set == 0 {
            return Ok(());
        }
        Err(ErrorKind::IdOutOfRange { id: self.id, position: self.position, rows: rows.parameters.rows }.into())
    }

    pub(super) fn is_blank(self) -> bool {
        self.is_set == 0 && self.stopped == 0
    }

    pub(super) fn has_stopped(self, purpose: Purpose) -> bool {
        self.stopped & 1 << purpose as u32 != 0
    }
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Gather,
    Scatter,
    Prefetch,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Parameters {
    volume: u64,
    base: u64,
    rows: u64,
    row_bytes: u64,
    ids: u64,
    count: u64,
    padding_id: i64,
    buffer: u64,
    bad_id: u64,
    progress: u64,
    seen: u64,
    buckets: u64,
    entries: u64,
    order: u64,
    first_rows: u64,
    file_count: u32,
    file_shift: u32,
    seen_bits: u32,
    bucket_count: u32,
    bucket_shift: u32,
    id_bytes: u32,
    has_padding: u32,
    purpose: u32,
    ordered_blocks: u32,
    busy_lanes: u32,
    skips_cache: u64,
}
const _: () = assert!(size_of::<Parameters>() == 168);

/// Loads the kernels that must not wait for others at their first launch.
pub(super) fn preload(device: Device, is_writable: bool) -> Result<()> {
    let kernels = [&VALIDATE, &SIFT, &SCAN, &PLACE, &FETCH, &FETCH_FEW, &FETCH_PLAINLY, &FINISH];
    Ok(kernels.into_iter().chain(is_writable.then_some(&STORE)).try_for_each(|kernel| device.preload(kernel))?)
}

/// The lengths, in words, of the hash table and of the buckets.
fn sort_words(count: u64) -> (u64, u64) {
    ((count + count / 2).next_power_of_two().max(4), count.next_power_of_two().clamp(4, MOST_BUCKETS))
}

/// Enough for parts of up to `count` ids.
pub(super) fn scratch_bytes(count: u64) -> u64 {
    let count = count.min(MOST_IDS);
    let (seen, buckets) = sort_words(count);
    (SEEN_AT + 4 * (seen + buckets + 2 * count)).next_multiple_of(256)
}

/// What the kernels need to know of a table's rows.
#[derive(Debug)]
pub(super) struct Rows {
    parameters: Parameters,
    _first_rows: Memory,
    /// After a prefetch every gather uses the cache, since prefetched rows must not be fetched again.
    has_prefetched: AtomicBool,
}

impl Rows {
    pub(super) fn new(volume: &Volume, shards: &Shards) -> Result<Self> {
        let bytes = Vec::from_iter(shards.first_rows().flat_map(u64::to_ne_bytes));
        let first_rows = Memory::from_bytes(volume.device(), &bytes)?;
        let parameters = Parameters {
            volume: volume.handle(),
            // A file's volume starts at the first row, but a grant's blocks cannot be shifted.
            base: if volume.is_grant() { shards.whole.data_offset() } else { 0 },
            rows: shards.whole.rows(),
            row_bytes: shards.whole.row_bytes(),
            first_rows: first_rows.address(),
            file_count: shards.each.len() as u32,
            file_shift: volume.stripe().ilog2(),
            ..Parameters::default()
        };
        Ok(Self { parameters, _first_rows: first_rows, has_prefetched: AtomicBool::new(false) })
    }

    pub(super) fn row_bytes(&self) -> u64 {
        self.parameters.row_bytes
    }
}

/// Whether a call is one launch, which needs no scratch.
pub(super) fn is_short(purpose: Purpose, count: u64) -> bool {
    purpose == Purpose::Gather && count < WORTH_ORDERING
}

/// One call's ids, in the memory of the volume's device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch<'a> {
    volume: &'a Volume,
    is_mapped: bool,
    purpose: Purpose,
    scratch: u64,
    whole: Parameters,
}

impl<'a> Batch<'a> {
    pub(super) fn new(volume: &'a Volume, rows: &Rows, purpose: Purpose, ids: &Ids) -> Self {
        let (is_mapped, count) = (volume.is_mapped(), (ids.buffer.len() / ids.kind.bytes()) as u64);
        if purpose == Purpose::Prefetch {
            rows.has_prefetched.store(true, Relaxed);
        }
        let is_tiny = count <= UNCACHED_ROWS && count * rows.row_bytes() <= UNCACHED_BYTES;
        // A mapping is bound by address translation, or in a short batch by one warp's time. The queues are bound by the
        // commands in flight.
        let busy_lanes = match is_mapped {
            true if is_short(purpose, count) && volume.device() != Device::Cpu => 1,
            true => 4,
            false => 32,
        };
        let whole = Parameters {
            ids: ids.buffer.address(),
            count,
            skips_cache: (is_tiny && !rows.has_prefetched.load(Relaxed)).into(),
            padding_id: ids.padding.unwrap_or(0),
            id_bytes: ids.kind.bytes() as u32,
            has_padding: ids.padding.is_some().into(),
            purpose: purpose as u32,
            busy_lanes,
            ..rows.parameters
        };
        Self { volume, is_mapped, purpose, scratch: 0, whole }
    }

    /// `scratch` has [`scratch_bytes`], and starts with the place for a bad id.
    pub(super) fn with_scratch(self, scratch: u64) -> Self {
        Self { scratch, whole: Parameters { bad_id: scratch, progress: scratch + PROGRESS_AT, ..self.whole }, ..self }
    }

    /// Takes a copy of the ids in place of the caller's.
    pub(super) fn with_ids_at(self, ids: u64) -> Self {
        Self { whole: Parameters { ids, ..self.whole }, ..self }
    }

    /// Notes a bad id there, and not in the scratch.
    pub(super) fn reporting_to(self, bad_id: u64) -> Self {
        Self { whole: Parameters { bad_id, ..self.whole }, ..self }
    }

    /// A grid for work that could keep `threads` GPU threads busy, with at most `blocks` on each multiprocessor.
    fn grid(&self, threads: u64, blocks: u32) -> Grid {
        let device = self.volume.device();
        let (share, most) = match device {
            // A thread has one command in flight, so many are needed to keep a drive busy.
            Device::Cpu if self.volume.is_remote() => (1, 256),
            Device::Cpu if !self.is_mapped => (16, 32.max(device.processors())),
            Device::Cpu => (1 << 12, device.processors()),
            Device::Cuda(_) => (THREADS, blocks * device.processors()),
        };
        Grid { blocks: threads.div_ceil(share.into()).clamp(1, most.into()) as u32, threads: THREADS }
    }

    fn is_one_mapping(&self) -> bool {
        self.is_mapped && self.whole.file_count == 1
    }

    /// Whether rows are always copied straight out of one mapping.
    fn is_plain(&self) -> bool {
        self.is_one_mapping() && self.volume.cache_bytes() == 0
    }

    fn grid_by_line(&self, count: u64) -> Grid {
        let lines = count * self.whole.row_bytes.div_ceil(self.volume.line());
        self.grid(lines * u64::from(32 / self.whole.busy_lanes), if self.is_mapped { 1 } else { 2 })
    }

    fn grid_by_row(&self, count: u64) -> Grid {
        self.grid(count * self.whole.row_bytes.div_ceil(16), 8)
    }

    /// Queues the whole of a gather that [`is_short`], into `buffer`.
    ///
    /// # Safety
    /// The batch's addresses, and `buffer` with room for its rows, stay valid until the stream has passed.
    pub(super) unsafe fn run_short(&self, stream: &Stream, buffer: u64) -> Result<()> {
        let count = self.whole.count;
        let is_by_row = self.is_plain() || (self.whole.skips_cache != 0 && self.is_one_mapping());
        let grid = if is_by_row { self.grid_by_row(count) } else { self.grid_by_line(count) };
        // SAFETY: the caller's promise.
        Ok(unsafe {
            stream.launch(&FETCH_FEW, grid, Parameters { buffer, ordered_blocks: grid.blocks, ..self.whole })
        }?)
    }

    /// Whether a gather that [`is_short`] ends sooner on the caller's thread than another thread could be woken.
    pub(super) fn is_quick(&self) -> bool {
        self.volume.device() == Device::Cpu && self.is_mapped && self.whole.count * self.whole.row_bytes <= QUICK_BYTES
    }

    /// [`Batch::run_short`] on this thread, for a gather that is quick.
    ///
    /// # Safety
    /// The batch's addresses, and `buffer` with room for its rows, are valid.
    pub(super) unsafe fn run_here(&self, buffer: u64) {
        let parameters = Parameters { buffer, ordered_blocks: 1, ..self.whole };
        // SAFETY: the caller's promise, and the kernel's own parameters.
        unsafe { (FETCH_FEW.host)((&raw const parameters).cast(), 0, 1) };
    }

    /// Queues the check of every id. If one is bad, [`Batch::run`] then does nothing.
    ///
    /// # Safety
    /// The batch's addresses stay valid until the stream has passed.
    pub(super) unsafe fn validate(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            stream.fill(self.scratch, 0, SEEN_AT as usize)?;
            Ok(stream.launch(&VALIDATE, self.grid(self.whole.count, 8), self.whole)?)
        }
    }

    /// Queues the work for the ids at `positions`, whose rows are at `buffer`.
    ///
    /// # Safety
    /// As for [`Batch::validate`], and `buffer` has room for those rows.
    pub(super) unsafe fn run(&self, stream: &Stream, positions: Range<u64>, buffer: u64) -> Result<()> {
        let Parameters { row_bytes, id_bytes, .. } = self.whole;
        for start in positions.clone().step_by(MOST_IDS as usize) {
            let count = MOST_IDS.min(positions.end - start);
            let ids = self.whole.ids + start * u64::from(id_bytes);
            let mut part =
                Parameters { ids, count, buffer: buffer + (start - positions.start) * row_bytes, ..self.whole };
            // SAFETY: the caller's promise.
            let launch = |kernel: &'static Kernel, grid, part: Parameters| unsafe { stream.launch(kernel, grid, part) };
            let is_ordered = !is_short(self.purpose, count);
            if is_ordered {
                let (seen, buckets) = sort_words(count);
                part.seen = self.scratch + SEEN_AT;
                part.buckets = part.seen + 4 * seen;
                part.entries = part.buckets + 4 * buckets;
                part.order = part.entries + 4 * count;
                part.seen_bits = seen.ilog2();
                part.bucket_shift = part.rows.div_ceil(buckets).next_power_of_two().ilog2();
                part.bucket_count = buckets as u32;
                let per_part = self.scratch + PER_PART_AT;
                // SAFETY: inside the scratch.
                unsafe { stream.fill(per_part, 0, (part.entries - per_part) as usize) }?;
                launch(&SIFT, self.grid(count, 8), part)?;
                launch(&SCAN, Grid { blocks: 1, threads: 256 }, part)?;
                launch(&PLACE, self.grid(count, 8), part)?;
            }
            let lines = count * row_bytes.div_ceil(self.volume.line());
            let mut by_line = self.grid_by_line(count);
            part.ordered_blocks = by_line.blocks;
            if is_ordered && self.purpose == Purpose::Gather && self.volume.cache_bytes() > 0 {
                by_line.blocks += self.grid(lines, 64).blocks;
            }
            let by_row = self.grid_by_row(count);
            match self.purpose {
                Purpose::Gather if self.is_plain() => launch(&FETCH_PLAINLY, by_row, part)?,
                Purpose::Gather => launch(&FETCH, by_line, part)?,
                Purpose::Scatter => launch(&STORE, by_line, part)?,
                Purpose::Prefetch => launch(&LOAD, by_line, part)?,
            }
            if self.purpose == Purpose::Gather && (is_ordered || part.has_padding != 0) {
                launch(&FINISH, by_row, part)?;
            }
        }
        Ok(())
    }
}
