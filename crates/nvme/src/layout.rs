//! Where doorbells, rings, PRP lists and staging lie in the memory that a client shares with its server.

use std::io;
use std::ops::Range;

use crate::wire::PAGE;

const PAGE_BYTES: usize = PAGE as usize;
/// A queue's two doorbells have a cache line to themselves.
const DOORBELL_STRIDE: usize = 64;
const LIST_BYTES: usize = 128;

/// Memory that a client and its server share.
///
/// # Safety
/// `as_ptr` is always the same page-aligned address, valid for reads and writes of `bytes` while the value lives.
pub unsafe trait Region: Send + Sync + 'static {
    /// The first byte.
    fn as_ptr(&self) -> *mut u8;
    /// The length.
    fn bytes(&self) -> usize;
}

/// The geometry of a client's queues, checked once. The server takes a PRP entry for an offset into the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    queues: usize,
    depth: usize,
    slots: usize,
    slot_bytes: usize,
}

/// The offsets of one queue pair's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePair {
    /// The submission ring.
    pub commands: usize,
    /// The completion ring.
    pub completions: usize,
    /// The submission queue's tail doorbell.
    pub tail_doorbell: usize,
    /// The completion queue's head doorbell.
    pub head_doorbell: usize,
}

impl Layout {
    /// The most queue pairs.
    pub(crate) const MOST_QUEUES: usize = 1023;
    /// The most entries in a ring.
    pub(crate) const DEEPEST: usize = 4096;
    /// The most bytes that one command moves.
    pub const LARGEST_TRANSFER: usize = 64 << 10;

    /// `queues` pairs of rings of `depth` entries, and `slots` staging buffers of `slot_bytes` each.
    pub fn new(queues: usize, depth: usize, slots: usize, slot_bytes: usize) -> io::Result<Self> {
        let problem = if !(1..=Self::MOST_QUEUES).contains(&queues) {
            format!("{queues} queues: there can be from 1 to {}", Self::MOST_QUEUES)
        } else if !(2..=Self::DEEPEST).contains(&depth) {
            format!("a queue depth of {depth}: it can be from 2 to {}", Self::DEEPEST)
        } else if !slot_bytes.is_power_of_two() || !(512..=Self::LARGEST_TRANSFER).contains(&slot_bytes) {
            format!("staging buffers of {slot_bytes} bytes: they are a power of two from 512 B to 64 KiB")
        } else if slots > queues * Self::DEEPEST {
            format!("{slots} staging buffers: that is more than {queues} queues can use")
        } else {
            return Ok(Self { queues, depth, slots, slot_bytes });
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }

    /// How many queue pairs there are.
    pub fn queues(&self) -> usize {
        self.queues
    }

    /// The entries of each ring, one of which always stays empty.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// How many staging buffers there are.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The size of a staging buffer.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The same rings with `more` buffers behind the staging, such as a cache's lines that a drive fills.
    #[must_use]
    pub fn with_further_slots(self, more: usize) -> Self {
        Self { slots: self.slots + more, ..self }
    }

    /// Where queue pair `index` lies. For `queues()`, where the last one ends.
    pub fn queue(&self, index: usize) -> QueuePair {
        let [commands, completions] = [64, 16].map(|entry| (self.depth * entry).next_multiple_of(PAGE_BYTES));
        let start = (self.queues * DOORBELL_STRIDE).next_multiple_of(PAGE_BYTES) + index * (commands + completions);
        let doorbells = index * DOORBELL_STRIDE;
        QueuePair {
            commands: start,
            completions: start + commands,
            tail_doorbell: doorbells,
            head_doorbell: doorbells + 4,
        }
    }

    /// A PRP list of 128 bytes for each staging buffer. Buffers of two pages or less need none.
    pub fn lists(&self) -> Range<usize> {
        let start = self.queue(self.queues).commands;
        start..start + if self.slot_bytes > 2 * PAGE_BYTES { self.slots * LIST_BYTES } else { 0 }
    }

    /// The staging buffers: the only place where payloads may lie.
    pub fn staging(&self) -> Range<usize> {
        let start = self.lists().end.next_multiple_of(PAGE_BYTES);
        start..start + self.slots * self.slot_bytes
    }

    /// The size of the region.
    pub fn bytes(&self) -> usize {
        self.staging().end
    }

    /// Fills in each staging buffer's PRP list, for a controller that sees the region's first byte at `bus`.
    pub fn write_lists(&self, region: &mut [u8], bus: u64) {
        for (slot, list) in region[self.lists()].chunks_exact_mut(LIST_BYTES).enumerate() {
            let buffer = bus + (self.staging().start + slot * self.slot_bytes) as u64;
            for (page, entry) in (1..self.slot_bytes as u64 / PAGE).zip(list.chunks_exact_mut(8)) {
                entry.copy_from_slice(&(buffer + page * PAGE).to_le_bytes());
            }
        }
    }
}
