//! The calls of a [`Volume`].

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use gpusluice_device::{Pinned, release_retired, retire};
use gpusluice_provenance::Operation;

use super::backing::Backing;
use super::counters::Mark;
use super::grant::Grant;
use super::interrupts::{self, is_interrupt};
use super::members::Members;
use super::options::VolumeOptions;
use super::session::Session;
use super::signals::Beacon;
use super::{live, mapped};
use crate::handle::Handle;
use crate::memory::Pool;
use crate::record::Recorder;
use crate::{Device, Error, ErrorKind, Receipt, Result, Source, Stream, interrupt, unreported};

/// Storage that kernels reach through `gpusluice::Volume` of `<gpusluice/volume.cuh>`.
///
/// A handle does not say which kernels use it, so every method that waits, waits for the whole device. Launch nothing
/// with the handle while another thread is in `invalidate` or `close`, or flushes a volume that has failed.
///
/// Dropping a writable volume closes it; if writes are lost then, that is printed and the process's exit status fails.
/// A read-only one is released by a later blocking call.
pub struct Volume {
    session: Arc<Handle<Session>>,
    /// Set on closing.
    last_receipt: OnceLock<Result<Receipt>>,
    beacon: Arc<Beacon>,
    handle: u64,
    len: AtomicU64,
    line: u64,
    stripe: u64,
    cache_bytes: u64,
    device: Device,
    pub(super) recorder: Recorder,
    /// For host memory that the device cannot reach.
    pub(super) bounce: Pool<Pinned>,
    pub(super) is_writable: bool,
    is_grant: bool,
    is_remote: bool,
    /// Whether a call has returned its present failure.
    has_reported: AtomicBool,
}

impl Volume {
    pub(super) fn over(members: Members, options: &VolumeOptions) -> Result<Self> {
        let path = members.path().to_owned();
        let session = Session::open(members, options).map_err(|error| error.on(&path))?;
        Ok(Self {
            beacon: session.beacon.clone(),
            handle: session.handle(),
            len: session.members.len.into(),
            line: options.line,
            stripe: options.stripe,
            cache_bytes: session.cache.bytes(),
            device: session.device(),
            recorder: Recorder::new(&options.settings),
            bounce: Pool::default(),
            is_grant: session.members.grant.is_some(),
            is_remote: session.members.is_remote(),
            is_writable: session.is_writable(),
            has_reported: false.into(),
            last_receipt: OnceLock::new(),
            session: live::listed(Handle::new(path, session)),
        })
    }

    /// What a kernel takes as its `gpusluice::Volume`. After `close` it answers `Status::Closed`.
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where its kernels run.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its first file.
    pub fn path(&self) -> &Path {
        self.session.path()
    }

    /// The length of a line in bytes.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The size of the cache that it was given.
    pub fn cache_bytes(&self) -> u64 {
        self.cache_bytes
    }

    /// Whether misses take the mapped route.
    pub(crate) fn is_mapped(&self) -> bool {
        self.session.shared(|session| Ok(matches!(session.backing, Backing::Mapped(_)))).unwrap_or(false)
    }

    /// Whether its bytes come from a server.
    pub(crate) fn is_remote(&self) -> bool {
        self.is_remote
    }

    /// Whether it is over a broker's grant.
    pub(crate) fn is_grant(&self) -> bool {
        self.is_grant
    }

    /// Whether it is over a grant of the file at `path`. Not a stable interface.
    #[doc(hidden)]
    pub fn is_grant_of(&self, path: &Path) -> Result<bool> {
        let inode = path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let has_it = |grant: &Grant| inode.is_some_and(|inode| grant.description.inodes.contains(&inode));
        self.session.shared(|session| Ok(session.members.grant.as_ref().is_some_and(has_it)))
    }

    /// Its sources, each with its name. A grant has none.
    pub(crate) fn sources(&self) -> Result<Vec<(PathBuf, Arc<dyn Source>)>> {
        self.session
            .shared(|session| Ok(session.members.list.iter().map(|it| (it.path.clone(), it.source.clone())).collect()))
    }

    /// The bytes that one file holds before the next begins.
    pub(crate) fn stripe(&self) -> u64 {
        self.stripe
    }

    /// Whether it was opened cold, and could be mapped now. It asks the page cache about all of its files.
    pub(crate) fn has_become_warm(&self) -> bool {
        let is_warm = |session: &Session| session.may_become_mapped() && mapped::is_resident(&session.members);
        self.session.shared(|session| Ok(is_warm(session))).unwrap_or(false)
    }

    /// Chooses its route again. No kernel may be using it.
    pub(crate) fn reroute(&self) -> Result<()> {
        self.session.exclusive(Session::reroute)
    }

