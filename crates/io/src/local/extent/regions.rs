//! Which parts of an extent are in the page cache, remembered by region so that a read costs no system call.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use crate::local::{LocalFile, Mapping, page_bytes};

const SMALLEST_REGION: u64 = 2 << 20;
/// An answer is believed for this many seconds.
const LIFETIME: u32 = 4;
/// A drive takes about as long over this many scattered blocks as over a whole region.
const MANY_WRITES: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Resident = 1,
    Absent = 2,
    Unknown = 3,
}

#[derive(Debug)]
pub(super) struct Regions {
    /// Where the mapping and the first region start.
    start: u64,
    end: u64,
    mapping: Option<Mapping>,
    region_shift: u32,
    /// A `Presence` for the region as a whole, under the second at which it expires. Zero has not been asked.
    regions: Vec<AtomicU32>,
    /// How often each has been written. A count is halved each time that its region's residency is checked.
    writes: Vec<AtomicU8>,
}

impl Regions {
    pub(super) fn new(file: &LocalFile, range: Range<u64>) -> Self {
        let (start, end) = (range.start - range.start % page_bytes(), range.end);
        // Estimates are costly, so they are made for fewer regions.
        let most_regions = if file.residency().is_exact() { 1 << 20 } else { 1 << 10 };
        let region = ((end - start) / most_regions).max(SMALLEST_REGION).next_power_of_two();
        Self {
            start,
            end,
            mapping: (end > start).then(|| Mapping::new(file.file(), start..end).ok()).flatten(),
            region_shift: region.ilog2(),
            regions: (0..(end - start).div_ceil(region)).map(|_| AtomicU32::new(0)).collect(),
            writes: (0..(end - start).div_ceil(region)).map(|_| AtomicU8::new(0)).collect(),
        }
    }

    /// The mapping, unless there is none or the file has shrunk under it.
    pub(super) fn mapping(&self) -> Option<&Mapping> {
        self.mapping.as_ref().filter(|mapping| mapping.is_intact())
    }

    /// Where byte `offset` of the file is mapped.
    pub(super) fn address_of(&self, offset: u64) -> Option<*const u8> {
        Some(self.mapping()?.as_ptr().wrapping_add((offset - self.start) as usize))
    }

    /// Whether `range` of the file, which lies in the extent, is resident at `second`.
    pub(super) fn presence(&self, file: &LocalFile, range: &Range<u64>, second: u32) -> Presence {
        let [first, last] = [range.start, range.end - 1].map(|offset| self.region_of(offset));
        let presence = self.presence_of(file, first, second);
        if presence != Presence::Unknown && (first == last || self.presence_of(file, last, second) == presence) {
            return presence;
        }
        match file.residency().is_exact().then(|| file.share(range.clone())).flatten() {
            Some(share) if share.resident == 1.0 => Presence::Resident,
            Some(_) => Presence::Absent,
            None => Presence::Unknown,
        }
    }

    /// Takes note that the page at `offset` has been brought in.
    pub(super) fn note_arrival(&self, offset: u64) {
        let region = &self.regions[self.region_of(offset)];
        if region.load(Relaxed) & 3 == Presence::Absent as u32 {
            region.fetch_or(Presence::Unknown as u32, Relaxed);
        }
    }

    /// Counts a write of `range`, and says whether its region is resident and has had many of late.
    pub(super) fn count_write(&self, file: &LocalFile, range: &Range<u64>, second: u32) -> bool {
        let count = &self.writes[self.region_of(range.start)];
        let before = count.load(Relaxed);
        count.store(before.saturating_add(1), Relaxed);
        let is_small = 1 << self.region_shift == SMALLEST_REGION;
        is_small && before >= MANY_WRITES && self.presence(file, range, second) == Presence::Resident
    }

    fn region_of(&self, offset: u64) -> usize {
        ((offset - self.start) >> self.region_shift) as usize
    }

    fn presence_of(&self, file: &LocalFile, region: usize, second: u32) -> Presence {
        let known = self.regions[region].load(Relaxed);
        let before = [Presence::Unknown, Presence::Resident, Presence::Absent, Presence::Unknown][known as usize & 3];
        if second < known >> 2 {
            return before;
        }
        let within = region << self.region_shift..(region + 1) << self.region_shift;
        let range = self.start + within.start as u64..(self.start + within.end as u64).min(self.end);
        let share = file.share(range);
        let presence = match share.map(|share| share.resident) {
            Some(1.0) => Presence::Resident,
            Some(0.0) => Presence::Absent,
            _ => Presence::Unknown,
        };
        self.regions[region].store((second + LIFETIME) << 2 | presence as u32, Relaxed);
        self.writes[region].store(self.writes[region].load(Relaxed) / 2, Relaxed);
        // A prefetch of an unmapped page does nothing, and a fault costs as much as twenty copies. A region that was
        // only sampled, or a large one, is left to its faults.
        let is_small_and_sure = share.is_some_and(|share| !share.estimated) && within.len() as u64 == SMALLEST_REGION;
        if let Some(mapping) =
            self.mapping().filter(|_| presence == Presence::Resident && before != presence && is_small_and_sure)
        {
            let _ = mapping.populate(within);
        }
        presence
    }
}
