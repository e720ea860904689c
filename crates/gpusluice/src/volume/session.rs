//! An open volume's resources, and what the host does with them while no kernel is running.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use gpusluice_device::{Device, Grid, Kernel, Memory, Stream, release_retired};
use gpusluice_fork::Mutex;
use gpusluice_nvme::Counts;
use gpusluice_provenance::{Fallback, Operation, Provenance, reason};

use super::backing::{Backing, Choice};
use super::cache::Cache;
use super::counters::Mark;
use super::fault::first_fault;
use super::grant::{Grant, History};
use super::handles::new_handle;
use super::interrupts::{self, is_interrupt};
use super::layout::{self, Counters, HALTED_AT, HEALTH_BYTES, MAPPED, OPEN, State, WRITABLE, status, upload};
use super::members::Members;
use super::options::VolumeOptions;
use super::signals::Beacon;
use super::stale::{changed, nameless};
use crate::kernels::kernels;
use crate::record::{Totals, provenance_of_source};
use crate::{Error, ErrorKind, Receipt, Result, Route, interrupt};

kernels!("volume": SETTLE = gpusluice_volume_settle, FLUSH = gpusluice_volume_flush, REPAIR = gpusluice_volume_repair);

const HEALTH: usize = size_of::<Counters>();
const MEMBERS: usize = HEALTH + HEALTH_BYTES;

pub(super) struct Session {
    pub(super) members: Members,
    pub(super) backing: Backing,
    pub(super) cache: Cache,
    pub(super) beacon: Arc<Beacon>,
    pub(super) opened: Mark,
    /// The address of its state.
    handle: u64,
    /// The counters, the health and the members.
    books: Memory,
    options: VolumeOptions,
    stream: Stream,
    choice: Choice,
    provenance: Arc<Provenance>,
    /// The work of servers that have been replaced.
    served_before: Counts,
    /// Whether a sync failed under a server that has been replaced.
    has_lost_writes: bool,
    /// What kernels had written at the last flush.
    flushed: u64,
    /// Of the grant that the cache was filled from.
    history: Option<History>,
    /// Kept here when the device's record is cleared.
    first_error: Option<Error>,
    /// The failure of a kernel that an interrupt stopped, until one call has returned it.
    stopped_kernel: Mutex<Option<Error>>,
    /// The counters and the fallbacks that have been added to the process's totals so far.
    counted: Mutex<(Mark, Vec<Fallback>)>,
}

impl Session {
    pub(super) fn open(mut members: Members, options: &VolumeOptions) -> Result<Self> {
        let device = Device::open(options.device)?;
        release_retired();
        [&SETTLE, &FLUSH, &REPAIR].into_iter().try_for_each(|kernel| device.preload(kernel))?;
        let stream = Stream::new(device)?;
        let books = Memory::new(device, MEMBERS + members.count() * size_of::<layout::Member>())?;
        // SAFETY: the whole of an allocation, and the stream is waited for before it is dropped.
        unsafe { stream.fill(books.address(), 0, books.len()) }?;
        stream.spin()?;
        let cache = Cache::new(&stream, members.len, options, members.grant.as_ref().is_some_and(Grant::wants_peer))?;
        let provenance = match &mut members.grant {
            Some(grant) => grant.place(device, options, cache.line_count()).map(|()| grant.provenance(device))?,
            None => provenance_of_source(&*members.list[0].source, device),
        };
        let mut session = Self {
            backing: Backing::Detached,
            cache,
            beacon: Arc::new(Beacon::new(device)?),
            opened: Mark::zero(),
            handle: new_handle(device)?,
            books,
            options: options.clone(),
            stream,
            choice: Choice::default(),
            provenance,
            served_before: Counts::default(),
            has_lost_writes: false,
            flushed: 0,
            history: None,
            first_error: None,
            stopped_kernel: Mutex::default(),
            counted: Mutex::new((Mark::zero(), Vec::new())),
            members,
        };
        session.attach()?;
        session.history = session.backing.history();
        session.opened = Mark::zero();
        session.count_until(&mut session.counted.lock(), session.opened);
        session.reject_if_excluded()?;
        Ok(session)
    }