    /// Runs `kernel`, which reads a volume that is mapped for the CPU, on this thread. Then it checks as `check_now` does.
    pub(crate) fn run_here(&self, kernel: impl FnOnce()) -> Result<()> {
        self.checking(|session| {
            session.guard_mappings();
            kernel();
            session.check_unguarded()
        })
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.session.is_closed()
    }

    /// Waits for the device, and returns the first failure of any kernel, or a change to the files from outside.
    /// The failure stays until [`Volume::invalidate`].
    ///
    /// An [interrupt](crate::interruptible) stops the kernels that use the volume. If they could write, the next
    /// `check`, `flush` or `close` reports that, once.
    pub fn check(&self) -> Result<()> {
        let waited = self.resuming(|| {
            let waited = self.wait_or_stop();
            if self.is_writable && self.is_interrupted() {
                self.beacon.report_stopped_kernels();
            }
            waited
        });
        self.recorder.count_failure(Operation::Volume, waited.and_then(|()| self.check_after_wait()))
    }

    /// [`Volume::check`] for a caller that has already waited for the device.
    pub(crate) fn check_after_wait(&self) -> Result<()> {
        self.check_now().and(self.session.shared(Session::take_stopped_kernel)).and_then(|()| self.check_routes())
    }

    /// Fails if a route or a fallback has excluded the run. Rules about figures, which may yet change, wait for `close`.
    fn check_routes(&self) -> Result<()> {
        self.session.shared(|session| self.recorder.judge.for_parts().check(|| session.receipt_since(&session.opened)))
    }

    /// `check`, for what has happened so far. It makes no CUDA call. Not a stable interface.
    #[doc(hidden)]
    pub fn check_now(&self) -> Result<()> {
        self.checking(Session::check)
    }

    fn checking(&self, check: impl FnOnce(&Session) -> Result<()>) -> Result<()> {
        self.session.shared(check).inspect_err(|_| _ = self.has_reported.fetch_or(!self.is_interrupted(), Relaxed))
    }

    /// Waits for the device, and makes every write durable. It does so even after a failure, which it then returns.
    pub fn flush(&self) -> Result<()> {
        let settled = self.resuming(|| self.alone(Session::settle));
        self.recorder.count_failure(Operation::Volume, settled.and_then(|()| self.check_after_wait()))
    }

    /// Flushes for a program that has left it open. Fails only if writes are lost now, or a kernel has failed and no
    /// call has reported that. Not a stable interface.
    #[doc(hidden)]
    pub fn flush_unattended(&self) -> Result<()> {
        if self.is_closed() {
            return Ok(());
        }
        self.alone(|session| {
            let has_writes = session.has_unflushed_writes()?;
            let is_news =
                |error: &Error| !matches!(error.kind(), ErrorKind::Changed(_)) && !self.has_reported.load(Relaxed);
            let lost =
                session.finish_writing().err().filter(|error| has_writes || is_interrupt(error) || is_news(error));
            let failure =
                || session.check().err().filter(|error| (has_writes && session.is_out_of_reach()) || is_news(error));
            lost.or_else(failure).map_or_else(|| session.take_stopped_kernel(), Err)
        })
    }

    /// [`Volume::flush_unattended`], and then releases everything. Not a stable interface.
    #[doc(hidden)]
    pub fn close_unattended(&self) -> Result<()> {
        let flushed = self.flush_unattended();
        if !flushed.as_ref().is_err_and(is_interrupt) && !self.is_closed() {
            let _ = self.release(|_| Ok(()));
        }
        flushed
    }

    /// Flushes, and then starts afresh from the files as they are now, with an empty cache and no failure.
    /// The handle stays the same.
    pub fn invalidate(&self) -> Result<()> {
        self.resuming(|| {
            self.alone(|session| {
                let invalidated = session.invalidate();
                self.len.store(session.members.len, Relaxed);
                invalidated.inspect(|()| self.has_reported.store(false, Relaxed))
            })
        })
    }

    /// Makes waiting kernels give up with `Status::Aborted`. It returns at once, so it suits an interrupt.
    pub fn abort(&self) {
        self.beacon.abort();
    }

    /// Waits for the device, and accounts for everything since the volume was opened. It also works after `close`.
    /// The receipt has the policy's verdict, and is returned even if that excludes the run.
    pub fn receipt(&self) -> Result<Receipt> {
        self.session.require_own()?;
        if let Some(last) = self.is_closed().then(|| self.last_receipt.get()).flatten() {
            return last.clone().map(|receipt| self.recorder.judge.marked(receipt));
        }
        self.wait()?;
        self.session
            .shared(|session| session.receipt_since(&session.opened))
            .map(|receipt| self.recorder.judge.marked(receipt))
    }

    /// The counters now, for [`Volume::receipt_since`]. It waits for no kernel. Not a stable interface.
    #[doc(hidden)]
    pub fn mark(&self) -> Result<Mark> {
        self.session.shared(Session::mark)
    }

