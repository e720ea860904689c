//! An open store, and the changes that a call makes to it when it begins and when it ends.
//!
//! A block's record is cleared before the block is overwritten, and written only after the block is whole. So a kill
//! leaves no record of a torn block. After a power cut the checksum tells.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gpusluice_device::{Backoff, Process};
use gpusluice_fork::Mutex;
use gpusluice_io::local::is_out_of_room;

use super::call::{Call, InFlight, Moved, Phase, Work};
use super::directory::Content;
use super::index::{Header, Record, word};
use super::joining::{Disk, join};
use super::locks::Lock;
use super::options::KvOptions;
use super::state::{Locked, State};
use super::{Key, Number, digest};
use crate::format::safetensors::Element;
use crate::memory::checksum::Checksummer;
use crate::pending::StreamQueues;
use crate::provenance::Operation;
use crate::record::{Recorder, Spent, Stopwatch};
use crate::{Error, ErrorKind, File, FileOptions, Mode, Result, handle, interrupt, unreported};

/// Enough to keep a drive busy. Writes pause for reads, so they get staging of their own and hold none of the reads'.
const WRITER_STAGING: u64 = 48 << 20;
/// How often a put waits for other calls to release blocks, before it stores only the keys that it has room for.
const MOST_WAITS_FOR_ROOM: usize = 16;

#[derive(Debug)]
pub(super) struct OpenStore {
    pub(super) folder: PathBuf,
    pub(super) options: FileOptions,
    /// Two Files for each folder, because a blocking read would wait for its own File's queued writes nearby.
    pub(super) readers: Vec<File>,
    pub(super) writers: Vec<File>,
    process: Process,
    pub(super) checksummer: Checksummer,
    pub(super) disk: Disk,
    pub(super) recorder: Recorder,
    state: Mutex<State>,
    /// The stream-ordered calls that may not have ended.
    pub(super) queued: Mutex<StreamQueues<Weak<Call>>>,
    /// Held while a put allocates its blocks, which may be slow. No get needs it.
    allocation: Mutex<()>,
}

impl OpenStore {
    pub(super) fn open(folders: &[&Path], options: &KvOptions) -> Result<Self> {
        folders.iter().try_for_each(crate::require_local)?;
        // A pager opens the file again, perhaps from another working folder.
        let absolute = folders.iter().map(std::path::absolute).collect::<std::io::Result<Vec<_>>>();
        let folders = absolute.map_err(|error| Error::io("open it", error))?;
        let (files, staging) =
            (options.files.for_parts().reads_first(), (WRITER_STAGING / folders.len() as u64).max(8 << 20));
        let (disk, directory, pairs) = join(&folders, options, |blocks| {
            let reader = files.clone().mode(Mode::Read).open(blocks)?;
            Ok((reader, files.clone().mode(Mode::Update).staging(staging).open(blocks)?))
        })?;
        let (readers, writers) = pairs.into_iter().unzip();
        Ok(Self {
            readers,
            writers,
            process: Process::current(),
            options: options.files.clone(),
            checksummer: Checksummer::default(),
            recorder: Recorder::summing(&options.files.settings, Operation::Read),
            state: Mutex::new(State::new(directory)),
            queued: Mutex::default(),
            allocation: Mutex::default(),
            folder: folders[0].clone(),
            disk,
        })
    }

    pub(super) fn block_bytes(&self) -> u64 {
        self.disk.folders.block_bytes
    }

