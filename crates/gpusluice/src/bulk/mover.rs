//! The stages that move bytes between a slot or chunk and the caller's buffer.

use gpusluice_device::{Backoff, Device, Grid};

use super::board::{Mailbox, Move, MoveList, Presence, SCATTER};
use super::dispatch::Gate;
use super::lane::{Seat, Stage};
use super::request::{Direction, bytes_of};
use super::staging::{MOST_MOVES, MOST_PIECES};
use crate::Result;
use crate::refusal::Refusal;

/// What one warp takes at a time, unless the list would then be too long.
const MOVE_BYTES: u64 = 32 << 10;
/// Issuing a copy takes as long as moving this many bytes, so pieces that are shorter go through the kernel.
const COPY_CALL_BYTES: u64 = 256 << 10;

fn moves<'a>(seat: &Seat<'a>, direction: Direction) -> impl Iterator<Item = Move> + use<'a> {
    let base = seat.chunk.as_ref().map_or(seat.slot.address(), |chunk| chunk.address());
    seat.task.placed(seat.chunk.is_some()).map(move |(piece, offset)| match direction {
        Direction::Read => Move { to: piece.memory, from: base + offset, len: piece.len },
        Direction::Write => Move { to: base + offset, from: piece.memory, len: piece.len },
    })
}

/// Writes the seat's moves into its slot, cut to a warp's length.
fn list_moves(seat: &Seat, direction: Direction) -> MoveList {
    let step = bytes_of(seat.task.pieces).div_ceil((MOST_MOVES - MOST_PIECES) as u64).next_multiple_of(MOVE_BYTES);
    let cut = moves(seat, direction).flat_map(|Move { to, from, len }| {
        (0..len).step_by(step as usize).map(move |at| Move { to: to + at, from: from + at, len: step.min(len - at) })
    });
    let (list, address) = seat.slot.list();
    // SAFETY: the list has room for one move a piece and one a step, and nothing else uses the slot's list now.
    let count = cut.enumerate().map(|(index, part)| unsafe { list.add(index).write(part) }).count();
    MoveList { moves: address, count: count as u64 }
}

/// The lane issues the copies itself, on each slot's stream. No kernel is left waiting on storage.
pub(super) struct Copies {
    pub(super) direction: Direction,
    /// Whether long pieces go through the kernel too. It needs room on the GPU, but the copy engine pauses between copies.
    pub(super) by_kernel: bool,
}

impl<'a> Stage<'a> for Copies {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        let (stream, pieces) = (seat.slot.stream()?, seat.task.pieces);
        // SAFETY: the request's buffer, the slot and the chunk are all kept until `finish` has waited.
        let queued = unsafe {
            if !self.by_kernel && pieces.len() as u64 <= 2 + bytes_of(pieces) / COPY_CALL_BYTES {
                moves(seat, self.direction).try_for_each(|Move { to, from, len }| stream.copy(to, from, len as usize))
            } else {
                let list = list_moves(seat, self.direction);
                let blocks = if stream.device() == Device::Cpu { 1 } else { list.count.div_ceil(8) as u32 };
                stream.launch(&SCATTER, Grid { blocks, threads: 256 }, list)
            }
        };
        Ok(queued.inspect_err(|_| _ = stream.synchronize()).map(|()| None)?)
    }

    fn finish(&mut self, seat: &Seat<'a>) -> Result<()> {
        let stream = seat.slot.stream()?;
        if seat.task.pieces.len() == 1 && seat.task.pieces[0].len < COPY_CALL_BYTES {
            return Ok(stream.spin()?);
        }
        Ok(Backoff::until(|| stream.is_idle())?)
    }
}

/// The lane posts its moves to one block of the job's kernel, and makes no CUDA call.
pub(super) struct Feeder<'a> {
    pub(super) direction: Direction,
    pub(super) gate: &'a Gate,
    pub(super) mailbox: &'a Mailbox,
}

impl<'a> Stage<'a> for Feeder<'_> {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        seat.ticket = self.mailbox.post(list_moves(seat, self.direction));
        Ok(None)
    }

    fn finish(&mut self, seat: &Seat<'a>) -> Result<()> {
        Backoff::until(|| {
            // Read first: a block that has gone has published all that it finished.
            let is_there = self.mailbox.presence() == Presence::Arrived;
            match self.mailbox.finished() >= seat.ticket {
                false if is_there => self.gate.require_device().map(|()| false),
                false => Err(self.gate.timed_out()),
                true => Ok(true),
            }
        })
    }
}