    /// Accounts for what has been done since `mark`. It waits for no kernel. Not a stable interface.
    #[doc(hidden)]
    pub fn receipt_since(&self, mark: &Mark) -> Result<Receipt> {
        self.session.shared(|session| session.receipt_since(mark))
    }

    /// Accounts for what was done between two marks. It makes no CUDA call.
    pub(crate) fn receipt_between(&self, earlier: &Mark, later: &Mark) -> Result<Receipt> {
        self.session.shared(|session| Ok(session.receipt_between(earlier, later)))
    }

    /// Flushes and releases everything, and returns the failure of that, or else the first. Closing again does nothing.
    /// After an [interrupt](crate::interruptible) it is still open.
    pub fn close(&self) -> Result<()> {
        if self.is_closed() {
            return Ok(());
        }
        // Waiting first leaves the lock free for the threads that the device waits for.
        let idle = if self.is_writable { self.wait() } else { self.wait_or_stop() };
        // A lost write outranks an earlier error.
        let closed = self.release(|session| idle.and_then(|()| session.finish_writing()));
        if closed.as_ref().is_err_and(is_interrupt) {
            self.reset_briefly()
        }
        self.recorder.count_failure(Operation::Volume, closed)
    }

    /// Runs `finish`, and closes unless that is interrupted.
    fn release(&self, finish: impl FnOnce(&mut Session) -> Result<()>) -> Result<()> {
        let mut last = None;
        let closed = self.session.close(finish, |session| {
            let (outcome, receipt) = session.close();
            last = Some(self.last_receipt.get_or_init(|| receipt));
            outcome
        });
        let Some(receipt) = last else { return closed };
        self.bounce.clear();
        release_retired();
        closed.and_then(|()| self.recorder.judge.check(|| receipt.clone()).map_err(|error| error.on(self.path())))
    }

    /// Waits for the device. An interrupt ends the wait, and the kernels go on.
    fn wait(&self) -> Result<()> {
        self.session.shared(|_| Ok(()))?;
        interrupts::wait_for_device(self.device).map_err(|error| error.on(self.path()))
    }

    /// Waits for the device. An interrupt stops the kernels that use this volume.
    pub(crate) fn wait_or_stop(&self) -> Result<()> {
        match self.wait() {
            Err(error) if is_interrupt(&error) => self.session.shared(Session::stop).and(Err(error)),
            waited => waited,
        }
    }

    /// Waits for the library's own kernels on `stream`, which have ended even if it fails with an interrupt.
    pub(crate) fn wait_for(&self, stream: &Stream) -> Result<()> {
        interrupts::wait_for(stream, || self.session.shared(Session::stop))
    }

    /// Whether an interrupt has halted it, so that every miss fails until [`Volume::resume`].
    pub(crate) fn is_interrupted(&self) -> bool {
        self.session.require_own().is_ok() && self.beacon.is_interrupted()
    }

    /// Undoes an interrupt's halt, if there is one. Nothing may be launched meanwhile.
    pub(crate) fn resume(&self) -> Result<()> {
        if self.is_interrupted() { self.alone(Session::resume) } else { Ok(()) }
    }

    /// Runs `call` on a working volume, and leaves it working if `call` is interrupted.
    pub(super) fn resuming(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let result = self.resume().and_then(|()| call());
        if result.as_ref().is_err_and(is_interrupt) {
            self.reset_briefly();
        }
        result
    }

    /// Resumes now, because the program may launch a kernel before its next call. Where that takes too long, kernels
    /// fail until the next call, which reports them.
    fn reset_briefly(&self) {
        if interrupts::briefly(|| self.resume()).is_err() {
            self.beacon.report_stopped_kernels();
        }
    }

    fn alone(&self, change: impl FnOnce(&mut Session) -> Result<()>) -> Result<()> {
        self.wait()?;
        let result = self.session.exclusive(change);
        release_retired();
        result
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_writable {
            report_unattended(|| self.close_unattended());
        }
        let _ = self.session.close(
            |_| Ok(()),
            |mut session| {
                session.members.release();
                retire(Closing(Some(session)));
                Ok(())
            },
        );
    }
}

/// Closes a read-only session when it is dropped.
struct Closing(Option<Session>);

impl Drop for Closing {
    fn drop(&mut self) {
        let Some(mut session) = self.0.take() else { return };
        if session.device().synchronize().is_ok() {
            let _ = interrupt::shielded(|| session.finish_writing());
        }
        let _ = session.close();
    }
}

/// Runs a `close` whose failure no caller will see.
pub(crate) fn report_unattended(close: impl FnOnce() -> Result<()>) {
    if let Err(error) = interrupt::shielded(close) {
        unreported::report(format_args!("closing an object that was left open failed: {error}"));
    }
}

impl std::fmt::Debug for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Volume")
            .field("path", &self.path())
            .field("len", &self.len())
            .field("device", &self.device)
            .finish()
    }
}