    /// The state, open or not.
    pub(super) fn state(&self) -> Locked<'_> {
        Locked::new(self.state.lock(), &self.disk.locks)
    }

    /// A forked child has neither the jobs' threads nor the right to change the files.
    pub(super) fn require_own(&self) -> Result<()> {
        handle::require_own(self.process, &self.folder)
    }

    /// Ends the calls that have finished, and locks the state. It fails if the store is closed.
    pub(super) fn open_state(&self) -> Result<Locked<'_>> {
        self.require_own()?;
        let has_ended =
            |call: &Weak<Call>| call.upgrade().is_none_or(|call| self.end_within(&call, Duration::ZERO).is_some());
        while self.queued.lock().take_due(1, has_ended).is_some() {}
        let state = self.state();
        let failure = if state.is_closed { Some(ErrorKind::Closed.into()) } else { state.failure.clone() };
        failure.map_or(Ok(state), |error| Err(error.on(&self.folder)))
    }

    /// Releases blocks that were held for longer than a call.
    pub(super) fn release(&self, numbers: impl Iterator<Item = Number>) {
        if self.require_own().is_ok() {
            let mut state = self.state();
            numbers.for_each(|number| state.directory.release(number));
        }
    }

    /// Gives up its blocks and its locks. No call is running.
    pub(super) fn leave(&self) {
        let mut state = self.state();
        state.current_stats();
        if !std::mem::replace(&mut state.has_left, true) {
            state.directory.leave();
        }
        drop(state);
        self.disk.locks.leave(self.disk.member);
    }

    /// Reserves the blocks of `keys`. The caller must end the call.
    pub(super) fn begin(&self, work: Work, keys: &[Key], element: Option<Element>) -> Result<Arc<Call>> {
        let mut state = self.open_state()?;
        element.filter(|_| !keys.is_empty()).map_or(Ok(()), |element| self.admit(&state, work, element))?;
        if work == Work::Get {
            return Ok(state.add_call(work, keys, 0..keys.len()));
        }
        drop(state);
        self.begin_put(keys)
    }

    /// The first put that names a type decides the store's.
    fn admit(&self, state: &State, work: Work, given: Element) -> Result<()> {
        let (stored, code) =
            (&state.directory.head().element, |element: Element| word(&digest(element.code().as_bytes()), 0));
        match (stored.get(), code(given)) {
            (0, element) if work == Work::Put => {
                let header = self.disk.index.header()?.map(|header| Header { element, ..header });
                header.map_or(Ok(()), |header| self.disk.index.write_header(header)).map(|()| stored.set(element))
            }
            (known, element) if known == 0 || known == element => Ok(()),
            (known, _) => {
                let name =
                    Element::ALL.iter().find(|&&element| code(element) == known).map_or("another type", |it| it.name());
                Err(Error::invalid(format!(
                    "its blocks hold {name}, not {}; view them as uint8 to pass bytes",
                    given.name()
                )))
            }
        }
    }

    fn begin_put(&self, keys: &[Key]) -> Result<Arc<Call>> {
        let (_turn, mut waits) = (self.allocation.lock(), 0);
        loop {
            self.grow(keys)?;
            let mut state = self.open_state()?;
            let (missing, directory) = (state.missing(keys), &mut state.directory);
            let present: Vec<_> = directory.find_all(keys).flatten().collect();
            present.iter().for_each(|&number| directory.hold(number));
            let mut victims = directory.victims(missing.len().saturating_sub(directory.free()));
            present.iter().for_each(|&number| directory.release(number));
            if directory.free() + victims.len() < missing.len()
                && !state.calls.is_empty()
                && waits < MOST_WAITS_FOR_ROOM
            {
                drop(state);
                self.end_all()?;
                waits += 1;
                continue;
            }
            victims.sort_unstable();
            state.stats.evicted += self.forget(&mut state, victims.into_iter())?;
            let mut numbers = state.directory.take_free(missing.len());
            let kept = state.unwritable.len().saturating_sub(missing.len() - numbers.len());
            numbers.extend(state.unwritable.drain(kept..));
            numbers.sort_unstable();
            missing
                .iter()
                .zip(&numbers)
                .for_each(|(&position, &number)| state.directory.begin_writing(number, keys[position]));
            let call = state.add_call(Work::Put, keys, missing);
            numbers.into_iter().for_each(|number| state.directory.release(number));
            return Ok(call);
        }
    }

    /// The blocks that the files should have in order to take `keys`, beyond those that they have.
    fn lacking(&self, keys: &[Key]) -> Result<Range<Number>> {
        let state = self.open_state()?;
        let (directory, Disk { member: own, locks, .. }) = (&state.directory, &self.disk);
        directory.remove_dead(|member| member != *own && !locks.is_alive(member));
        let most = if state.unwritable.is_empty() { directory.head().capacity.get() as usize } else { 0 };
        Ok(directory.len()..most.min(directory.len() + state.missing(keys).len().saturating_sub(directory.free())))
    }

    /// Lengthens the files for `keys`, as far as the capacity and the disk allow. A full disk is then a full store.
    fn grow(&self, keys: &[Key]) -> Result<()> {
        if self.lacking(keys)?.is_empty() {
            return Ok(());
        }
        self.disk.locks.take(Lock::Growth)?;
        let grown = self.lacking(keys).and_then(|Range { start: mut len, end: wanted }| {
            let mut step = wanted.saturating_sub(len);
            while step > 0 {
                let listed = |error| Error::io("lengthen its directory", error);
                let grown = self.disk.grow(len..len + step).and_then(|()| {
                    self.open_state()?.directory.grow(len + step).map_err(listed).inspect_err(|_| self.disk.trim(len))
                });
                match grown {
                    Ok(()) => (len, step) = (len + step, step.min(wanted - len - step)),
                    Err(error) if is_out_of_room(error.raw_os_error()) && len + step > 1 => step /= 2,
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        });
        self.disk.locks.release(Lock::Growth);
        grown
    }

    /// Empties blocks, in the index first. Returns how many were whole.
    pub(super) fn forget(&self, state: &mut State, numbers: impl Iterator<Item = Number> + Clone) -> Result<u64> {
        let whole: Vec<_> = numbers.clone().filter(|&number| state.directory.is_whole(number)).collect();
        self.disk.index.write(whole.iter().map(|&number| (number, None)))?;
        numbers.for_each(|number| state.directory.empty(number));
        Ok(whole.len() as u64)
    }

    /// Records what `call` did: its receipt and the checksum of each block that it moved, if it moved any.
    /// Gives, for each of its keys, whether the block is whole.
    pub(super) fn record_end(&self, call: &Arc<Call>, moved: Result<Option<Moved>>) -> Result<Vec<bool>> {
        let state = &mut *self.state();
        let entered = moved.transpose().map_or(Ok(()), |moved| {
            let ended_at = moved.as_ref().ok().and_then(|moved| moved.ended_at);
            let receipt = moved.and_then(|Moved { receipt, sums, .. }| {
                state.failure.clone().map_or(Ok(()), Err)?;
                let (mut receipt, watch) = (self.recorder.judge.pass(receipt)?, Stopwatch::start());
                let sums = call.moves.iter().map(|&(_, number)| number).zip(sums);
                if call.work == Work::Put { self.commit(state, sums) } else { self.verify(state, sums) }?;
                watch.elapsed().add_to(&mut receipt);
                Ok(receipt)
            });
            self.recorder.end(receipt, ended_at).map(drop)
        });
        let entered = self.recorder.count(call.work.direction().operation(), entered);
        if let Err(error) = &entered {
            self.roll_back(state, call, error);
        }
        let is_whole = |number: &Option<Number>| number.is_some_and(|number| state.directory.is_whole(number));
        let found: Vec<_> = call.numbers.iter().map(is_whole).collect();
        if call.work == Work::Get {
            let hits = found.iter().filter(|&&is_found| is_found && entered.is_ok()).count();
            state.stats.hits += hits as u64;
            state.stats.misses += (found.len() - hits) as u64;
        }
        call.numbers.iter().flatten().for_each(|&number| state.directory.release(number));
        if call.work == Work::Put {
            call.moves.iter().for_each(|(_, number)| _ = state.writers.remove(number));
        }
        state.calls.remove(&call.serial);
        entered.map(|()| found).map_err(|error| error.on(&self.folder))
    }

    /// The directory comes first, so that the index never has a record which the directory would not clear.
    fn commit(&self, state: &mut State, sums: impl Iterator<Item = (Number, u64)>) -> Result<()> {
        let (mut records, mut twins) = (Vec::new(), Vec::new());
        for (number, checksum) in sums {
            if let Some((record, twin)) = state.directory.end_writing(number, checksum) {
                state.mark_verified(number);
                records.push((number, Some(record)));
                twins.extend(twin);
            }
        }
        self.disk.index.write(records)?;
        self.forget(state, twins.into_iter()).map(drop)
    }

    fn verify(&self, state: &mut State, sums: impl Iterator<Item = (Number, u64)>) -> Result<()> {
        let mut wrong = BTreeSet::new();
        for (number, sum) in sums {
            match state.directory.content(number) {
                Content::Whole { checksum, .. } if checksum != sum => _ = wrong.insert(number),
                _ => state.mark_verified(number),
            }
        }
        self.forget_damaged(state, wrong.iter().copied())
    }

    /// The first damage that this opener finds is logged.
    fn forget_damaged(&self, state: &mut State, numbers: impl Iterator<Item = Number> + Clone) -> Result<()> {
        let count = self.forget(state, numbers)?;
        if count > 0 && state.stats.damaged == 0 {
            tracing::warn!(target: "gpusluice", "a KvStore has dropped {count} damaged block(s); its stats() count any more");
        }
        state.stats.damaged += count;
        Ok(())
    }

    fn roll_back(&self, state: &mut State, call: &Arc<Call>, error: &Error) {
        let numbers = call.moves.iter().map(|&(_, number)| number);
        if call.work == Work::Put {
            let _ = self.forget(state, numbers.clone());
            numbers.clone().for_each(|number| state.directory.empty(number));
            // This file system cannot reserve room, so later puts reuse blocks that have been written before.
            if is_out_of_room(error.raw_os_error()) {
                numbers.clone().for_each(|number| state.directory.hold(number));
                state.unwritable.extend(numbers);
            }
        } else if let (ErrorKind::PastEnd { .. }, Ok(ends)) = (error.kind(), self.disk.folders.ends()) {
            let (len, step) = (state.directory.len(), ends.len());
            _ = self.forget_damaged(state, ends.into_iter().flat_map(|end| (end..len).step_by(step)));
        }
        if state.failed.len().is_power_of_two() {
            state.failed.retain(|earlier| !earlier.promise.was_reported());
        }
        state.failed.push(call.clone());
    }

    /// Tells the index which blocks have been used, so that a restart evicts in the same order.
    pub(super) fn write_last_uses(&self) -> Result<()> {
        let touched = std::mem::take(&mut self.state().touched);
        touched.into_iter().zip((0..).step_by(64)).filter(|(bits, _)| *bits != 0).try_for_each(|(_, first)| {
            let (state, index) = (self.state(), &self.disk.index);
            let numbers = first..state.directory.len().min(index.len()?).clamp(first, first + 64);
            let newer = |(number, record): (Number, Record)| {
                let used = state.directory.last_use(number, &record.key).filter(|&used| used != record.used)?;
                Some((number, Some(Record { used, ..record })))
            };
            index.write(index.read(numbers)?.into_iter().filter_map(newer))
        })
    }

    /// Waits for `call` and ends it. Only an interrupt is an error here: the call's own failure is kept for its caller.
    pub(super) fn end(&self, call: &Arc<Call>) -> Result<()> {
        interrupt::wait(|time| self.end_within(call, time)).map(drop)
    }

    /// Waits for at most `time`, and ends the call if it has finished.
    pub(super) fn end_within(&self, call: &Arc<Call>, time: Duration) -> Option<Result<Vec<bool>>> {
        let started = Instant::now();
        let left = || time.saturating_sub(started.elapsed());
        let flight = match call.phase_within(time) {
            Phase::Running => return None,
            Phase::Queued(flight) => flight,
            Phase::Ended(result) => return Some(result),
        };
        let mut moved = Ok(None);
        if let Some(InFlight { spent, sums, jobs, .. }) = flight.as_deref() {
            let (receipts, mut backoff) =
                (jobs.iter().map(|job| job.peek(left())).collect::<Option<Vec<_>>>()?, Backoff::default());
            while matches!(sums.end.is_done(), Ok(false)) {
                (!left().is_zero()).then(|| backoff.pause())?;
            }
            moved = receipts.into_iter().collect::<Result<Vec<_>>>().and_then(|mut receipts| {
                let mut receipt = receipts.swap_remove(0);
                receipts.iter().for_each(|other| receipt.merge(other));
                [*spent, Spent::cpu(sums.cpu())].into_iter().for_each(|step| step.add_to(&mut receipt));
                let ended_at = jobs.last().and_then(|job| job.promise().ended_at());
                Ok(Some(Moved { receipt, sums: sums.finish()?, ended_at }))
            });
        }
        call.earlier().try_for_each(|earlier| self.end_within(&earlier, left()).map(drop))?;
        let mut phase = call.phase.lock();
        if let Phase::Ended(result) = &*phase {
            return Some(result.clone());
        }
        let result = self.record_end(call, moved);
        call.promise.fulfil(result.clone());
        flight.iter().flat_map(|flight| &flight.jobs).for_each(|job| job.promise().dismiss());
        *phase = Phase::Ended(result.clone());
        Some(result)
    }

    pub(super) fn wait(&self, call: &Arc<Call>) -> Result<Vec<bool>> {
        let result = interrupt::wait(|time| self.end_within(call, time))?;
        call.promise.mark_reported();
        result
    }

    pub(super) fn end_finished(&self) {
        self.end_each_within(Duration::ZERO);
    }

    /// Waits for every call and ends it. Only an interrupt is an error.
    pub(super) fn end_all(&self) -> Result<()> {
        let calls = self.state().calls.clone();
        calls.values().try_for_each(|call| self.end(call))
    }

    pub(super) fn end_each_within(&self, time: Duration) {
        let calls = self.state().calls.clone();
        calls.values().for_each(|call| _ = self.end_within(call, time));
    }

    /// The first failure of a job that nobody has waited for.
    pub(super) fn unseen_failure(&self) -> Result<()> {
        let failed = std::mem::take(&mut self.state().failed);
        let unseen: Vec<_> =
            failed.iter().filter(|call| !call.promise.was_reported()).map(|call| self.wait(call)).collect();
        unseen.into_iter().try_for_each(|result| result.map(drop))
    }
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        if self.require_own().is_ok() && !self.state().is_closed {
            self.end_each_within(Duration::MAX);
            if let Err(error) = self.unseen_failure().and(self.write_last_uses()) {
                unreported::report(format_args!("a KvStore was dropped after a failure: {error}"));
            }
            self.leave();
        }
    }
}
