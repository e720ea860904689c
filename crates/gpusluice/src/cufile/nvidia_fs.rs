//! The kernel module's counters. They cover the whole host, so they support a leg and never prove one.

use std::path::Path;

/// The transfers that nvidia-fs has finished since it was loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelCounts {
    /// Reads that went well.
    pub reads: u64,
    /// Writes that went well.
    pub writes: u64,
}

impl KernelCounts {
    /// This machine's, if the module is loaded and counts.
    pub fn now() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    /// Those of the machine whose `proc` is in `root`. With counting off, the module leaves `ok=` out.
    pub fn under(root: &Path) -> Option<Self> {
        let text = std::fs::read_to_string(root.join("proc/driver/nvidia-fs/stats")).ok()?;
        let finished = |label: &str| {
            let rows = text.lines().filter_map(|line| line.split_once(':')).filter(|(row, _)| row.trim() == label);
            rows.flat_map(|(_, pairs)| pairs.split_whitespace()).find_map(|pair| pair.strip_prefix("ok=")?.parse().ok())
        };
        Some(Self { reads: finished("Reads")?, writes: finished("Writes")? })
    }
}
