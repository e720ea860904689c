//! Registered files. A handle is a number that is never used again, so a stale one is an error and not a crash.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice::cufile::Library;
use gpusluice::cufile::abi::Descriptor;
use gpusluice::{Error, ErrorKind, File, FileOptions, Mode};
use gpusluice_fork::InheritedLock;

use super::driver;
use super::pin_ahead::PinAhead;
use super::statistics::counting;
use crate::answer::{Code, Failure, Result, given};
use crate::arguments::{Direction, Out};
use crate::session::SESSION;

static HANDLES: InheritedLock<BTreeMap<usize, Arc<Handle>>> = InheritedLock::new(BTreeMap::new());

/// For a file or a batch.
pub(super) fn new_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

fn not_registered() -> Failure {
    Code::HandleNotRegistered.because(Error::invalid("the handle has been deregistered, or was never registered"))
}

pub(super) struct Handle {
    pub(super) file: Arc<File>,
    pub(super) pin_ahead: PinAhead,
    /// The program's descriptor, and the device and inode that it had.
    identity: (RawFd, u64, u64),
    flags: i32,
    /// Where the program asked, by `O_SYNC` or `O_DSYNC`, that each write be durable.
    to_sync: Option<std::fs::File>,
}

impl Handle {
    pub(super) fn find(id: usize) -> Result<Arc<Self>> {
        Code::InvalidValue.unless(id != 0)?;
        HANDLES.read().get(&id).cloned().ok_or_else(not_registered)
    }

    fn open(descriptor: &Descriptor) -> Result<Self> {
        const FILE_SYSTEM_IN_USER_SPACE: i32 = 3;
        Code::IoNotSupported.unless(descriptor.kind != FILE_SYSTEM_IN_USER_SPACE)?;
        let fd = descriptor.fd as RawFd;
        // SAFETY: it only asks, and fails for a number that is not open.
        let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
        Code::InvalidValue.unless(descriptor.kind == Descriptor::FD && flags >= 0)?;
        Code::InvalidOpenFlag.unless(flags & (libc::O_APPEND | libc::O_PATH) == 0)?;
        let no_descriptor = |error| Code::NoNewDescriptor.because(Error::io("open the file again", error));
        // Not a duplicate: closing one would use up an error that NFS keeps for the program's own `close`.
        // SAFETY: it is open, the program keeps it so during the call, and it is never closed here.
        let theirs = ManuallyDrop::new(unsafe { std::fs::File::from_raw_fd(fd) });
        let facts = theirs.metadata().map_err(no_descriptor)?;
        Code::InvalidFileType.unless(facts.is_file())?;

        let mode = if flags & libc::O_ACCMODE == libc::O_RDONLY { Mode::Read } else { Mode::Update };
        let options = FileOptions::new().mode(mode).route(SESSION.settings.route);
        let options = SESSION.settings.pinned.into_iter().fold(options, FileOptions::pinned);
        let file = options.open_again(&theirs).map_err(|error| match error.kind() {
            ErrorKind::Io { .. } => Code::NoNewDescriptor.because(error),
            _ => error.into(),
        })?;
        // Any libcufile that it loaded would be this library, or would call back into it.
        Library::choose(None);
        let to_sync = (flags & libc::O_DSYNC != 0).then(|| gpusluice_io::local::reopen(&theirs, mode != Mode::Read, 0));
        let (identity, to_sync) = ((fd, facts.dev(), facts.ino()), to_sync.transpose().map_err(no_descriptor)?);
        Ok(Self { file: file.into(), pin_ahead: PinAhead::default(), identity, flags, to_sync })
    }

    /// Refuses what the program's own descriptor could not do, with libcufile's code for that.
    pub(super) fn admit(&self, direction: Direction) -> Result {
        let (action, forbidding) = [("read", libc::O_WRONLY), ("write", libc::O_RDONLY)][direction as usize];
        if self.flags & libc::O_ACCMODE != forbidding {
            return Ok(());
        }
        let cause = Error::invalid(format!("its descriptor was not opened to {action}")).on(self.file.path());
        Err(Code::InvalidOpenFlag.because(cause))
    }

    /// Completes a call that has moved its bytes. This makes no CUDA call.
    pub(super) fn finish(&self, direction: Direction) -> Result {
        if direction == Direction::Write {
            self.pin_ahead.reset();
            let synced = self.to_sync.as_ref().map_or(Ok(()), std::fs::File::sync_all);
            synced.map_err(|error| Error::io("make it durable", error).on(self.file.path()))?;
        }
        Ok(())
    }

    fn close(&self) {
        self.pin_ahead.stop();
        // NFS and FUSE may report a failed write only now, and cuFileHandleDeregister returns nothing.
        if let Err(error) = self.file.close() {
            SESSION.failed("closing a file", &error);
            gpusluice::unreported::report(error);
        }
    }
}

pub(crate) fn register(out: Out<usize>, descriptor: Option<&Descriptor>) -> Result {
    let register = || {
        let (out, descriptor) = (given(out)?, given(descriptor)?);
        driver::open_if_closed()?;
        let (handle, mut handles) = (Handle::open(descriptor)?, HANDLES.write());
        Code::HandleAlreadyRegistered.unless(handles.values().all(|other| other.identity != handle.identity))?;
        handles.insert(*out.write(new_id()), handle.into());
        Ok(())
    };
    counting(|counted| &mut counted.handles[0], register())
}

pub(crate) fn deregister(id: usize) -> Result {
    let handle = HANDLES.write().remove(&id);
    counting(|counted| &mut counted.handles[1], handle.map(|handle| handle.close()).ok_or_else(not_registered))
}

pub(super) fn close_all() {
    let handles = std::mem::take(&mut *HANDLES.write());
    handles.values().for_each(|handle| handle.close());
}
