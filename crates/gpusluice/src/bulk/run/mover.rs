//! The stages that move bytes between a slot or chunk and the caller's buffer.

use gpusluice_device::{Backoff, Device, Grid, Stream};
use gpusluice_fork::Mutex;

use super::stage::{InFlight, Stage};
use crate::Result;
use crate::bulk::context::StreamHold;
use crate::bulk::context::mailbox::{BlockState, Mailbox, Move, MoveList, SCATTER};
use crate::bulk::part::Part;
use crate::bulk::plan::Copying;
use crate::bulk::plan::thresholds::MOST_PIECES;
use crate::memory::{Direction, LIST_BYTES, bytes_of};
use crate::record::Refusal;

/// The length of a slot's list of moves.
const MOST_MOVES: usize = LIST_BYTES / size_of::<Move>();
const _: () = assert!(MOST_MOVES >= 2 * MOST_PIECES);
/// What one warp takes at a time, unless the list would then be too long.
const MOVE_BYTES: u64 = 32 << 10;
/// The same within the device's memory, where the kernel should end soon.
const BOUNCED_MOVE_BYTES: u64 = 8 << 10;
/// Issuing a copy takes as long as moving this many bytes, so pieces that are shorter go through the kernel.
const COPY_CALL_BYTES: u64 = 256 << 10;

/// The task's moves, with its slot's or its chunk's bytes at `base`. Pieces that are neighbours on both sides, as the rows
/// of a tensor's columns are, make one move.
fn moves<'a>(flight: &InFlight<'a>, base: u64, part: &'a Part) -> impl Iterator<Item = Move> + use<'a> {
    let direction = part.direction;
    let placed = flight.task.placed(flight.chunk.is_some()).map(move |(piece, offset)| match direction {
        Direction::Read => Move { to: piece.memory, from: base + offset, len: piece.len },
        Direction::Write => Move { to: base + offset, from: piece.memory, len: piece.len },
    });
    let mut placed = placed.peekable();
    std::iter::from_fn(move || {
        let mut run = placed.next()?;
        while let Some(next) = placed.next_if(|next| {
            let memory = if direction == Direction::Read { next.to } else { next.from };
            (next.to, next.from) == (run.to + run.len, run.from + run.len)
                && part.buffer_starts.binary_search(&memory).is_err()
        }) {
            run.len += next.len;
        }
        Some(run)
    })
}

fn host_address(flight: &InFlight) -> u64 {
    flight.chunk.as_ref().map_or(flight.slot.address(), |chunk| chunk.address())
}

/// Writes the task's moves into its slot, cut to about `move_bytes` each.
fn list_moves(flight: &InFlight, base: u64, part: &Part, move_bytes: u64) -> MoveList {
    let step = bytes_of(flight.task.pieces).div_ceil((MOST_MOVES - MOST_PIECES) as u64).next_multiple_of(move_bytes);
    let cut = moves(flight, base, part).flat_map(|Move { to, from, len }| {
        (0..len).step_by(step as usize).map(move |at| Move { to: to + at, from: from + at, len: step.min(len - at) })
    });
    let (list, address) = flight.slot.list();
    // SAFETY: the list has room for one move a piece and one a step, and nothing else uses the slot's list now.
    let count = cut.enumerate().map(|(index, part)| unsafe { list.cast::<Move>().add(index).write(part) }).count();
    MoveList { moves: address, count: count as u64 }
}

/// The worker issues the copies itself, on each slot's stream. No kernel is left waiting on storage.
pub(super) struct Copies<'a> {
    pub(super) part: &'a Part,
    pub(super) copying: Copying,
    pub(super) waiting: &'a WaitingScatters,
}

/// The kernels that have yet to spread a bounce buffer, of all of a step's workers. They are launched together once the
/// first is needed, since a running model loses time at each gap that it leaves for one (O1).
#[derive(Default)]
pub(super) struct WaitingScatters(Mutex<Vec<(u64, Stream, MoveList)>>);

impl WaitingScatters {
    /// Sees that the kernel of the slot at `address` has been launched, if it has one.
    ///
    /// # Safety
    /// The memory of each list is kept until this has been called for its slot, and its stream waited for.
    unsafe fn launch_with(&self, address: u64) -> gpusluice_device::Result<()> {
        let mut waiting = self.0.lock();
        let count = if waiting.iter().any(|(slot, ..)| *slot == address) { waiting.len() } else { 0 };
        // SAFETY: the caller's promise.
        waiting.drain(..count).try_for_each(|(_, stream, list)| unsafe { scatter(&stream, list) })
    }
}

