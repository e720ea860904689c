//! Small writes through a mapping, for regions that take many of them.
//!
//! `pwrite` holds the file's lock while it walks every block of a large page, so all threads together make about 200,000
//! calls a second (E1). Stores run side by side. One dirties its whole page, of up to 2 MiB, so a region with only a few
//! writes uses `pwrite`.

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, futimens};

use crate::Request;
use crate::local::residency::is_ext4_or_xfs;
use crate::local::{Mapping, page_bytes};

/// Linux's limit on the ranges of one call.
const MOST_AT_ONCE: usize = 1024;

#[derive(Debug)]
pub(super) struct Stores {
    /// The pages of the extent.
    pages: Range<u64>,
    mapping: OnceLock<Option<Mapping>>,
    is_refused: AtomicBool,
}

impl Stores {
    /// For `extent` of `file`. Other file systems may not track a mapping's stores, or may make them slow.
    pub(super) fn new(file: &File, extent: &Range<u64>) -> Self {
        let pages = extent.start - extent.start % page_bytes()..extent.end;
        Self { pages, mapping: OnceLock::new(), is_refused: (!is_ext4_or_xfs(file)).into() }
    }

    pub(super) fn takes(&self, request: &Request) -> bool {
        !self.is_refused.load(Relaxed) && request.payload.contiguous().is_some()
    }

    /// Writes as many of `requests` as it can, from the first on, and says how many. They lie in the extent, which starts at
    /// `base`, and it [`takes`](Self::takes) each.
    ///
    /// # Safety
    /// Their memory is valid.
    pub(super) unsafe fn write(&self, file: &File, base: u64, requests: &[Request]) -> usize {
        let mapping = self.mapping.get_or_init(|| Mapping::writable(file, self.pages.clone()).ok());
        // A store to a page that is dirty already would not move the mtime, by which others see a write.
        let [last_access, last_modification] = [UTIME_OMIT, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
        let Some(mapping) =
            mapping.as_ref().filter(|_| futimens(file, &Timestamps { last_access, last_modification }).is_ok())
        else {
            self.is_refused.store(true, Relaxed);
            return 0;
        };
        let spans = |request: &Request| {
            let to = mapping.as_ptr().wrapping_add((base + request.offset - self.pages.start) as usize).cast_mut();
            let from = request.payload.contiguous().unwrap_or_default();
            [to, from].map(|start| libc::iovec { iov_base: start.cast(), iov_len: request.needed }).into()
        };
        let (to, from): (Vec<_>, Vec<_>) = requests.iter().take(MOST_AT_ONCE).map(spans).unzip();
        // The kernel copies, so that a full disk or a file that has shrunk ends the call, where our own store would raise SIGBUS.
        // SAFETY: the targets lie in the mapping, and the sources are the caller's promise.
        let copied = unsafe {
            libc::process_vm_readv(libc::getpid(), to.as_ptr(), to.len() as _, from.as_ptr(), from.len() as _, 0)
        };
        if copied < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
            self.is_refused.store(true, Relaxed);
        }
        let mut left = Some(copied.max(0) as usize);
        let is_whole = |span: &&libc::iovec| {
            left = left.and_then(|left| left.checked_sub(span.iov_len));
            left.is_some()
        };
        to.iter().take_while(is_whole).count()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use gpusluice_testing::skip;

    use super::*;
    use crate::{Opcode, Payload};

    #[test]
    fn stores_move_the_mtime_and_end_at_a_page_that_the_file_has_lost() {
        let (file, page, mut bytes) = (tempfile::tempfile().unwrap(), page_bytes(), *b"ours");
        file.set_len(3 * page).unwrap();
        let (stores, start) = (Stores::new(&file, &(7..3 * page)), bytes.as_mut_ptr());
        let requests = [1, 2 * page, 9].map(|offset| Request::new(0, Opcode::Write, offset, Payload::of(start, 4)));
        if !stores.takes(&requests[0]) {
            return skip("needs a temporary folder on ext4 or XFS");
        }
        // SAFETY: `bytes` outlives the calls.
        let write = || unsafe { stores.write(&file, 7, &requests) };
        assert_eq!(write(), 3);
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(write(), 3);
        assert!(file.metadata().unwrap().modified().unwrap() > std::time::UNIX_EPOCH);
        file.set_len(page).unwrap();
        assert_eq!(write(), 1);
        let mut found = [0; 13];
        file.read_exact_at(&mut found, 7).unwrap();
        assert_eq!((&found, file.metadata().unwrap().len()), (b"\0ours\0\0\0\0ours", page));
    }
}
