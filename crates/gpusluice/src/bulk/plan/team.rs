//! How a step is cut into tasks, and how many workers and slots take them.

use std::borrow::Cow;
use std::ops::Range;

use gpusluice_device::Device;

use super::facts::{Facts, Medium, Method};
use super::stretches;
use super::tasks::{Tasks, task_bytes};
use super::thresholds::*;
use crate::Place;
use crate::bulk::context::Context;
use crate::bulk::context::mailbox::{MAILBOX_DEPTH, MOST_WORKERS};
use crate::bulk::part::Part;
use crate::memory::{Direction, Piece, SLOT_BYTES, bytes_of};

/// The workers of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::bulk) struct Team {
    pub(in crate::bulk) workers: usize,
    /// The most tasks in flight, among them all.
    pub(in crate::bulk) slots: usize,
    /// How many consecutive tasks a worker takes at a time.
    pub(in crate::bulk) run_len: usize,
    /// Whether each worker but the first opens the file again.
    pub(in crate::bulk) has_own_descriptors: bool,
    /// Whether they copy out of a mapping instead of making system calls.
    pub(in crate::bulk) uses_view: bool,
    pub(in crate::bulk) copying: Copying,
}

/// How a worker that may call CUDA moves a task between its slot and the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::bulk) enum Copying {
    /// The copy engine takes long pieces, and a kernel that reads the slot takes short ones.
    Mixed,
    /// That kernel takes all. With PCIe saturated, the copy engine's gaps between transfers cost throughput.
    ByKernel,
    /// The copy engine takes all. Short pieces pass through a buffer on the device, so that the kernel which spreads
    /// them does not sit on multiprocessors waiting for PCIe.
    ThroughDevice,
}

/// A step that is ready to run.
#[derive(Debug)]
pub(in crate::bulk) struct Work<'a> {
    pub(in crate::bulk) tasks: Tasks<'a>,
    pub(in crate::bulk) team: Team,
    /// The spans of the file that its tasks read from start to end, where the source wants to know.
    pub(in crate::bulk) stretches: Vec<Range<u64>>,
}

impl Team {
    fn new(workers: usize, slots: usize) -> Self {
        Self { workers, slots, run_len: 1, has_own_descriptors: false, uses_view: false, copying: Copying::Mixed }
    }

    /// For a read under FUSE, whose tasks are in the file's order. Mountpoint for S3 and gcsfuse start a new request
    /// whenever a descriptor's reads jump, so each worker reads a long run through a descriptor of its own.
    fn streaming(self, tasks: &Tasks) -> Self {
        // Scattered ranges jump anyway.
        if tasks.extents() > 2 * tasks.count() {
            return self;
        }
        let least = LEAST_RUN_BYTES.div_ceil(tasks.task_bytes()) as usize;
        let run_len = tasks.count().div_ceil(self.workers).clamp(least, MOST_RUN_TASKS);
        Self { run_len, has_own_descriptors: true, workers: self.workers.min(tasks.count().div_ceil(run_len)), ..self }
    }
}

