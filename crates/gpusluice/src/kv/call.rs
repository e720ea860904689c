//! A put or a get in progress: moving its blocks, at once or in stream order, and waiting for its end.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gpusluice_device::{Backoff, release_retired};
use parking_lot::{Condvar, Mutex};

use super::blocks::{Blocks, Move};
use super::checksum::Sums;
use super::shared::Shared;
use super::{Key, Number};
use crate::capture::refuse_capture;
use crate::{Buffer, Error, Job, Receipt, Result, Stream};

const USE_A_PAGER: &str = "read through a pager instead";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Put,
    Get,
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) work: Work,
    /// The block that it holds for each key.
    pub(super) numbers: Vec<Option<Number>>,
    pub(super) moves: Vec<Move>,
    /// Earlier puts of its keys. The store keeps each until it has ended.
    after: Vec<Weak<Call>>,
    phase: Mutex<Phase>,
    changed: Condvar,
    was_reported: AtomicBool,
}

#[derive(Clone, Debug)]
enum Phase {
    /// Its own thread is at work on it.
    Attended,
    /// On a stream, if it moves anything. Whoever finds it finished ends it, since a worker may make no CUDA call.
    Queued(Option<Arc<Flight>>),
    Ended(Result<Vec<bool>>),
}

#[derive(Debug)]
struct Flight {
    job: Job,
    sums: Sums,
    blocks: Arc<Blocks<'static>>,
}

impl Call {
    pub(super) fn new(work: Work, numbers: Vec<Option<Number>>, moves: Vec<Move>, after: Vec<Weak<Call>>) -> Self {
        let (phase, changed, was_reported) = (Mutex::new(Phase::Attended), Condvar::new(), AtomicBool::new(false));
        Self { work, numbers, moves, after, phase, changed, was_reported }
    }

    pub(super) fn was_reported(&self) -> bool {
        self.was_reported.load(Relaxed)
    }

    fn earlier(&self) -> impl Iterator<Item = Arc<Call>> {
        self.after.iter().filter_map(Weak::upgrade)
    }

    /// Its phase once its own thread has let go of it, or after `time`.
    fn phase_within(&self, time: Duration) -> Phase {
        let mut phase = self.phase.lock();
        if !time.is_zero() {
            self.changed.wait_while_for(&mut phase, |phase| matches!(phase, Phase::Attended), time);
        }
        phase.clone()
    }

    fn advance(&self, phase: Phase) {
        *self.phase.lock() = phase;
        self.changed.notify_all();
    }
}

impl Shared {
    pub(super) fn run(&self, work: Work, keys: &[Key], blocks: Blocks) -> Result<Vec<bool>> {
        let blocks = blocks.checked(keys.len(), self.disk.block_bytes, work == Work::Get)?;
        blocks
            .layers
            .iter()
            .filter_map(|(layer, _)| layer.earlier_work())
            .take(1)
            .try_for_each(|stream| refuse_capture(&stream, USE_A_PAGER))?;
        release_retired();
        let call = self.begin(work, keys)?;
        call.earlier().for_each(|earlier| _ = self.end_within(&earlier, Duration::MAX));
        self.end_attended(&call, (!call.moves.is_empty()).then(|| self.transfer(&call, &blocks)).transpose())
    }

    fn transfer(&self, call: &Call, blocks: &Blocks) -> Result<(Receipt, Vec<u64>)> {
        let scatter = blocks.scatter(&call.moves, self.disk.block_bytes, Buffer::lend)?;
        let receipt = match call.work {
            Work::Put => self.writer.write_scattered(scatter),
            Work::Get => self.reader.read_scattered(scatter),
        }?;
        // SAFETY: `finish` waits for the kernel.
        let sums = unsafe { self.summer.start(blocks, &call.moves, None) }?;
        Ok((receipt, sums.finish()?))
    }

    fn end_attended(&self, call: &Arc<Call>, moved: Result<Option<(Receipt, Vec<u64>)>>) -> Result<Vec<bool>> {
        call.was_reported.store(true, Relaxed);
        let result = self.conclude(call, moved);
        call.advance(Phase::Ended(result.clone()));
        result
    }

