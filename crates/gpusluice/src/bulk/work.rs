//! One route's pieces, cut and packed into tasks.

use std::ops::Range;

use super::request::{Piece, bytes_of};
use super::staging::{MOST_PIECES, SLOT_BYTES};

/// Smaller tasks cost more in calls than they gain in threads.
const LEAST_TASK_BYTES: u64 = 256 << 10;

/// A span of the file that is contiguous in a slot, or in a chunk: one system call's worth.
#[derive(Debug)]
pub(super) struct Extent {
    pub(super) file: u64,
    /// Whole blocks, for direct I/O.
    pub(super) len: u64,
    /// Up to the last byte that a piece wants.
    pub(super) needed: u64,
    /// Where it starts in its slot.
    pub(super) staged: u64,
    pieces: Range<usize>,
}

#[derive(Debug)]
pub(super) struct Work {
    pieces: Vec<Piece>,
    extents: Vec<Extent>,
    /// Each is a run of extents.
    tasks: Vec<Range<usize>>,
    /// The most that one task holds.
    pub(super) task_bytes: u64,
}

/// What one slot carries at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Task<'a> {
    pub(super) extents: &'a [Extent],
    all_pieces: &'a [Piece],
}

/// A size that gives each of `slots` a task.
pub(super) fn task_bytes(total: u64, slots: usize) -> u64 {
    let most = super::knob("SL_TASK", SLOT_BYTES as usize) as u64;
    (total / slots as u64).clamp(LEAST_TASK_BYTES, most).next_power_of_two()
}

impl Work {
    /// Tasks for up to `slots` slots at once. Extents are widened to whole `block`s, which is 1 for buffered I/O.
    pub(super) fn staged(pieces: Vec<Piece>, block: u64, slots: usize) -> Self {
        let task_bytes = task_bytes(bytes_of(&pieces), slots).max(block);
        let pieces = match pieces.iter().all(|piece| piece.file ^ (piece.end() - 1) < task_bytes) {
            true => pieces,
            false => pieces.iter().flat_map(|piece| piece.cut(task_bytes)).collect(),
        };
        let mut extents: Vec<Extent> = Vec::with_capacity(pieces.len());
        for (index, piece) in pieces.iter().enumerate() {
            let file = piece.file & !(block - 1);
            let joins = |last: &&mut Extent| {
                (last.file..=last.file + last.len).contains(&file)
                    && last.file ^ file < task_bytes
                    && last.pieces.len() < MOST_PIECES
            };
            if let Some(last) = extents.last_mut().filter(joins) {
                last.needed = last.needed.max(piece.end() - last.file);
                last.len = last.needed.next_multiple_of(block);
                last.pieces.end += 1;
            } else {
                let needed = piece.end() - file;
                extents.push(Extent {
                    file,
                    len: needed.next_multiple_of(block),
                    needed,
                    staged: 0,
                    pieces: index..index + 1,
                });
            }
        }

        let (mut tasks, mut filled, mut held): (Vec<Range<usize>>, u64, usize) = (Vec::new(), 0, 0);
        for (index, extent) in extents.iter_mut().enumerate() {
            // A warp copies fastest where both sides are alike modulo 16.
            let skew = if block == 1 { pieces[extent.pieces.start].memory % 16 } else { 0 };
            match tasks.last_mut() {
                Some(task) if filled + skew + extent.len <= task_bytes && held + extent.pieces.len() <= MOST_PIECES => {
                    task.end += 1;
                }
                _ => {
                    tasks.push(index..index + 1);
                    (filled, held) = (0, 0);
                }
            }
            extent.staged = filled + skew;
            filled = (extent.staged + extent.len).next_multiple_of(16);
            held += extent.pieces.len();
        }
        Self { pieces, extents, tasks, task_bytes }
    }

    /// Tasks of one extent each, which starts where a chunk does. No piece crosses a chunk.
    pub(super) fn mapped(pieces: Vec<Piece>, chunk: u64) -> Self {
        let (mut extents, mut first) = (Vec::new(), 0);
        for group in pieces.chunk_by(|a, b| a.file ^ b.file < chunk) {
            // Ranges may repeat, and a task's moves must fit its slot's list.
            let mut rest = group;
            while let [head, ..] = rest {
                let mut bytes = 0;
                let fitting = rest.iter().take(MOST_PIECES).take_while(|piece| {
                    bytes += piece.len;
                    bytes <= chunk
                });
                let count = fitting.count();
                let file = head.file & !(chunk - 1);
                extents.push(Extent { file, len: chunk, needed: chunk, staged: 0, pieces: first..first + count });
                (first, rest) = (first + count, &rest[count..]);
            }
        }
        Self { pieces, tasks: (0..extents.len()).map(|index| index..index + 1).collect(), extents, task_bytes: chunk }
    }

    pub(super) fn tasks(&self) -> usize {
        self.tasks.len()
    }

    pub(super) fn extents(&self) -> usize {
        self.extents.len()
    }

    pub(super) fn task(&self, index: usize) -> Option<Task<'_>> {
        Some(Task { extents: &self.extents[self.tasks.get(index)?.clone()], all_pieces: &self.pieces })
    }
}

impl<'a> Task<'a> {
    pub(super) fn pieces(self) -> &'a [Piece] {
        &self.all_pieces[self.extents[0].pieces.start..self.extents[self.extents.len() - 1].pieces.end]
    }

    /// Each piece, with where it lies in the slot or chunk.
    pub(super) fn placed(self) -> impl Iterator<Item = (Piece, u64)> + use<'a> {
        self.extents.iter().flat_map(move |extent| {
            self.all_pieces[extent.pieces.clone()]
                .iter()
                .map(|&piece| (piece, extent.staged + piece.file - extent.file))
        })
    }
}
