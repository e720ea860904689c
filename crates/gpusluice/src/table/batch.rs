//! Queues the kernels of one gather. The layouts are those of `kernels/gather.cu`.

use gpusluice_device::{Device, Grid, Kernel, Stream};

use crate::kernels::kernels;
use crate::{ErrorKind, Layout, Result};

kernels!("gather":
    VALIDATE = gpusluice_validate,
    SIFT = gpusluice_sift,
    SCAN = gpusluice_scan,
    PLACE = gpusluice_place,
    FETCH = gpusluice_fetch,
    REPEAT = gpusluice_repeat,
);

/// Longer lists are gathered in parts, which bounds the scratch.
const MOST_IDS: u64 = 4 << 20;
/// Below this, four more launches cost more than ordering gains.
const WORTH_ORDERING: u64 = 4096;
const MOST_BUCKETS: u64 = 1 << 16;
const THREADS: u32 = 256;

/// Scratch starts with a call's own findings, its refusal flag and its count of unique ids.
const REFUSED_AT: u64 = size_of::<Findings>() as u64;
const HEAD_BYTES: u64 = 64;
const UNIQUE_AT: u64 = HEAD_BYTES;

/// What the kernels found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Findings {
    has_bad_id: u64,
    bad_id: i64,
    bad_position: u64,
    /// Rows delivered, padding apart.
    pub(super) rows: u64,
    /// Those of them that were copied from an earlier place in their batch.
    pub(super) repeats: u64,
}

impl Findings {
    /// # Safety
    /// `address` holds findings, in the memory of `stream`'s device.
    pub(super) unsafe fn read(stream: &Stream, address: u64) -> Result<Self> {
        let mut findings = Self::default();
        // A copy to pageable memory would spin until the stream got there.
        stream.synchronize()?;
        // SAFETY: the caller's promise, and a local that outlives the wait.
        unsafe { stream.copy(&raw mut findings as u64, address, size_of::<Self>()) }?;
        stream.spin()?;
        Ok(findings)
    }

    pub(super) fn require_valid(&self, layout: &Layout) -> Result<()> {
        if self.has_bad_id == 0 {
            return Ok(());
        }
        Err(ErrorKind::IdOutOfRange { id: self.bad_id, position: self.bad_position, rows: layout.rows() }.into())
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
struct Parameters {
    table: u64,
    rows: u64,
    row_bytes: u64,
    ids: u64,
    count: u64,
    padding_id: i64,
    out: u64,
    findings: u64,
    is_refused: u64,
    unique: u64,
    seen: u64,
    buckets: u64,
    first: u64,
    order: u64,
    seen_bits: u32,
    bucket_count: u32,
    bucket_shift: u32,
    id_bytes: u32,
    has_padding: u32,
}
const _: () = assert!(size_of::<Parameters>() == 136);

/// One gather, all of whose addresses are in the memory of the stream's device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch<'a> {
    pub(super) stream: &'a Stream,
    pub(super) layout: &'a Layout,
    /// Row 0.
    pub(super) table: u64,
    pub(super) ids: u64,
    pub(super) id_bytes: u64,
    pub(super) count: u64,
    pub(super) padding: Option<i64>,
    /// At least [`scratch_bytes`].
    pub(super) scratch: u64,
    pub(super) findings: u64,
}

pub(super) fn preload(device: Device) -> Result<()> {
    Ok([&VALIDATE, &SIFT, &SCAN, &PLACE, &FETCH, &REPEAT].into_iter().try_for_each(|kernel| device.preload(kernel))?)
}

/// The lengths, in words, of the hash table and of the buckets.
fn sort_words(count: u64) -> (u64, u64) {
    ((count + count / 2).next_power_of_two(), count.next_power_of_two().min(MOST_BUCKETS))
}

pub(super) fn scratch_bytes(count: u64) -> u64 {
    let count = count.min(MOST_IDS);
    let (seen, buckets) = sort_words(count);
    (2 * HEAD_BYTES + if count < WORTH_ORDERING { 0 } else { 4 * (seen + buckets + 2 * count) }).next_multiple_of(256)
}

impl Batch<'_> {
    fn parameters(&self) -> Parameters {
        Parameters {
            table: self.table,
            rows: self.layout.rows(),
            row_bytes: self.layout.row_bytes(),
            ids: self.ids,
            count: self.count,
            padding_id: self.padding.unwrap_or(0),
            findings: self.findings,
            is_refused: self.scratch + REFUSED_AT,
            unique: self.scratch + UNIQUE_AT,
            id_bytes: self.id_bytes as u32,
            has_padding: self.padding.is_some().into(),
            ..Parameters::default()
        }
    }

    /// A grid for work that could keep `threads` GPU threads busy.
    fn grid(&self, threads: u64) -> Grid {
        let device = self.stream.device();
        let (share, most) = match device {
            Device::Cpu => (1 << 16, device.processors()),
            Device::Cuda(_) => (THREADS, 8 * device.processors()),
        };
        Grid { blocks: threads.div_ceil(share.into()).clamp(1, most.into()) as u32, threads: THREADS }
    }

    /// Queues the check of every id. If one is bad, [`Batch::gather`] then does nothing.
    ///
    /// # Safety
    /// The batch's addresses stay valid until the stream has passed.
    pub(super) unsafe fn validate(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.stream.fill(self.scratch, 0, HEAD_BYTES as usize)?;
            Ok(self.stream.launch(&VALIDATE, self.grid(self.count), self.parameters())?)
        }
    }

    /// Queues the gathering of the rows at `positions` among the ids into `out`, and returns the number of parts.
    ///
    /// # Safety
    /// As for [`Batch::validate`], and `out` has room for those rows.
    pub(super) unsafe fn gather(&self, positions: std::ops::Range<u64>, out: u64) -> Result<u64> {
        let row_bytes = self.layout.row_bytes();
        for start in positions.clone().step_by(MOST_IDS as usize) {
            let count = MOST_IDS.min(positions.end - start);
            let (ids, out) = (self.ids + start * self.id_bytes, out + (start - positions.start) * row_bytes);
            let mut part = Parameters { ids, count, out, ..self.parameters() };
            let (by_id, by_row) = (self.grid(count), self.grid(count * row_bytes.div_ceil(16).max(4)));
            let mut steps: &[(&'static Kernel, Grid)] = &[(&FETCH, by_row)];
            let one_block = Grid { blocks: 1, threads: 1024 };
            let ordered = [(&SIFT, by_id), (&SCAN, one_block), (&PLACE, by_id), (&FETCH, by_row), (&REPEAT, by_row)];
            if count >= WORTH_ORDERING {
                let (seen, buckets) = sort_words(count);
                part.seen = self.scratch + 2 * HEAD_BYTES;
                part.buckets = part.seen + 4 * seen;
                part.first = part.buckets + 4 * buckets;
                part.order = part.first + 4 * count;
                part.seen_bits = seen.ilog2();
                part.bucket_shift = self.layout.rows().div_ceil(buckets).next_power_of_two().ilog2();
                part.bucket_count = buckets as u32;
                // SAFETY: inside the scratch.
                unsafe { self.stream.fill(part.seen, 0, (part.first - part.seen) as usize) }?;
                steps = &ordered;
            }
            // SAFETY: the caller's promise.
            steps.iter().try_for_each(|&(kernel, grid)| unsafe { self.stream.launch(kernel, grid, part) })?;
        }
        Ok((positions.end - positions.start).div_ceil(MOST_IDS))
    }
}