    /// Fails if the route that was taken, or a fallback on the way to it, excludes whatever the kernels will do.
    fn reject_if_excluded(&self) -> Result<()> {
        let ((routes, control), judge) = (self.backing.prospects(&self.options), &self.options.settings.judge);
        let routes = if self.members.is_remote() { &[Route::Remote] } else { routes };
        let empty = || self.receipt_between(&self.opened, &self.opened);
        judge.reject_if_excluded(routes, &[control], empty)?;
        judge.for_parts().check(|| Ok(empty()))
    }

    pub(super) fn device(&self) -> Device {
        self.stream.device()
    }

    pub(super) fn handle(&self) -> u64 {
        self.handle
    }

    pub(super) fn is_writable(&self) -> bool {
        self.options.mode.is_writable()
    }

    /// Takes a route, and tells the device.
    fn attach(&mut self) -> Result<()> {
        self.members.arm()?;
        self.backing = Backing::choose(&self.stream, &self.members, &self.options, &self.beacon, &mut self.choice)?;
        let (options, books) = (&self.options, self.books.address());
        let mut members: Vec<_> = (1..=self.members.count() as u32)
            .map(|namespace_id| layout::Member { namespace_id, ..Default::default() })
            .collect();
        let mut state = State {
            len: self.members.len,
            flags: OPEN | if self.is_writable() { WRITABLE } else { 0 },
            line_shift: options.line.ilog2(),
            counters: books,
            members: books + MEMBERS as u64,
            member_count: members.len() as u32,
            stripe_shift: (options.stripe / options.line).ilog2(),
            block_shift: options.block.ilog2(),
            // The device compares differences of 32-bit ticks, so about a day is the most.
            deadline_ticks: options.time_limit().as_nanos().div_ceil(1 << 20).min(1 << 26) as u32,
            health: books + HEALTH as u64,
            signals: self.beacon.address(),
            ..State::default()
        };
        self.cache.describe(&mut state);
        match &self.backing {
            Backing::Queued(queues) => queues.tables.describe(&mut state),
            Backing::Granted(attached) => attached.describe(&mut state, &mut members),
            Backing::Mapped(mapped) => {
                for (place, (member, file)) in members.iter_mut().zip(&self.members.list).enumerate() {
                    (member.mapping, member.first_block) = (mapped.address(place), file.range.end - file.range.start);
                }
                state.flags |= MAPPED;
                state.mapping = if let [only] = members[..] { only.mapping } else { 0 };
            }
            Backing::Detached => {}
        }
        // SAFETY: the books were sized for the members, and no kernel is running.
        unsafe { upload(&self.stream, state.members, &members) }?;
        self.publish(state)
    }

    fn publish(&self, state: State) -> Result<()> {
        // SAFETY: a handle has room for one state, and no kernel is running.
        unsafe { upload(&self.stream, self.handle(), &[state]) }
    }

    /// Gives the route up. Kernels find the volume closed until the next `attach`.
    fn detach(&mut self) -> Result<()> {
        // A read that is still in flight keeps its own staging, but a write could land on top of a later one.
        if let Some(queues) = self.backing.queues().filter(|_| self.is_writable() || !self.beacon.has_halted()) {
            let (deadline, started) = (self.options.time_limit(), Instant::now());
            let has_stopped = interrupt::wait(|time| {
                let has_stopped = queues.server.stop(time.min(deadline));
                (has_stopped || started.elapsed() >= deadline).then_some(has_stopped)
            });
            if !has_stopped.inspect_err(|_| self.beacon.interrupt())? && self.is_writable() {
                return Err(Error::from(ErrorKind::TimedOut(deadline)).on(self.members.path()));
            }
        }
        self.publish(State::default())?;
        self.served_before = self.served();
        // Only this attachment is told of the change, so keep it past the next one.
        if self.backing.attached().is_some_and(|attached| attached.last_report().has_changed) {
            let _ = self.remember(Err(changed(self.members.path())));
        }
        self.has_lost_writes |= self.backing.queues().is_some_and(|queues| queues.sources.has_lost_writes());
        self.choice.fallbacks.extend(self.backing.fallbacks(self.options.settings.route));
        self.backing = Backing::Detached;
        Ok(())
    }

    fn served(&self) -> Counts {
        self.served_before.combine(&self.backing.served(), u64::wrapping_add)
    }

    fn run(&self, kernel: &'static Kernel, items: u64) -> Result<()> {
        let threads = if self.device() == Device::Cpu { 1 } else { 128 };
        let blocks = items.div_ceil(128).clamp(1, 4 * u64::from(self.device().processors())) as u32;
        // SAFETY: these kernels take a handle, and it is waited for here.
        unsafe { self.stream.launch(kernel, Grid { blocks, threads }, self.handle()) }?;
        interrupts::wait_for(&self.stream, || self.stop())
    }

