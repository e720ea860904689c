//! libcufile's log, kept in memory: left alone, it drops `cufile.log` into the working folder.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};

pub(super) const VARIABLE: &str = "CUFILE_LOGFILE_PATH";
const TAIL_BYTES: u64 = 8 << 10;

/// A file in memory, with a path that a child process can use too.
pub(super) fn memory_file(name: &str) -> Option<(File, PathBuf)> {
    // Above the standard streams, which may be closed.
    let file = File::from(rustix::io::fcntl_dupfd_cloexec(memfd_create(name, MemfdFlags::CLOEXEC).ok()?, 3).ok()?);
    let path = std::fs::canonicalize("/proc/self").ok()?.join(format!("fd/{}", file.as_raw_fd()));
    Some((file, path))
}

#[derive(Debug)]
pub(super) struct Log {
    /// None where the user has named a file.
    path: Option<PathBuf>,
    file: Option<File>,
    /// How much of it has been looked at for an error's message.
    quoted: AtomicU64,
}

impl Log {
    pub(super) fn new() -> Self {
        let is_ours = std::env::var_os(VARIABLE).is_none();
        let (file, path) = is_ours.then(|| memory_file("cufile.log")).flatten().unzip();
        Self { path: path.or_else(|| is_ours.then(|| "/dev/null".into())), file, quoted: AtomicU64::new(0) }
    }

    pub(super) fn path(&self) -> Option<&PathBuf> {
        self.path.as_ref()
    }

    /// Runs `open` with the variable set. The library has a parameter for the path, but opens its log before reading it.
    pub(super) fn named_during<T>(&self, open: impl FnOnce() -> T) -> T {
        unsafe extern "C" {
            static mut environ: *mut *mut c_char;
        }
        let setting = self.path.as_ref().and_then(|path| CString::new(format!("{VARIABLE}={}", path.display())).ok());
        let Some(setting) = setting else { return open() };
        // SAFETY: `setenv` could free the list under another thread's `getenv`. This leaves the old list whole, and puts
        // in its place one that is never freed. Ours is the last entry, so removing it moves no other.
        unsafe {
            let list = AtomicPtr::from_ptr(&raw mut environ);
            let old = list.load(Ordering::Acquire);
            let entries =
                (0..).map_while(|index| (!old.is_null()).then(|| *old.add(index)).filter(|entry| !entry.is_null()));
            let new: Vec<_> = entries.chain([setting.into_raw(), std::ptr::null_mut()]).collect();
            list.store(new.leak().as_mut_ptr(), Ordering::Release);
            let result = open();
            std::env::remove_var(VARIABLE);
            result
        }
    }

    /// The first errors that it has logged since the last call, as the end of a sentence. They name the cause.
    pub(super) fn news(&self) -> String {
        let Some(file) = &self.file else { return String::new() };
        let end = file.metadata().map_or(0, |facts| facts.len());
        let start = self.quoted.swap(end, Ordering::Relaxed).clamp(end.saturating_sub(TAIL_BYTES), end);
        let mut tail = vec![0; (end - start) as usize];
        let _ = file.read_exact_at(&mut tail, start);
        let tail = String::from_utf8_lossy(&tail);
        // After the level come the module and its line, then the message.
        let errors =
            tail.lines().filter_map(|line| Some(line.split_once(" ERROR ")?.1.trim().split_once(' ')?.1.trim()));
        let errors: Vec<_> = errors.take(3).collect();
        if errors.is_empty() { String::new() } else { format!("; its log says {:?}", errors.join("; ")) }
    }
}
