//! One call's ranges, checked against its buffer.

use std::ops::Range;

use gpusluice_provenance::Operation;

use crate::{Buffer, Error, ErrorKind, Lent, Place, Result, Spare};

/// One range of a list. All three are in bytes, at any alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteRange {
    /// Where it starts in the file.
    pub file_offset: u64,
    /// Where it starts in the buffer.
    pub buffer_offset: u64,
    /// Its length.
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(super) fn operation(self) -> Operation {
        if self == Self::Read { Operation::Read } else { Operation::Write }
    }

    pub(crate) fn failed(self, bytes: Range<u64>, error: impl Into<std::io::Error>) -> Error {
        Error::io(format!("{} bytes {bytes:?}", if self == Self::Read { "read" } else { "write" }), error)
    }
}

/// Bytes that are contiguous both in the file and in memory. Never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) file: u64,
    /// An address, not an offset.
    pub(crate) memory: u64,
    pub(crate) len: u64,
}

impl Piece {
    pub(crate) fn end(self) -> u64 {
        self.file + self.len
    }

    /// The part that lies in `span` of the file.
    pub(crate) fn within(self, span: Range<u64>) -> Option<Self> {
        let (file, end) = (self.file.max(span.start), self.end().min(span.end));
        (file < end).then(|| Self { file, memory: self.memory + (file - self.file), len: end - file })
    }

    /// Its parts between multiples of `window`, a power of two, in the file.
    pub(super) fn cut(self, window: u64) -> impl Iterator<Item = Self> {
        let from = move |start: u64| self.within(start..(start | (window - 1)) + 1);
        std::iter::successors(from(self.file), move |part| from(part.end()))
    }
}

pub(super) fn bytes_of(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.len).sum()
}

/// The smallest span of the file that holds `pieces`.
pub(super) fn hull_of(pieces: &[Piece]) -> Range<u64> {
    pieces.iter().map(|piece| piece.file).min().unwrap_or(0)..pieces.iter().map(|piece| piece.end()).max().unwrap_or(0)
}

/// Ranges that lie inside their buffer, and of which no two write the same byte.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) direction: Direction,
    pub(super) place: Place,
    /// In the order of the side that is written.
    pub(super) pieces: Lent<Piece>,
    /// How many ranges the caller gave.
    pub(super) ranges: u64,
    pub(super) hull: Range<u64>,
    pub(super) is_one_allocation: bool,
}

impl Request {
    pub(super) fn new(direction: Direction, buffer: &Buffer, ranges: &[ByteRange]) -> Result<Self> {
        if direction == Direction::Read {
            buffer.require_writable()?;
        }
        static SPARE: Spare<Piece> = Spare::new();
        let mut pieces = SPARE.lend(ranges.len());
        pieces.reserve_exact(ranges.len());
        // A `Scatter` gives bare addresses. Its neighbours may be separate allocations, which no one copy may span.
        let is_one_allocation = buffer.address() != 0;
        // A long list outgrows the processor's cache, so each pass over it counts.
        let (mut first, mut end, mut written_to, mut is_in_order) = (u64::MAX, 0, 0, true);
        for (index, &ByteRange { file_offset, buffer_offset, len }) in ranges.iter().enumerate() {
            let misfit = |offset, place| Error::invalid(format!("range {index}, {len} bytes at {offset}, {place}"));
            if buffer_offset.checked_add(len).is_none_or(|end| end > buffer.len() as u64) {
                return Err(misfit(buffer_offset, format!("does not fit in the buffer of {} bytes", buffer.len())));
            }
            if file_offset.checked_add(len).is_none_or(|end| end > i64::MAX as u64) {
                return Err(misfit(file_offset, "lies beyond the largest possible file".into()));
            }
            let memory = buffer.address() + buffer_offset;
            match pieces.last_mut() {
                _ if len == 0 => continue,
                Some(last) if is_one_allocation && (last.end(), last.memory + last.len) == (file_offset, memory) => {
                    last.len += len;
                }
                _ => pieces.push(Piece { file: file_offset, memory, len }),
            }
            let written = if direction == Direction::Read { buffer_offset } else { file_offset };
            is_in_order &= written >= written_to;
            (first, end, written_to) = (first.min(file_offset), end.max(file_offset + len), written + len);
        }
        match direction {
            _ if is_in_order => {}
            Direction::Read => refuse_overlap(&mut pieces, "buffer", |piece| piece.memory - buffer.address())?,
            Direction::Write => refuse_overlap(&mut pieces, "file", |piece| piece.file)?,
        }
        Ok(Self {
            direction,
            place: buffer.place(),
            hull: first.min(end)..end,
            pieces,
            ranges: ranges.len() as u64,
            is_one_allocation,
        })
    }

    pub(super) fn require_inside(&self, len: u64) -> Result<()> {
        if self.hull.end <= len {
            return Ok(());
        }
        let outside = self.pieces.iter().find(|piece| piece.end() > len);
        Err(ErrorKind::PastEnd { range: outside.map_or(self.hull.clone(), |piece| piece.file..piece.end()), len }
            .into())
    }
}

/// Ranges are moved in any order, so two that wrote one byte would give either's.
fn refuse_overlap(pieces: &mut [Piece], side: &str, start: impl Fn(&Piece) -> u64) -> Result<()> {
    pieces.sort_unstable_by_key(&start);
    match pieces.windows(2).find(|pair| start(&pair[0]) + pair[0].len > start(&pair[1])) {
        Some(pair) => Err(Error::invalid(format!("two ranges both write byte {} of the {side}", start(&pair[1])))),
        None => Ok(()),
    }
}
