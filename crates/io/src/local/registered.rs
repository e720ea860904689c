//! Descriptors and memory that a ring holds for as long as it lasts.
//!
//! Linux otherwise takes a reference to the file and pins the pages for every request. That is up to a fifth of the time of
//! a small direct read.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::IoUring;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::residency::is_ext4_or_xfs;

/// The inode of the user namespace in which capabilities count for the whole machine.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

#[derive(Debug, Default)]
pub(super) struct Registered {
    /// In order. An entry names one by its place here.
    descriptors: Vec<RawFd>,
    memory: Range<usize>,
}

impl Registered {
    /// Whatever cannot be registered is left out, and its requests take the usual way.
    ///
    /// # Safety
    /// The files stay open, and the same pages stay at `memory`, until [`Registered::release`].
    pub(super) unsafe fn with(ring: &IoUring, files: &[&File], memory: Range<usize>) -> Self {
        // Other file systems, above all those from outside the kernel's tree, may not take registered memory.
        if files.is_empty() || !files.iter().all(|file| is_ext4_or_xfs(file)) {
            return Self::default();
        }
        let mut descriptors: Vec<_> = files.iter().map(|file| file.as_raw_fd()).collect();
        descriptors.sort_unstable();
        if ring.submitter().register_files(&descriptors).is_err() {
            return Self::default();
        }
        let buffer = libc::iovec { iov_base: memory.start as _, iov_len: memory.len() };
        // SAFETY: the caller's promise.
        let has_memory = may_lock_freely() && unsafe { ring.submitter().register_buffers(&[buffer]) }.is_ok();
        Self { descriptors, memory: if has_memory { memory } else { 0..0 } }
    }

    pub(super) fn place_of(&self, file: &File) -> Option<u32> {
        self.descriptors.binary_search(&file.as_raw_fd()).ok().map(|place| place as u32)
    }

    /// Whether the ring's buffer 0 has these bytes.
    pub(super) fn holds(&self, start: *mut u8, len: usize) -> bool {
        self.memory.contains(&start.addr()) && start.addr() + len <= self.memory.end
    }

    /// Lets go now. Closing the ring would do so only some time later, and not at all while a forked child has it.
    pub(super) fn release(&self, ring: &IoUring) -> std::io::Result<()> {
        let files = if self.descriptors.is_empty() { Ok(()) } else { ring.submitter().unregister_files() };
        files.and(if self.memory.is_empty() { Ok(()) } else { ring.submitter().unregister_buffers() })
    }
}

/// Registered memory and the rings themselves count against one limit, so under a limit this could leave none for a ring.
fn may_lock_freely() -> bool {
    let is_exempt = || {
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK))
            && rustix::fs::stat("/proc/self/ns/user").is_ok_and(|namespace| namespace.st_ino == FIRST_USER_NAMESPACE)
    };
    getrlimit(Resource::Memlock).current.is_none() || is_exempt()
}
