//! The storage stages that finish on the lane's own thread: plain system calls, and pinned chunks.

use gpusluice_device::Device;
use gpusluice_pagecache::{Mapping, prefetch, read_at_least, write_all_at};

use super::chunks::Chunk;
use super::lane::{Seat, Stage};
use super::request::{Direction, Piece};
use super::staging::Slot;
use super::work::Extent;
use crate::Result;
use crate::refusal::Refusal;

/// `pread` or `pwrite`, on a buffered or a direct descriptor.
#[derive(Clone, Copy)]
pub(super) struct Calls<'a> {
    pub(super) file: &'a std::fs::File,
    pub(super) direction: Direction,
}

impl Calls<'_> {
    /// # Safety
    /// `memory` is valid for `len` bytes, for writes too in a read.
    unsafe fn call(self, memory: *mut u8, len: u64, needed: u64, offset: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe {
            match self.direction {
                Direction::Read => read_at_least(self.file, memory, len as usize, needed as usize, offset),
                Direction::Write => write_all_at(self.file, memory, len as usize, offset),
            }
        };
        result.map_err(|error| self.direction.failed(offset..offset + needed, error))
    }

    pub(super) fn extent(self, slot: &Slot, extent: Extent) -> Result<()> {
        // SAFETY: a task's extents lie inside its slot.
        unsafe { self.call(slot.payload().add(extent.staged as usize), extent.len, extent.needed, extent.file) }
    }
}

impl<'a> Stage<'a> for Calls<'_> {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        seat.task.extents().try_for_each(|extent| self.extent(seat.slot, extent)).map(|()| None)
    }
}

/// The two ways to the page cache.
#[derive(Clone, Copy)]
pub(super) enum PageCache<'a> {
    Calls(Calls<'a>),
    /// For many small reads, where a system call costs several times the copy. It covers the file, and its user checks
    /// afterwards that it is intact.
    View(&'a Mapping),
}

impl PageCache<'_> {
    /// # Safety
    /// The piece is of a request whose buffer is host memory. For a `View`, the request is a read that it covers.
    pub(super) unsafe fn in_place(self, Piece { file, memory, len }: Piece) -> Result<()> {
        // SAFETY: a request's pieces lie inside its buffer, which is writable for a read, and then inside the file too.
        unsafe {
            match self {
                Self::Calls(calls) => return calls.call(memory as _, len, len, file),
                Self::View(view) => view.as_ptr().add(file as usize).copy_to(memory as _, len as usize),
            }
        }
        Ok(())
    }
}

impl<'a> Stage<'a> for PageCache<'_> {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        /// Enough pieces to cover the memory's latency.
        const AHEAD: usize = 6;
        let view = match self {
            Self::Calls(calls) => return calls.start(seat),
            Self::View(view) => view,
        };
        let mut ahead = seat.task.pieces.iter().skip(AHEAD);
        for extent in seat.task.extents() {
            for next in ahead.by_ref().take(extent.pieces.len()) {
                prefetch(view.as_ptr().wrapping_add(next.file as usize), next.len as usize);
            }
            let (from, to) = (extent.file as usize, extent.staged as usize);
            // SAFETY: a buffered extent lies inside the file, and inside its slot.
            unsafe { view.as_ptr().add(from).copy_to_nonoverlapping(seat.slot.payload().add(to), extent.len as usize) };
        }
        Ok(None)
    }
}

/// Gives each task the pinned chunk that holds it.
pub(super) struct FromChunks<F> {
    pub(super) device: Device,
    pub(super) chunk_at: F,
}

impl<'a, F: FnMut(u64) -> std::result::Result<Chunk, Refusal>> Stage<'a> for FromChunks<F> {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        let chunk = match (self.chunk_at)(seat.task.pieces[0].file) {
            Ok(chunk) => seat.chunk.insert(chunk),
            Err(refusal) => return Ok(Some(refusal)),
        };
        if self.device == Device::Cpu {
            chunk.mapping().arm();
        }
        Ok(None)
    }
}