/// # Safety
/// The list and the memory that it names are kept until the stream has been waited for.
unsafe fn scatter(stream: &Stream, list: MoveList) -> gpusluice_device::Result<()> {
    let blocks = if stream.device() == Device::Cpu { 1 } else { list.count.div_ceil(8) as u32 };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&SCATTER, Grid { blocks, threads: 256 }, list) }
}

impl Copies<'_> {
    /// # Safety
    /// The part's buffers, the slot and the chunk are kept until the stream has been waited for.
    unsafe fn queue(&self, flight: &InFlight, stream: &Stream) -> gpusluice_device::Result<()> {
        let (base, part) = (host_address(flight), self.part);
        let few = 2 + bytes_of(flight.task.pieces) / COPY_CALL_BYTES;
        let has_few_pieces = moves(flight, base, part).nth(few as usize).is_none();
        let may_bounce = self.copying == Copying::ThroughDevice && flight.chunk.is_none() && !has_few_pieces;
        // SAFETY: the caller's promise. The bounce buffer is as long as the slot, and is lent with it.
        unsafe {
            if has_few_pieces && self.copying != Copying::ByKernel {
                return moves(flight, base, part)
                    .try_for_each(|Move { to, from, len }| stream.copy(to, from, len as usize));
            }
            let Some((bounce, bounced_list)) = may_bounce.then(|| flight.slot.bounce(stream.device())).flatten() else {
                return scatter(stream, list_moves(flight, base, part, MOVE_BYTES));
            };
            let list = list_moves(flight, bounce, part, BOUNCED_MOVE_BYTES);
            let used = flight.task.extents().last().map_or(0, |extent| extent.staged + extent.len) as usize;
            stream.copy(bounced_list, list.moves, list.count as usize * size_of::<Move>())?;
            let list = MoveList { moves: bounced_list, ..list };
            match part.direction {
                Direction::Read => {
                    stream.copy(bounce, base, used).map(|()| self.waiting.0.lock().push((base, stream.clone(), list)))
                }
                Direction::Write => scatter(stream, list).and_then(|()| stream.copy(base, bounce, used)),
            }
        }
    }
}

impl Stage for Copies<'_> {
    fn start(&mut self, flight: &mut InFlight) -> Result<Option<Refusal>> {
        let stream = flight.slot.stream()?;
        // SAFETY: all is kept until `finish` has waited, or the line below has.
        let queued = unsafe { self.queue(flight, stream) };
        Ok(queued.inspect_err(|_| _ = stream.synchronize()).map(|()| None)?)
    }

    fn finish(&mut self, flight: &InFlight) -> Result<()> {
        let stream = flight.slot.stream()?;
        if self.copying == Copying::ThroughDevice {
            // SAFETY: every task that has started is finished here, before its slot or the part's buffers are let go.
            let launched = unsafe { self.waiting.launch_with(flight.slot.address()) };
            return Ok(Backoff::until(|| stream.is_idle()).and(launched)?);
        }
        if flight.task.pieces.len() == 1 && flight.task.pieces[0].len < COPY_CALL_BYTES {
            return Ok(stream.spin()?);
        }
        Ok(Backoff::until(|| stream.is_idle())?)
    }
}

/// The worker posts its moves to one block of the job's kernel, and makes no CUDA call.
pub(super) struct Feeder<'a> {
    pub(super) part: &'a Part,
    pub(super) hold: &'a StreamHold,
    pub(super) mailbox: &'a Mailbox,
}

impl Stage for Feeder<'_> {
    fn start(&mut self, flight: &mut InFlight) -> Result<Option<Refusal>> {
        flight.ticket = self.mailbox.post(list_moves(flight, host_address(flight), self.part, MOVE_BYTES));
        Ok(None)
    }

    fn finish(&mut self, flight: &InFlight) -> Result<()> {
        Backoff::until(|| {
            // Read first: a block that has gone has published all that it finished.
            let is_there = self.mailbox.state() == BlockState::Running;
            match self.mailbox.finished() >= flight.ticket {
                false if is_there => self.hold.require_device().map(|()| false),
                false => Err(self.hold.timed_out()),
                true => Ok(true),
            }
        })
    }
}