    /// Halts the volume for an interrupt. Kernels give up at their next miss, and the server takes no more commands.
    pub(super) fn stop(&self) -> Result<()> {
        self.beacon.interrupt();
        // Kernels look at the beacon only during a long wait.
        let halted = self.books.address() + (HEALTH + HALTED_AT) as u64;
        // SAFETY: one word of the books, which kernels read atomically.
        unsafe {
            match self.device() {
                Device::Cpu => AtomicU32::from_ptr(halted as _).store(status::ABORTED, Ordering::Relaxed),
                gpu => upload(&Stream::new(gpu)?, halted, &[status::ABORTED])?,
            }
        }
        self.backing.queues().inspect(|queues| _ = queues.server.stop(Duration::ZERO));
        Ok(())
    }

    /// Undoes `stop`. A failure from before it stays.
    pub(super) fn resume(&mut self) -> Result<()> {
        if !self.beacon.is_interrupted() {
            return Ok(());
        }
        let fault = self.fault();
        if self.beacon.has_earlier_failure() {
            let _ = self.remember(fault);
        } else if self.beacon.has_stopped_kernel() {
            *self.stopped_kernel.get_mut() = fault.err();
        }
        // While the beacon shows an interrupt, the next call tries again.
        self.recover()
            .or_else(|error| if self.beacon.is_interrupted() { Err(error) } else { self.remember(Err(error)) })
    }

    pub(super) fn take_stopped_kernel(&self) -> Result<()> {
        self.stopped_kernel.lock().take().map_or(Ok(()), Err)
    }

    fn fault(&self) -> Result<()> {
        let sources = self.backing.queues().map(|queues| &*queues.sources);
        first_fault(&self.beacon, &self.members, self.options.time_limit(), sources).map_or(Ok(()), Err)
    }

    /// The first error so far, or a change to the files. It makes no CUDA call.
    pub(super) fn check(&self) -> Result<()> {
        self.guard_mappings();
        self.check_unguarded()
    }

    /// Keeps a file that shrinks from ending the process with SIGBUS, whatever handlers have been set since.
    pub(super) fn guard_mappings(&self) {
        if let (Backing::Mapped(mapped), Device::Cpu) = (&self.backing, self.device()) {
            mapped.arm();
        }
    }

    pub(super) fn check_unguarded(&self) -> Result<()> {
        // A change comes first, since it explains the commands that have failed because of it.
        self.first_error.clone().map_or_else(|| self.check_storage(), Err)?;
        self.fault()?;
        if let Backing::Mapped(mapped) = &self.backing { mapped.check(&self.members) } else { Ok(()) }
    }

    /// Fails if a file has been changed from outside.
    fn check_storage(&self) -> Result<()> {
        self.backing.attached().map_or_else(|| self.members.check(), |attached| attached.check(self.members.path()))
    }

    /// Keeps `result`'s error if it is the first. An interrupt is no failure of the volume's.
    fn remember(&mut self, result: Result<()>) -> Result<()> {
        if self.first_error.is_none() {
            self.first_error = result.clone().err().filter(|error| !is_interrupt(error));
        }
        result
    }

    /// Makes a volume that has failed usable again, with its dirty lines.
    fn recover(&mut self) -> Result<()> {
        // A mapping has no queues to reset, and its kernels hold no line while they wait.
        let has_queues = !matches!(self.backing, Backing::Mapped(_));
        if (self.beacon.has_halted() && has_queues) || matches!(self.backing, Backing::Detached) {
            self.detach()?;
            // A controller is not lent again while its doorbells are mapped.
            release_retired();
            self.beacon.clear();
            if let Err(error) = self.attach() {
                if is_interrupt(&error) {
                    self.beacon.interrupt();
                }
                return Err(error);
            }
            interrupt::shielded(|| self.run(&REPAIR, self.cache.line_count()))?;
        }
        self.beacon.clear();
        // SAFETY: inside the books, and waited for here.
        unsafe { self.stream.fill(self.books.address() + HEALTH as u64, 0, HEALTH_BYTES) }?;
        self.stream.spin()?;
        // Others may have written meanwhile, and the grant may now stand for other storage.
        let histories = std::mem::replace(&mut self.history, self.backing.history()).zip(self.history);
        match histories.and_then(|(earlier, now)| now.why_stale_since(earlier, self.is_writable())) {
            Some(why) => self.drop_cache(why).map_err(|error| error.on(self.members.path())),
            None => Ok(()),
        }
    }

