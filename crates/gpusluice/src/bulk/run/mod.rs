//! Workers: threads that take a step's tasks and pass each through storage and a mover, several at a time.

mod channel;
mod mover;
mod stage;
mod storage;
mod threads;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use gpusluice_device::Backoff;
use gpusluice_provenance::{Control, Leg};

pub(super) use channel::ChannelStage;
use mover::{Copies, Feeder, WaitingScatters};
pub(super) use stage::{InFlight, Stage};
pub(super) use storage::{PageCache, Syscalls};
pub(crate) use threads::map_side_by_side;
pub(super) use threads::side_by_side;

use super::context::Context;
use super::context::mailbox::{BlockState, MAILBOX_DEPTH};
use super::open::OpenFile;
use super::part::Part;
use super::plan::{Task, Work};
use crate::memory::{Direction, MovedBy, Piece, Slot, bytes_of};
use crate::record::{Recording, Refusal};
use crate::{Place, Result, Route, interrupt};

/// One part of a call, on its file.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) open: &'a OpenFile,
    pub(super) part: &'a Part,
    pub(super) context: Context<'a>,
}

/// Pieces that a route could not take, and the first reason.
pub(super) type Refused = (Refusal, Vec<Piece>);

/// What workers have done.
#[derive(Debug, Default)]
pub(super) struct Tally {
    bytes: u64,
    /// Bytes that storage was asked for.
    fetched: u64,
    /// One for each task.
    latencies: Vec<Duration>,
    /// Spent by threads other than the first.
    cpu: Duration,
    refused: Option<Refused>,
}

impl Tally {
    fn refuse(&mut self, refusal: Refusal, pieces: &[Piece]) {
        self.refused.get_or_insert((refusal, Vec::new())).1.extend(pieces);
    }

    fn add(&mut self, mut other: Self) {
        self.bytes += other.bytes;
        self.fetched += other.fetched;
        self.latencies.append(&mut other.latencies);
        if let Some((refusal, pieces)) = other.refused {
            self.refuse(refusal, &pieces);
        }
    }

    /// Credits it to `route`, and gives what that could not take.
    pub(super) fn enter(mut self, route: Route, work: &Work, recording: &mut Recording) -> Option<Refused> {
        let (tasks, receipt) = (self.latencies.len() as u64, &mut recording.receipt);
        receipt.add_leg(Leg::counted(route, Control::Host, self.bytes, tasks));
        receipt.decomposition.tasks += tasks;
        receipt.decomposition.task_bytes =
            receipt.decomposition.task_bytes.max(work.tasks.task_bytes().min(self.bytes));
        recording.fetched += self.fetched;
        recording.latencies.append(&mut self.latencies);
        recording.add_cpu(Some(self.cpu));
        self.refused
    }
}

/// The workers of one step, and the tasks that they share.
pub(super) struct Workers<'a> {
    call: Call<'a>,
    work: &'a Work<'a>,
    /// The first task that no worker has claimed.
    next: AtomicUsize,
    is_stopped: AtomicBool,
}

impl<'a> Workers<'a> {
    pub(super) fn new(call: Call<'a>, work: &'a Work) -> Self {
        Self { call, work, next: AtomicUsize::new(0), is_stopped: AtomicBool::new(false) }
    }

    /// Runs tasks that need no staging. Each worker is given its number, and a way to run its transfer on every piece.
    pub(super) fn in_place(
        &self,
        worker: impl Fn(usize, &dyn Fn(&dyn Fn(Piece) -> Result<()>) -> Result<Tally>) -> Result<Tally> + Sync,
    ) -> Result<Tally> {
        let each_piece = |transfer: &dyn Fn(Piece) -> Result<()>| {
            let (mut tally, mut run) = (Tally::default(), 0..0);
            while let Some(task) = self.take(&mut run)? {
                let since = Instant::now();
                task.pieces.iter().copied().try_for_each(transfer)?;
                self.count(task, since, &mut tally);
            }
            Ok(tally)
        };
        self.run(self.work.team.workers, |number| worker(number, &each_piece))
    }

    /// Runs tasks through slots. Each worker is given its number, and a way to pass tasks through its storage.
    pub(super) fn staged(
        &self,
        worker: impl Fn(usize, &mut dyn FnMut(&mut dyn Stage) -> Result<Tally>) -> Result<Tally> + Sync,
    ) -> Result<Tally> {
        let (Call { open, part, context }, team) = (self.call, self.work.team);
        // For host memory a job's kernel only holds the stream.
        let feeding = context.hold().filter(|_| part.place != Place::Host);
        let workers = team.workers.min(feeding.map_or(usize::MAX, |hold| hold.mailboxes.all().len()));
        let pool =
            open.staging().pool(part.place.device(), if feeding.is_some() { MovedBy::Kernel } else { MovedBy::Worker });
        // The `cpu` device's slots and copies, which host memory uses, need no CUDA.
        let cuda = context.cuda().or_else(|| feeding.is_none().then(crate::memory::MayCallCuda::as_caller));
        let lease = pool.lease(team.slots.min(workers * MAILBOX_DEPTH), cuda, || context.check())?;
        let (workers, slots) = (workers.min(lease.slots.len()), &lease.slots);
        let waiting = WaitingScatters::default();
        self.run(workers, |number| {
            let slots = &slots[slots.len() * number / workers..slots.len() * (number + 1) / workers];
            let Some(hold) = feeding else {
                let mut mover = Copies { part, copying: team.copying, waiting: &waiting };
                return worker(number, &mut |storage| self.pass(slots, storage, &mut mover));
            };
            let mailbox = &hold.mailboxes.all()[number];
            // On a full GPU this worker's block may come late, or only after the others have done all the work.
            Backoff::until(|| Ok::<_, crate::Error>(mailbox.state() != BlockState::NotStarted || !self.has_tasks()))?;
            worker(number, &mut |storage| self.pass(slots, storage, &mut Feeder { part, hold, mailbox }))
        })
    }

