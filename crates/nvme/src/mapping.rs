//! Memory that a drive or another process reads and writes.

use std::io;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::Region;

pub(crate) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A readable and writable mapping, which a forked child does not inherit.
#[derive(Debug)]
pub struct Mapping {
    start: usize,
    bytes: usize,
    /// What was reserved, so that `start` could be put on a huge page.
    reserved: (usize, usize),
}

impl Mapping {
    /// Zeroed pages.
    pub(crate) fn anonymous(bytes: usize) -> io::Result<Self> {
        // SAFETY: a new mapping.
        let start = unsafe { mmap_anonymous(null_mut(), bytes, READ_WRITE, MapFlags::PRIVATE) }? as usize;
        Ok(Self { start, bytes, reserved: (start, bytes) })
    }

    /// Maps `bytes` of `descriptor` from `offset` on.
    pub fn shared(descriptor: impl AsFd, offset: u64, bytes: usize) -> io::Result<Self> {
        let room = bytes.saturating_add(HUGE_PAGE);
        // SAFETY: a new mapping, of which a part is then replaced. The advice changes no contents.
        unsafe {
            let reserved = mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)? as usize;
            let mapping = Self { start: reserved.next_multiple_of(HUGE_PAGE), bytes, reserved: (reserved, room) };
            mmap(mapping.start as _, bytes, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, descriptor, offset)?;
            madvise(reserved as _, room, Advice::LinuxDontFork)?;
            Ok(mapping)
        }
    }

    /// Whether it shows a device's memory rather than pages of RAM.
    pub fn is_device_memory(&self) -> io::Result<bool> {
        let areas = std::fs::read("/proc/self/smaps")?;
        let (areas, heading) = (String::from_utf8_lossy(&areas), format!("{:08x}-", self.start));
        let mut own = areas.lines().skip_while(|line| !line.starts_with(&heading));
        let flags = own.find_map(|line| line.strip_prefix("VmFlags:"));
        Ok(flags.is_some_and(|flags| flags.split(' ').any(|flag| flag == "pf")))
    }
}

// SAFETY: page-aligned, and mapped until it is dropped.
unsafe impl Region for Mapping {
    fn as_ptr(&self) -> *mut u8 {
        self.start as _
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: ours alone, and no longer in use.
        let _ = unsafe { munmap(self.reserved.0 as _, self.reserved.1) };
    }
}