    /// Goes on after `recover` has failed with `error`, if that is because the grant's file has shrunk.
    fn recover_if_shrunken(&mut self, error: Error) -> Result<()> {
        if !(self.is_out_of_reach() && matches!(error.kind(), ErrorKind::Changed(_))) {
            return Err(error);
        }
        self.drop_cache("it has been changed or replaced").map_err(|error| error.on(self.members.path()))?;
        let _ = self.remember(Err(error));
        self.members.measure()?;
        self.recover()
    }

    /// Empties a cache whose lines no longer match storage. Fails if any had been written since the last flush.
    fn drop_cache(&mut self, why: &str) -> Result<()> {
        self.cache.clear(&self.stream)?;
        let written = self.mark()?.written();
        if std::mem::replace(&mut self.flushed, written) == written {
            return Ok(());
        }
        let problem = format!("{why}, so the writes since the last flush have been dropped and were not applied to it");
        Err(ErrorKind::Changed(problem).into())
    }

    /// After a change from outside, dirty lines are dropped: writing them back would overwrite that change.
    fn drop_writes_if_changed(&mut self) -> Result<()> {
        let Err(change) = self.check_storage() else { return Ok(()) };
        if !matches!(change.kind(), ErrorKind::Changed(_)) {
            return Err(change);
        }
        // A fill that is still in flight must not outlive its line.
        self.detach()?;
        let dropped = self.drop_cache("it has been changed or replaced while a volume had it open");
        dropped.map_err(|error| error.on(change.path().unwrap_or(self.members.path())))
    }

