//! What the server asks of whatever holds the blocks: files, or a drive.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::{Opcode, Status};

/// A run of logical blocks. On the wire, namespaces are numbered from 1 in the order that the back end lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// Its length in bytes. The last block may be partial.
    pub bytes: u64,
    /// The size of a logical block: a power of two, 512 or more.
    pub block_bytes: u32,
    /// Whether Write is allowed.
    pub writable: bool,
}

/// Where a command's bytes came from or went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// An NVMe drive, with no file system between.
    Drive = 0,
    /// Pages that were in the page cache.
    Resident = 1,
    /// Through the page cache, which may have had to ask the drive.
    Buffered = 2,
    /// Around the page cache, with O_DIRECT.
    Direct = 3,
}

impl Source {
    /// Every source, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Drive, Self::Resident, Self::Buffered, Self::Direct];
}

/// Holds blocks for a [`Server`](crate::Server).
pub trait Backend: Send + Sync {
    /// What it holds. Asked once.
    fn namespaces(&self) -> Vec<Namespace>;
    /// A way in for the calling thread alone.
    fn channel(self: Arc<Self>) -> Box<dyn Channel>;
}

/// One serving thread's way into a [`Backend`]. Each request gets one reply, in any order.
///
/// The server keeps a request's memory alive until its reply, and drops no channel that still owes one.
pub trait Channel {
    /// Takes all of `requests`. Those that end at once go to `replies`.
    fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>);
    /// Adds those that have ended since, waiting up to `patience` for the first.
    fn collect(&mut self, patience: Duration, replies: &mut Vec<Reply>);
    /// Whether a further request would only wait behind those that it has.
    fn is_full(&self) -> bool {
        false
    }
}

/// A command that lies inside its namespace and inside its client's staging. Only the server makes one.
#[derive(Debug)]
pub struct Request {
    pub(crate) ticket: Ticket,
    pub(crate) opcode: Opcode,
    pub(crate) namespace: usize,
    pub(crate) offset: u64,
    pub(crate) payload: Payload,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(crate) queue: u16,
    pub(crate) id: u16,
}

impl Request {
    /// What to do.
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// The namespace's place in [`Backend::namespaces`].
    pub fn namespace(&self) -> usize {
        self.namespace
    }

    /// The bytes of the namespace: whole blocks, and none for a flush.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.payload.len as u64
    }

    /// The client's memory.
    pub fn payload(&self) -> &Payload {
        &self.payload
    }

    /// Ends it, and gives the memory back to the client.
    pub fn reply(self, outcome: Result<Source, Status>) -> Reply {
        Reply {
            ticket: self.ticket,
            outcome: outcome.map(|source| Moved { opcode: self.opcode, bytes: self.payload.len, source }),
        }
    }
}

/// How a [`Request`] ended.
#[derive(Debug)]
pub struct Reply {
    pub(crate) ticket: Ticket,
    pub(crate) outcome: Result<Moved, Status>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Moved {
    pub(crate) opcode: Opcode,
    pub(crate) bytes: usize,
    pub(crate) source: Source,
}

/// The memory that a command's PRPs name, with neighbouring pages joined. The client can change it at any time.
#[derive(Debug, Default)]
pub struct Payload {
    first: Range<usize>,
    rest: Vec<Range<usize>>,
    len: usize,
}

impl Payload {
    pub(crate) fn push(&mut self, start: *mut u8, len: usize) {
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
    pub fn spans(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        std::iter::once(&self.first).chain(&self.rest).map(|span| (span.start as *mut u8, span.len()))
    }

    /// Its address, if it is all in one piece.
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.rest.is_empty().then_some(self.first.start as *mut u8)
    }

    /// Fills it with up to `len` bytes at `from`, and the rest with zeros.
    ///
    /// # Safety
    /// `from` is valid for reads of `len` bytes, and the server has not been dropped.
    pub(crate) unsafe fn fill(&self, mut from: *const u8, mut len: usize) {
        for (to, room) in self.spans() {
            let part = len.min(room);
            // SAFETY: the caller's promise, and a span that was checked.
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
    /// `to` is valid for writes of that length, and the server has not been dropped.
    pub(crate) unsafe fn gather(&self, mut to: *mut u8) {
        for (from, len) in self.spans() {
            // SAFETY: the caller's promise, and a span that was checked.
            unsafe { from.copy_to_nonoverlapping(to, len) };
            to = to.wrapping_add(len);
        }
    }
}