    /// Runs `worker` for each number below `workers`, the first on this thread. An error stops the taking of tasks, and
    /// is returned once every worker has ended.
    fn run(&self, workers: usize, worker: impl Fn(usize) -> Result<Tally> + Sync) -> Result<Tally> {
        let worker = &|number| worker(number).inspect_err(|_| self.stop());
        if workers <= 1 {
            return worker(0);
        }
        let (tallies, cpu) =
            side_by_side((1..workers).take_while(|_| self.has_tasks()), self.call.part.place.device(), worker)?;
        let mut sum = Tally { cpu, ..Tally::default() };
        tallies.into_iter().for_each(|tally| sum.add(tally));
        Ok(sum)
    }

    fn has_tasks(&self) -> bool {
        self.next.load(Relaxed) < self.work.tasks.count() && !self.is_stopped.load(Relaxed)
    }

    fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// The next task of the worker's `run`, or the first of a new run.
    fn take(&self, run: &mut Range<usize>) -> Result<Option<Task<'a>>> {
        let (Work { tasks, team, .. }, Call { open, part, context }) = (self.work, self.call);
        let index = run.next().unwrap_or_else(|| {
            let first = self.next.fetch_add(team.run_len, Relaxed);
            *run = first + 1..first + team.run_len;
            first
        });
        let Some(task) = tasks.get(index).filter(|_| !self.is_stopped.load(Relaxed)) else { return Ok(None) };
        if let (Direction::Write, Some(reads)) = (part.direction, &open.options.precedence) {
            reads.give_way();
        }
        match context {
            Context::Ordered(hold) => hold.keep_alive()?,
            // The first check starts to watch for Ctrl-C, which a short call should not pay for.
            Context::Blocking(_) if tasks.count() > 1 => interrupt::check()?,
            Context::Blocking(_) => {}
        }
        Ok(Some(task))
    }

    fn count(&self, task: Task, since: Instant, tally: &mut Tally) {
        let bytes = bytes_of(task.pieces);
        tally.bytes += bytes;
        tally.fetched += task.fetched();
        tally.latencies.push(since.elapsed());
        self.call.open.progress.fetch_add(bytes, Relaxed);
    }

    /// One worker, with a task in flight for each of `slots`.
    fn pass(&self, slots: &[Slot], storage: &mut dyn Stage, mover: &mut dyn Stage) -> Result<Tally> {
        let mut sides = [(storage as &mut dyn Stage, VecDeque::new()), (mover, VecDeque::new())];
        let result = self.pump(slots, &mut sides);
        if result.is_err() {
            self.stop();
            for (stage, tasks) in &mut sides {
                tasks.iter().for_each(|task| _ = stage.finish(task));
            }
        }
        result
    }

    /// A read goes from storage to the mover, a write the other way.
    fn pump<'s>(
        &'s self,
        slots: &'s [Slot],
        sides: &mut [(&mut dyn Stage, VecDeque<InFlight<'s>>); 2],
    ) -> Result<Tally> {
        const STORAGE: usize = 0;
        const MOVER: usize = 1;
        let direction = self.call.part.direction;
        let (first, second) = if direction == Direction::Read { (STORAGE, MOVER) } else { (MOVER, STORAGE) };
        let (mut tally, mut free, mut run) = (Tally::default(), Vec::from_iter(0..slots.len()), 0..0);
        loop {
            let (storage, at_storage) = &mut sides[STORAGE];
            let side = if at_storage.front().is_some_and(|task| storage.is_done(task)) {
                STORAGE
            } else if let Some(&index) = free.last()
                && let Some(task) = self.take(&mut run)?
            {
                let mut started =
                    InFlight { index, slot: &slots[index], task, chunk: None, ticket: 0, since: Instant::now() };
                if let Some(refusal) = sides[first].0.start(&mut started)? {
                    tally.refuse(refusal, task.pieces);
                } else {
                    sides[first].1.push_back(started);
                    free.pop();
                }
                continue;
            } else if sides[MOVER].1.is_empty() {
                STORAGE
            } else {
                // Of the two waits, the mover's is the short one.
                MOVER
            };
            let Some(mut oldest) = sides[side].1.pop_front() else { return Ok(tally) };
            sides[side].0.finish(&oldest)?;
            if side == first {
                sides[second].0.start(&mut oldest)?;
                sides[second].1.push_back(oldest);
            } else if oldest.chunk.as_ref().is_some_and(|chunk| !chunk.mapping().is_intact()) {
                let piece = oldest.task.pieces[0];
                return Err(direction.failed(piece.file..piece.end(), rustix::io::Errno::IO));
            } else {
                self.count(oldest.task, oldest.since, &mut tally);
                free.push(oldest.index);
            }
        }
    }
}
