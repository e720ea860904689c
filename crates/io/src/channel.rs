//! One thread's requests to a source, and their replies.

use std::io;
use std::ops::Range;
use std::time::Duration;

use crate::remote::Traffic;

/// One thread's way into a [`Source`](crate::Source). Each request gets one reply, in any order.
pub trait Channel {
    /// Takes all of `requests`. Those that end at once go to `replies`.
    ///
    /// # Safety
    /// Each request's memory is valid until its reply, and the channel is not dropped while it owes one.
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>);

    /// Adds the replies that have come since. It waits up to `patience` for `wanted` of them, and may return with fewer.
    fn collect(&mut self, wanted: usize, patience: Duration, replies: &mut Vec<Reply>);

    /// Says that the requests' memory lies at these addresses, which it may then pin once instead of for each request.
    ///
    /// # Safety
    /// The same pages stay mapped there until the channel is dropped.
    unsafe fn expect_memory(&mut self, _addresses: Range<usize>) {}

    /// Whether a further request would only wait behind those that it has.
    fn is_full(&self) -> bool {
        false
    }

    /// Its own part of its source's [`traffic`](crate::Source::traffic).
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    /// Make every write that has ended durable.
    Flush = 0,
    /// Store the payload.
    Write = 1,
    /// Fill the payload.
    Read = 2,
}

impl Opcode {
    /// The one with that number, which is also NVMe's.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Flush, Self::Write, Self::Read].get(usize::from(code)).copied()
    }
}

/// Where a request's bytes came from or went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// An NVMe drive, with no file system between.
    Drive = 0,
    /// Pages that were in the page cache.
    Resident = 1,
    /// Through the page cache, which may have had to ask the drive.
    Buffered = 2,
    /// Around the page cache: with O_DIRECT, or from a server.
    Direct = 3,
}

impl Origin {
    /// Every origin, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Drive, Self::Resident, Self::Buffered, Self::Direct];
}

/// One read, write or flush.
#[derive(Debug)]
pub struct Request {
    /// The caller's own number for it, which comes back in the reply.
    pub tag: u64,
    /// What to do.
    pub opcode: Opcode,
    /// Where it starts in the source.
    pub offset: u64,
    /// The memory.
    pub payload: Payload,
    /// How many of the payload's first bytes must be moved. The rest only fills a block, and may lie past the end.
    pub needed: usize,
}

impl Request {
    /// One that needs all of `payload`.
    #[inline]
    pub fn new(tag: u64, opcode: Opcode, offset: u64, payload: Payload) -> Self {
        Self { tag, opcode, offset, needed: payload.len, payload }
    }

    /// The bytes of the source that must be moved.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.needed as u64
    }

    /// Drops the part at and after `end` of the source. A read gets zeros there.
    ///
    /// # Safety
    /// Its memory is valid.
    #[inline]
    pub unsafe fn cut_at(&mut self, end: u64) {
        let room = end.saturating_sub(self.offset);
        if self.payload.len as u64 <= room {
            return;
        }
        let whole = std::mem::take(&mut self.payload);
        for (start, len) in whole.spans() {
            let kept = len.min(room as usize - self.payload.len);
            if kept > 0 {
                self.payload.push(start, kept);
            }
            if self.opcode == Opcode::Read {
                // SAFETY: the rest of a span of the caller's.
                unsafe { start.add(kept).write_bytes(0, len - kept) };
            }
        }
        self.needed = self.needed.min(self.payload.len);
    }

    /// Ends it, and gives the memory back. A read that ended short has failed.
    #[inline]
    pub fn reply(self, outcome: io::Result<Origin>) -> Reply {
        self.reply_in_place(outcome)
    }

    /// The same, for a holder that drops it next.
    #[inline]
    pub(crate) fn reply_in_place(&self, outcome: io::Result<Origin>) -> Reply {
        Reply { tag: self.tag, opcode: self.opcode, range: self.range(), outcome }
    }
}

/// How a [`Request`] ended.
#[derive(Debug)]
pub struct Reply {
    /// The request's.
    pub tag: u64,
    /// The request's.
    pub opcode: Opcode,
    /// The request's.
    pub range: Range<u64>,
    /// Where the bytes came from or went, or why they did not.
    pub outcome: io::Result<Origin>,
}

/// A request's memory, in one piece or several. Another party may change it at any time, so no reference points into it.
#[derive(Debug, Default)]
pub struct Payload {
    first: Range<usize>,
    rest: Vec<Range<usize>>,
    len: usize,
}

impl Payload {
    /// The `len` bytes at `start`.
    #[inline]
    pub fn of(start: *mut u8, len: usize) -> Self {
        Self { first: start as usize..start as usize + len, rest: Vec::new(), len }
    }

    /// Its length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "only a flush has none")]
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a piece, joining it to the last if they touch.
    #[inline]
    pub fn push(&mut self, start: *mut u8, len: usize) {
        let (start, last) = (start as usize, self.rest.last_mut().unwrap_or(&mut self.first));
        if self.len == 0 {
            *last = start..start + len;
        } else if last.end == start {
            last.end += len;
        } else {
            self.rest.push(start..start + len);
        }
        self.len += len;
    }

    /// Its pieces in order, each an address and a length.
    #[inline]
    pub fn spans(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        std::iter::once(&self.first).chain(&self.rest).map(|span| (span.start as *mut u8, span.len()))
    }

    /// Its address, if it is all in one piece.
    #[inline]
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.rest.is_empty().then_some(self.first.start as *mut u8)
    }

    /// Fills it with up to `len` bytes at `from`, and the rest with zeros.
    ///
    /// # Safety
    /// `from` is valid for reads of `len` bytes, and its request has had no reply yet.
    #[inline]
    pub unsafe fn fill(&self, mut from: *const u8, mut len: usize) {
        for (to, room) in self.spans() {
            let part = len.min(room);
            // SAFETY: the caller's promise, and a span of an open request.
            unsafe {
                from.copy_to_nonoverlapping(to, part);
                if part < room {
                    to.add(part).write_bytes(0, room - part);
                }
            }
            (from, len) = (from.wrapping_add(part), len - part);
        }
    }

    /// Copies all of it to `to`.
    ///
    /// # Safety
    /// `to` is valid for writes of that length, and its request has had no reply yet.
    pub unsafe fn gather(&self, mut to: *mut u8) {
        for (from, len) in self.spans() {
            // SAFETY: the caller's promise, and a span of an open request.
            unsafe { from.copy_to_nonoverlapping(to, len) };
            to = to.wrapping_add(len);
        }
    }
}