    /// Finishes prefetches, and makes every write durable. It fails only if that does, whatever failed before.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.resume()?;
        let earlier = self.check();
        let _ = self.remember(earlier);
        match self.write_back() {
            // Those lines are still dirty, so nothing is lost and the next flush may succeed.
            Ok(Some(refusal)) => Err(refusal),
            settled => self.remember(settled.map(drop)),
        }
    }

    /// Returns the error of the first line that storage refused.
    fn write_back(&mut self) -> Result<Option<Error>> {
        if self.is_writable() {
            self.drop_writes_if_changed()?;
        }
        if self.beacon.has_fault() || matches!(self.backing, Backing::Detached) {
            self.recover().or_else(|error| self.recover_if_shrunken(error))?;
        }
        if matches!(self.backing, Backing::Queued(_) | Backing::Granted(_)) && self.cache.line_count() > 0 {
            self.run(&SETTLE, self.cache.line_count())?;
        }
        if !self.is_writable() {
            return self.fault().map(|()| None);
        }
        let refusal = self.fault().err().filter(|_| self.beacon.has_refused_write());
        if refusal.is_some() {
            self.recover()?;
        }
        self.run(&FLUSH, self.members.count() as u64)?;
        // No server counts them, and the device counts them only among all its commands.
        if self.choice.unserved.is_some() {
            self.served_before.flushes +=
                self.members.len.div_ceil(self.options.stripe).min(self.members.count() as u64);
        }
        let synced = self.fault();
        self.drop_writes_if_changed().and(synced)?;
        if self.has_lost_writes {
            let lost = std::io::Error::other("an earlier flush failed, and its writes may be lost");
            return Err(Error::io("make the volume's writes durable", lost).on(self.members.path()));
        }
        let written = self.mark()?.written();
        if written > 0 {
            self.members.require_names()?;
            if self.backing.attached().is_some_and(|attached| attached.last_report().is_deleted) {
                return Err(nameless(self.members.path()));
            }
        }
        if refusal.is_none() {
            self.flushed = written;
        }
        Ok(refusal)
    }

    pub(super) fn invalidate(&mut self) -> Result<()> {
        if self.is_writable() {
            self.settle()?;
        }
        // This is no failure of the volume, which goes on with the files that it has open.
        self.members.require_paths()?;
        let renewed = self.renew();
        self.remember(renewed)
    }

    /// Whether `auto` has ruled the mapped route out for files that were not resident, and may yet take it.
    pub(super) fn may_become_mapped(&self) -> bool {
        let was_cold = self.choice.ruled_out.as_ref().is_some_and(|out| out.reason == reason::NOT_RESIDENT);
        // A policy that has admitted the present route might exclude the new one, or a fallback on the way to it.
        was_cold && self.options.settings.judge.policy().is_none()
    }

    /// Chooses the route again, and keeps the cache. No kernel is using the volume.
    pub(super) fn reroute(&mut self) -> Result<()> {
        self.check()?;
        let rerouted = self.detach().and_then(|()| self.recover());
        self.remember(rerouted)
    }

    fn renew(&mut self) -> Result<()> {
        self.detach()?;
        self.cache.clear(&self.stream)?;
        (self.first_error, *self.stopped_kernel.get_mut()) = (None, None);
        // Pages that are still pinned could not be dropped.
        release_retired();
        self.members.measure()?;
        self.recover()
    }

    pub(super) fn mark(&self) -> Result<Mark> {
        Mark::take(&self.stream, &self.books, self.served(), self.members.traffic())
    }

    /// Adds to the process's totals what it has done since the last time. A device that has failed adds nothing.
    pub(super) fn count(&self) {
        let counted = &mut *self.counted.lock();
        if let Ok(now) = self.mark() {
            self.count_until(counted, now);
        }
    }

    fn count_until(&self, (earlier, fallbacks): &mut (Mark, Vec<Fallback>), now: Mark) {
        let mut receipt = self.receipt_between(&std::mem::replace(earlier, now), &now);
        receipt.operation = self.options.operation;
        receipt.fallbacks.retain(|fallback| !fallbacks.contains(fallback));
        fallbacks.extend_from_slice(&receipt.fallbacks);
        Totals::of_process().add_transfer(&receipt);
    }

    pub(super) fn receipt_since(&self, earlier: &Mark) -> Result<Receipt> {
        Ok(self.receipt_between(earlier, &self.mark()?))
    }

    pub(super) fn receipt_between(&self, earlier: &Mark, later: &Mark) -> Receipt {
        let mut provenance = self.provenance.clone();
        if let Some(ruled_out) = &self.choice.ruled_out {
            Arc::make_mut(&mut provenance).ruled_out.push(ruled_out.clone());
        }
        let mut receipt = Receipt::new(Operation::Volume, self.options.settings.route, provenance);
        later.account(earlier, self.options.line, self.choice.unserved, &mut receipt);
        let fallbacks =
            self.choice.fallbacks.iter().cloned().chain(self.backing.fallbacks(self.options.settings.route));
        fallbacks.for_each(|fallback| receipt.add_fallback(fallback));
        receipt
    }

    /// Makes every write durable for the last time, once the device is idle. It fails only if a write may be lost.
    pub(super) fn finish_writing(&mut self) -> Result<()> {
        let settled = if self.is_writable() || !self.beacon.has_halted() { self.settle() } else { Ok(()) };
        match settled {
            Err(error) if is_interrupt(&error) => Err(error),
            Err(error) if self.is_writable() && matches!(error.kind(), ErrorKind::Changed(_)) => Err(error),
            _ if !self.is_writable() || self.is_out_of_reach() => Ok(()),
            settled => settled.and(self.members.check_close()),
        }
    }

    /// Whether its grant could not be had again. The first failure then says why.
    pub(super) fn is_out_of_reach(&self) -> bool {
        matches!(self.backing, Backing::Detached) && self.members.grant.is_some()
    }

    /// Whether kernels have written since the last flush that succeeded.
    pub(super) fn has_unflushed_writes(&self) -> Result<bool> {
        Ok(self.mark()?.written() != self.flushed)
    }

    /// Leaves the handle closed. Returns the first failure, and the last receipt.
    pub(super) fn close(mut self) -> (Result<()>, Result<Receipt>) {
        // A read-only volume is closed without being resumed.
        let is_only_interrupted = self.beacon.is_interrupted() && !self.beacon.has_earlier_failure();
        let checked = match is_only_interrupted && !self.beacon.has_stopped_kernel() {
            true => self.first_error.clone().map_or_else(|| self.check_storage(), Err),
            false => self.check(),
        };
        let checked = checked.and(self.take_stopped_kernel());
        let detached =
            interrupt::shielded(|| self.detach()).or_else(|error| self.publish(State::default()).and(Err(error)));
        self.count();
        let receipt = self.receipt_since(&self.opened);
        (checked.and(detached), receipt)
    }
}