/// Packs the `pieces` of a step of `part`. `parts` is how many parts of the call run side by side and share the cores.
pub(in crate::bulk) fn work_of<'a>(
    (method, mut pieces): (Method, Cow<'a, [Piece]>),
    part: &Part,
    facts: &impl Facts,
    (context, parts): (Context, usize),
) -> Work<'a> {
    let (is_read, is_gpu) = (part.direction == Direction::Read, part.place.device() != Device::Cpu);
    let is_fed = context.hold().is_some() && part.place != Place::Host;
    let (is_fuse, threads) = (facts.medium() == Medium::Fuse, || facts.threads().div_ceil(parts));
    let is_streamed =
        is_fuse && is_read && matches!(method, Method::Direct { .. } | Method::Buffered { is_resident: false });
    if is_streamed || matches!(method, Method::Direct { .. } | Method::Channel(_)) {
        // Neighbours then share their blocks.
        pieces.to_mut().sort_unstable_by_key(|piece| piece.file);
    }
    let share_of = |slots: usize| slots.min((slots.max(MOST_SLOTS) / parts).max(LEAST_SLOTS));
    let (mut stretches, own_slots) = (Vec::new(), facts.options().staging.map_or(u64::MAX, |bytes| bytes / SLOT_BYTES));
    if let Method::Channel(geometry) = method
        && geometry.has_stretches
        && is_read
        && !is_fed
    {
        // The pool keeps some slots for other calls, and a stretch without a slot would stand idle.
        let at_once = share_of(geometry.depth).min(own_slots as usize) * (SLOT_BYTES / STEP_BYTES) as usize * 7 / 8;
        if let Some((in_turn, found)) = stretches::interleave(&pieces, at_once) {
            (pieces, stretches) = (in_turn.into(), found);
        }
    }
    let tasks = match method {
        Method::Mapped => Tasks::mapped(pieces, facts.chunk_bytes()),
        Method::Direct { .. } => Tasks::staged(pieces, facts.direct_block().unwrap_or(1), SLOT_BYTES, MAILBOX_DEPTH),
        Method::Channel(geometry) => {
            // Tasks are made small so that every slot has one. Interleaved stretches fill the slots anyway.
            let slots = if stretches.is_empty() { geometry.depth.max(1) } else { 1 };
            Tasks::staged(pieces, 1, geometry.request_bytes.min(SLOT_BYTES), slots)
        }
        _ => Tasks::staged(pieces, 1, SLOT_BYTES, CALL_SLOTS),
    };
    let has_many_extents = tasks.extents() > MANY_EXTENTS * tasks.count();
    let mut team = match method {
        // One block cannot fill the link, nor one thread the memory bus; but the driver registers one range at a time.
        Method::Mapped if is_fed => Team::new(MOST_WORKERS, CALL_SLOTS),
        Method::Mapped => Team::new(if is_gpu { 1 } else { threads().min(CHUNKS_IN_FLIGHT) }, CHUNKS_IN_FLIGHT),

        Method::Direct { with_ring } if !with_ring || tasks.extents() == 1 => {
            Team::new(facts.options().threads.unwrap_or(MOST_WORKERS).min(MOST_WORKERS), CALL_SLOTS)
        }
        // One worker keeps a drive busy with large requests, unless it has to copy them too.
        Method::Direct { .. } if has_many_extents || !is_gpu || is_fed => {
            Team::new(threads().min(FEW_WORKERS), MAILBOX_DEPTH)
        }
        // A worker's tasks end in order, so a second ring fills the gaps that a late read leaves.
        Method::Direct { .. } if is_read && tasks.count() > 2 * CALL_SLOTS => Team::new(threads().min(2), CALL_SLOTS),
        Method::Direct { .. } => Team::new(1, MAILBOX_DEPTH),

        Method::Channel(geometry) => Team::new(threads().min(geometry.channels).max(1), geometry.depth.max(1)),

        Method::Buffered { is_resident } => {
            let workers = match part.direction {
                // The program's threads must go on launching kernels, and those lose time with the copies' rate (O1).
                Direction::Read if context.is_background() => (threads() * BACKGROUND_WORKERS).div_ceil(MOST_WORKERS),
                _ if tasks.count() == 1 => 1,
                Direction::Read => threads(),
                // Mountpoint for S3 and its like refuse a write that is out of order.
                Direction::Write if is_fuse => 1,
                Direction::Write => threads().min(FEW_WORKERS),
            };
            let uses_view = is_read && is_resident && tasks.extents() > EXTENTS_FOR_VIEW * tasks.count();
            let slots_each = if context.is_background() { BACKGROUND_SLOTS } else { 2 };
            let has_own_descriptors = has_many_extents && !uses_view && !is_fuse;
            Team { uses_view, has_own_descriptors, ..Team::new(workers, slots_each * workers) }
        }
        // Only this thread's waits for the drive are counted.
        _ => Team { uses_view: true, ..Team::new(1, 2) },
    };
    team.slots = share_of(team.slots).min(tasks.count());
    team.workers = team.workers.min(if part.place == Place::Host && method.route() == crate::Route::Buffered {
        tasks.count()
    } else {
        team.slots
    });
    if context.is_background() {
        team.copying = Copying::ThroughDevice;
    } else if is_gpu && is_read && team.workers >= SATURATING_WORKERS {
        team.copying = Copying::ByKernel;
    }
    Work { team: if is_streamed { team.streaming(&tasks) } else { team }, tasks, stretches }
}

/// The blocks of a job's kernel, one for each worker, and its slots. They are had when the job is queued, before it
/// can be planned.
pub(in crate::bulk) fn team_of_job(part: &Part, facts: &impl Facts) -> Team {
    let bytes = bytes_of(&part.pieces);
    let tasks = (bytes.div_ceil(task_bytes(bytes, CALL_SLOTS)) as usize).max(part.pieces.len().div_ceil(MOST_PIECES));
    Team::new(tasks.clamp(1, facts.threads()), tasks.clamp(1, CALL_SLOTS))
}

/// How many threads make `calls` plain calls of libcufile.
pub(in crate::bulk) fn cufile_workers(calls: usize, facts: &impl Facts) -> usize {
    if calls == 1 { 1 } else { facts.threads().min(calls) }
}

/// How many of one drive's parts run at a time, where a call has `drives` such queues. A long part has workers enough
/// of its own.
pub(in crate::bulk) fn parts_at_once(mean_bytes: u64, drives: usize, facts: &impl Facts) -> usize {
    let workers_each = mean_bytes.div_ceil(BYTES_A_WORKER).max(1) as usize;
    (facts.threads() / drives / workers_each).max(1)
}
