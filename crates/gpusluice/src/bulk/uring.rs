//! The storage stage that keeps many direct reads or writes in flight.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};

use super::board::MAILBOX_DEPTH;
use super::lane::{Seat, Stage};
use super::request::Direction;
use super::staging::Slot;
use super::storage::Calls;
use super::work::Extent;
use crate::refusal::Refusal;
use crate::{Error, Result};

const DEPTH: usize = 256;

#[derive(Clone, Copy)]
struct Operation<'a> {
    seat: usize,
    slot: &'a Slot,
    extent: Extent<'a>,
}

pub(super) struct Uring<'a> {
    ring: IoUring,
    /// Redoes whatever the ring leaves unfinished.
    calls: Calls<'a>,
    backlog: VecDeque<Operation<'a>>,
    /// By the tag that the kernel echoes.
    in_flight: Vec<Option<Operation<'a>>>,
    free_tags: Vec<usize>,
    /// For each seat, its unfinished operations and its first error.
    seats: [(usize, Option<Error>); MAILBOX_DEPTH],
}

impl<'a> Uring<'a> {
    pub(super) fn ring() -> std::io::Result<IoUring> {
        gpusluice_pagecache::ring(DEPTH as u32)
    }

    pub(super) fn new(ring: IoUring, calls: Calls<'a>) -> Self {
        let (in_flight, free_tags) = (vec![None; DEPTH], (0..DEPTH).collect());
        Self { ring, calls, backlog: VecDeque::new(), in_flight, free_tags, seats: Default::default() }
    }

    /// Submits what fits, waits for `least` completions, and takes all that are there.
    fn turn(&mut self, least: usize) {
        let descriptor = types::Fd(self.calls.file.as_raw_fd());
        while let Some(&tag) = self.free_tags.last()
            && let Some(&operation @ Operation { slot, extent, .. }) = self.backlog.front()
        {
            let (memory, len) = (slot.payload().wrapping_add(extent.staged as usize), extent.len as u32);
            let entry = match self.calls.direction {
                Direction::Read => opcode::Read::new(descriptor, memory, len).offset(extent.file).build(),
                Direction::Write => opcode::Write::new(descriptor, memory, len).offset(extent.file).build(),
            };
            // SAFETY: the extent lies inside its slot, which the lane keeps until `finish` has seen this complete.
            if unsafe { self.ring.submission().push(&entry.user_data(tag as u64)) }.is_err() {
                break;
            }
            self.in_flight[tag] = Some(operation);
            self.free_tags.pop();
            self.backlog.pop_front();
        }
        if (least > 0 || !self.ring.submission().is_empty()) && self.ring.submit_and_wait(least).is_err() {
            // The ring has worked before, so this is a signal or a passing shortage. The kernel may still be filling
            // slots, so there is no giving up.
            std::thread::sleep(Duration::from_micros(100));
        }
        for completion in self.ring.completion() {
            let tag = completion.user_data() as usize;
            let Some(Operation { seat, slot, extent }) = self.in_flight[tag].take() else { continue };
            self.free_tags.push(tag);
            let result = match completion.result() {
                moved if i64::from(moved) >= extent.needed as i64 => Ok(()),
                status if status >= 0 || matches!(-status, libc::EINTR | libc::EAGAIN | libc::EOPNOTSUPP) => {
                    self.calls.extent(slot, extent)
                }
                status => {
                    let error = std::io::Error::from_raw_os_error(-status);
                    Err(self.calls.direction.failed(extent.file..extent.file + extent.needed, error))
                }
            };
            let (unfinished, error) = &mut self.seats[seat];
            *unfinished -= 1;
            *error = error.take().or(result.err());
        }
    }
}

impl<'a> Stage<'a> for Uring<'a> {
    fn start(&mut self, seat: &mut Seat<'a>) -> Result<Option<Refusal>> {
        let before = self.backlog.len();
        self.backlog.extend(seat.task.extents().map(|extent| Operation { seat: seat.index, slot: seat.slot, extent }));
        self.seats[seat.index] = (self.backlog.len() - before, None);
        self.turn(0);
        Ok(None)
    }

    fn is_done(&mut self, seat: &Seat<'a>) -> bool {
        self.turn(0);
        self.seats[seat.index].0 == 0
    }

    fn finish(&mut self, seat: &Seat<'a>) -> Result<()> {
        while let unfinished @ 1.. = self.seats[seat.index].0 {
            // Waking for each of many small completions would cost more than the reads do.
            self.turn(unfinished.min(16));
        }
        self.seats[seat.index].1.take().map_or(Ok(()), Err)
    }
}