    pub(super) fn queue(
        self: &Arc<Self>,
        work: Work,
        keys: &[Key],
        blocks: Blocks<'static>,
        stream: &Stream,
    ) -> Result<KvJob> {
        let blocks = blocks.checked(keys.len(), self.disk.block_bytes, work == Work::Get)?.shared();
        let (theirs, device) = (blocks.place().device(), stream.device());
        if theirs != device {
            return Err(Error::invalid(format!("the blocks are on {theirs} but the stream is on {device}")));
        }
        refuse_capture(stream, USE_A_PAGER)?;
        let call = self.begin(work, keys)?;
        match (!call.moves.is_empty()).then(|| self.launch(&call, blocks, stream)).transpose() {
            Ok(flight) => call.advance(Phase::Queued(flight.map(Arc::new))),
            Err(error) => _ = self.end_attended(&call, Err(error))?,
        }
        Ok(KvJob { shared: self.clone(), call })
    }

    fn launch(&self, call: &Call, blocks: Arc<Blocks<'static>>, stream: &Stream) -> Result<Flight> {
        for put in call.earlier().filter(|_| call.work == Work::Get) {
            match put.phase_within(Duration::MAX) {
                Phase::Queued(Some(flight)) if flight.blocks.place().device() == stream.device() => {
                    stream.wait_for(&flight.sums.end)?;
                }
                _ => _ = self.end_within(&put, Duration::MAX),
            }
        }
        let scatter = blocks.owning_scatter(&call.moves, self.disk.block_bytes)?;
        let job = match call.work {
            Work::Put => self.writer.write_scattered_async(scatter, stream),
            Work::Get => self.reader.read_scattered_async(scatter, stream),
        }?;
        // SAFETY: the flight keeps the blocks, and the store keeps the flight until the kernel has ended.
        let sums = unsafe { self.summer.start(&blocks, &call.moves, Some(stream)) }.inspect_err(|_| _ = job.wait())?;
        Ok(Flight { job, sums, blocks })
    }

    /// Waits for at most `time`, and ends the call if it has finished.
    pub(super) fn end_within(&self, call: &Arc<Call>, time: Duration) -> Option<Result<Vec<bool>>> {
        let started = Instant::now();
        let left = || time.saturating_sub(started.elapsed());
        let flight = match call.phase_within(time) {
            Phase::Attended => return None,
            Phase::Queued(flight) => flight,
            Phase::Ended(result) => return Some(result),
        };
        let mut moved = Ok(None);
        if let Some(Flight { job, sums, .. }) = flight.as_deref() {
            let (receipt, mut backoff) = (job.wait_for(left())?, Backoff::default());
            while matches!(sums.end.is_done(), Ok(false)) {
                (!left().is_zero()).then(|| backoff.pause())?;
            }
            moved = receipt.and_then(|receipt| Ok(Some((receipt, sums.finish()?))));
        }
        call.earlier().try_for_each(|earlier| self.end_within(&earlier, left()).map(drop))?;
        let mut phase = call.phase.lock();
        if let Phase::Ended(result) = &*phase {
            return Some(result.clone());
        }
        let result = self.conclude(call, moved);
        *phase = Phase::Ended(result.clone());
        Some(result)
    }

    pub(super) fn wait(&self, call: &Arc<Call>) -> Result<Vec<bool>> {
        loop {
            if let Some(result) = self.end_within(call, Duration::MAX) {
                call.was_reported.store(true, Relaxed);
                return result;
            }
        }
    }

    pub(super) fn end_finished(&self) {
        self.end_each_within(Duration::ZERO);
    }

    pub(super) fn end_all(&self) {
        self.end_each_within(Duration::MAX);
    }

    fn end_each_within(&self, time: Duration) {
        let calls = self.books().calls.clone();
        calls.iter().for_each(|call| _ = self.end_within(call, time));
    }
}

/// A stream-ordered put or get. It runs to its end whether or not this is kept.
///
/// Its stream goes on even if it fails or a block proves damaged, so ask before trusting later work. An error that
/// nobody asked for is reported by the store's `flush` or `close`.
#[derive(Clone, Debug)]
pub struct KvJob {
    shared: Arc<Shared>,
    call: Arc<Call>,
}

impl KvJob {
    /// Whether it has ended, well or not.
    pub fn done(&self) -> bool {
        self.shared.own().is_err() || self.shared.end_within(&self.call, Duration::ZERO).is_some()
    }

    /// Waits for its end, and answers as the blocking call does. It may be asked again.
    pub fn wait(&self) -> Result<Vec<bool>> {
        self.shared.own().and_then(|()| self.shared.wait(&self.call))
    }

    /// Like [`KvJob::wait`], or none if it has not ended within `time`.
    pub fn wait_for(&self, time: Duration) -> Option<Result<Vec<bool>>> {
        (self.shared.own().is_err() || self.shared.end_within(&self.call, time).is_some()).then(|| self.wait())
    }
}
