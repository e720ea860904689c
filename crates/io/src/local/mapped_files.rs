//! Which files lie behind this process's memory.

use std::ops::Range;
use std::path::PathBuf;

/// A mapping of a file, as /proc/self/maps lists it.
#[derive(Debug)]
pub struct MappedFile {
    /// Where it lies in memory.
    pub addresses: Range<u64>,
    /// The file's number. The list's device is left out, since on btrfs and overlayfs it is not that of `stat`.
    pub inode: u64,
    /// The file's path now.
    pub path: PathBuf,
}

/// The process's mappings of files, in the order of their addresses. Without /proc there are none.
pub fn mapped_files() -> Vec<MappedFile> {
    let parse = |line: &str| {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let addresses = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let inode = fields.nth(3)?.parse().ok().filter(|&inode| inode != 0)?;
        Some(MappedFile { addresses, inode, path: fields.next()?.trim_start().into() })
    };
    String::from_utf8_lossy(&std::fs::read("/proc/self/maps").unwrap_or_default()).lines().filter_map(parse).collect()
}
