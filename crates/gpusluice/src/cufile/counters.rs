//! libcufile's statistics at level 3. They count operations, for the whole process.

use gpusluice_device::Device;

/// A GPU's UUID.
pub type Uuid = [u8; 16];

/// The UUID under which `device` is counted. The CPU's is all zeros, which is no GPU's.
pub fn uuid_of(device: Device) -> Uuid {
    let digits = device.info().map(|info| info.uuid.trim_start_matches("GPU").replace('-', ""));
    digits.and_then(|digits| u128::from_str_radix(&digits, 16).ok()).unwrap_or(0).to_be_bytes()
}

/// Where the members of `CUfileStatsLevel3_t` lie. Release 1.19 moved them, and kept the soname.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size of level 1, which comes first in the other levels.
    pub level1_bytes: usize,
}

impl Layout {
    /// The most GPUs that it has room for.
    pub const GPUS: usize = 16;
    /// The size of one GPU's counters.
    pub(crate) const GPU_BYTES: usize = 248;

    /// The layout for what `cuFileGetVersion` gives, if that release has statistics and is known.
    pub fn of(version: i32) -> Option<Self> {
        match version {
            1150..1190 => Some(Self { level1_bytes: 512 }),
            1190..1210 => Some(Self { level1_bytes: 624 }),
            _ => None,
        }
    }

    /// The size of level 2, and so the offset of the number of GPUs.
    pub const fn level2_bytes(self) -> usize {
        self.level1_bytes + 512
    }

    /// The offset of a GPU's counters. That of GPU number [`Layout::GPUS`] is the size of level 3.
    pub const fn gpu_offset(self, index: usize) -> usize {
        self.level2_bytes() + 8 + index * Self::GPU_BYTES
    }
}

/// One GPU's reads, or its writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// By all routes.
    pub bytes: u64,
    /// By all routes.
    pub operations: u64,
    /// Operations through nvidia-fs.
    pub nvfs: u64,
    /// Operations by PCI peer-to-peer DMA.
    pub p2pdma: u64,
    /// Operations that were staged.
    pub posix: u64,
}

impl Counts {
    /// What was counted after `earlier`, unless the counters were reset meanwhile.
    pub fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.checked_sub(earlier.bytes)?,
            operations: self.operations.checked_sub(earlier.operations)?,
            nvfs: self.nvfs.checked_sub(earlier.nvfs)?,
            p2pdma: self.p2pdma.checked_sub(earlier.p2pdma)?,
            posix: self.posix.checked_sub(earlier.posix)?,
        })
    }
}

/// Batches, which have counters of their own for all GPUs and both directions together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchCounts {
    /// Submissions through nvidia-fs.
    pub nvfs: u64,
    /// Submissions by PCI peer-to-peer DMA.
    pub p2pdma: u64,
    /// Submissions of any other kind: mixed, AIO or io_uring.
    pub other: u64,
    /// Entries that were queued for staging.
    pub posix_entries: u64,
}

impl BatchCounts {
    /// What was counted after `earlier`, unless the counters were reset meanwhile.
    pub fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            nvfs: self.nvfs.checked_sub(earlier.nvfs)?,
            p2pdma: self.p2pdma.checked_sub(earlier.p2pdma)?,
            other: self.other.checked_sub(earlier.other)?,
            posix_entries: self.posix_entries.checked_sub(earlier.posix_entries)?,
        })
    }
}

/// The counters at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Each GPU, with its reads and its writes.
    pub gpus: Vec<(Uuid, Counts, Counts)>,
    /// The batches.
    pub batches: BatchCounts,
}

impl Snapshot {
    /// Reads what `cuFileGetStatsL3` wrote, unless it cannot be in this layout.
    pub fn read(layout: Layout, words: &[u64]) -> Option<Self> {
        let words = words.get(..layout.gpu_offset(Layout::GPUS) / 8)?;
        let at = |offset: usize| words[offset / 8];
        let gpu = |index| {
            let at = |offset| at(layout.gpu_offset(index) + offset);
            let counts = |first| Counts {
                bytes: at(first),
                operations: at(first + 32),
                p2pdma: at(first + 40),
                nvfs: at(first + 48),
                posix: at(first + 56),
            };
            ((u128::from(at(8)) << 64 | u128::from(at(0))).to_le_bytes(), counts(16), counts(120))
        };
        let gpus = Some(at(layout.level2_bytes()) as u32 as usize).filter(|gpus| *gpus <= Layout::GPUS)?;
        let other = at(352).saturating_add(at(368)).saturating_add(at(384));
        let batches = BatchCounts { nvfs: at(320), p2pdma: at(336), other, posix_entries: at(272) };
        Some(Self { gpus: (0..gpus).map(gpu).collect(), batches })
    }

    /// The reads and the writes of one GPU. One that is not listed has had none.
    pub fn of(&self, uuid: &Uuid) -> (Counts, Counts) {
        self.gpus
            .iter()
            .find(|(listed, ..)| listed == uuid)
            .map(|&(_, reads, writes)| (reads, writes))
            .unwrap_or_default()
    }
}
