//! One request on one descriptor: through a ring or with plain calls, and through a bounce buffer where it must be.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use io_uring::{opcode, squeue, types};

use super::registered::Registered;
use super::{RingOperation, read_at_least, write_all_at};
use crate::{Opcode, Origin, Reply, Request};

#[derive(Debug)]
pub(super) struct Transfer<'a> {
    request: Request,
    origin: Origin,
    file: &'a File,
    /// Where the request starts in the file.
    offset: u64,
    /// The bytes that are asked of the file: the request's, widened to `alignment`.
    span: Range<u64>,
    alignment: u64,
    /// The memory for `span`: the payload itself, or a part of `bounce`. Null until that is made.
    buffer: *mut u8,
    bounce: Vec<u8>,
}

// SAFETY: `buffer` points into the payload or into `bounce`, and both may pass to another thread.
unsafe impl Send for Transfer<'_> {}

impl<'a> Transfer<'a> {
    /// The request's offsets count from `base` of `file`. `alignment` is a power of two, to which a write is aligned already.
    ///
    /// # Safety
    /// The request's memory is valid until its reply.
    #[inline]
    pub(super) unsafe fn new(request: Request, origin: Origin, file: &'a File, base: u64, alignment: u64) -> Self {
        let len = if request.opcode == Opcode::Read { request.payload.len() } else { request.needed };
        let (offset, end) = (base + request.offset, base + request.offset + len as u64);
        let below = alignment - 1;
        let span = offset & !below..(end + below) & !below;
        let fits = |&start: &*mut u8| span == (offset..end) && start as u64 & below == 0;
        let buffer = request.payload.contiguous().filter(fits).unwrap_or(null_mut());
        Self { request, origin, file, offset, span, alignment, buffer, bounce: Vec::new() }
    }

    /// A bounce buffer is made only when the transfer starts, so that a client cannot take memory by queueing commands.
    fn buffer(&mut self) -> (*mut u8, usize) {
        let len = (self.span.end - self.span.start) as usize;
        if self.buffer.is_null() && len > 0 {
            self.bounce.resize(len.max(self.request.payload.len()) + self.alignment as usize, 0);
            let start = self.bounce.as_mut_ptr();
            self.buffer = start.wrapping_add(start.align_offset(self.alignment as usize));
            if self.request.opcode == Opcode::Write {
                // SAFETY: there is room for the payload, whose request has had no reply.
                unsafe { self.request.payload.gather(self.buffer) };
            }
        }
        (self.buffer, len)
    }

    /// Does all of it with plain calls.
    pub(super) fn run(&mut self) -> Reply {
        match self.request.opcode {
            Opcode::Flush => self.request.reply_in_place(self.file.sync_data().map(|()| self.origin)),
            _ => self.finish_from(0),
        }
    }

    /// Takes a ring's result. Plain calls finish what the ring has left, or say what is wrong.
    #[inline]
    pub(super) fn after_ring(&mut self, moved: io::Result<usize>) -> Reply {
        match moved {
            Ok(moved) if moved as u64 == self.span.end - self.span.start && self.bounce.is_empty() => {
                self.request.reply_in_place(Ok(self.origin))
            }
            Ok(moved) => self.finish_from(moved),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EOPNOTSUPP)) => {
                self.run()
            }
            Err(error) => self.request.reply_in_place(Err(error)),
        }
    }

    fn finish_from(&mut self, done: usize) -> Reply {
        let ((buffer, len), skipped) = (self.buffer(), (self.offset - self.span.start) as usize);
        let (rest, offset) = (buffer.wrapping_add(done), self.span.start + done as u64);
        let needed = (skipped + self.request.needed).saturating_sub(done);
        // SAFETY: the rest of the buffer, and then the payload of a request that has had no reply.
        let outcome = unsafe {
            match self.request.opcode {
                Opcode::Read => read_at_least(self.file, rest, len - done, needed, offset).inspect(|()| {
                    if !self.bounce.is_empty() {
                        self.request.payload.fill(buffer.add(skipped), self.request.needed);
                    }
                }),
                _ => write_all_at(self.file, rest, needed, offset),
            }
        };
        self.request.reply_in_place(outcome.map(|()| self.origin))
    }
}

impl RingOperation for Transfer<'_> {
    #[inline]
    fn entry(&mut self, registered: &Registered) -> squeue::Entry {
        let (descriptor, (buffer, len)) = (types::Fd(self.file.as_raw_fd()), self.buffer());
        match (self.request.opcode, registered.place_of(self.file).map(types::Fixed)) {
            (Opcode::Read, Some(file)) if registered.holds(buffer, len) => {
                opcode::ReadFixed::new(file, buffer, len as u32, 0).offset(self.span.start).build()
            }
            (Opcode::Read, Some(file)) => opcode::Read::new(file, buffer, len as u32).offset(self.span.start).build(),
            (Opcode::Read, None) => opcode::Read::new(descriptor, buffer, len as u32).offset(self.span.start).build(),
            (Opcode::Write, _) => opcode::Write::new(descriptor, buffer, len as u32).offset(self.span.start).build(),
            (Opcode::Flush, _) => opcode::Fsync::new(descriptor).flags(types::FsyncFlags::DATASYNC).build(),
        }
    }
}
