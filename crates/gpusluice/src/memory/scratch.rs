//! Memory that kernels work in, kept from call to call because freeing it would wait for every running kernel.

use std::any::Any;
use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use gpusluice_device::{Deferred, Device, Event, Memory, Pinned, Stream, StreamId};
use gpusluice_fork::Mutex;

use crate::Result;

const SMALLEST: usize = 64 << 10;
/// Below this, an allocation that has been outgrown is not worth a free.
const WORTH_FREEING: usize = 1 << 20;

/// What a [`Pool`] holds.
pub(crate) trait Allocation: Sized + Send + 'static {
    fn allocate(device: Device, bytes: usize) -> Result<Self>;

    /// False while queued work may use it.
    fn is_idle(&self) -> bool {
        true
    }
}

impl Allocation for Memory {
    fn allocate(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self::new(device, bytes)?)
    }
}

impl Allocation for Pinned {
    fn allocate(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self::new(device, bytes)?)
    }
}

#[derive(Debug)]
struct Entry<T: Allocation> {
    device: Device,
    bytes: usize,
    allocation: Deferred<T>,
}

/// Allocations that no call has at present.
#[derive(Debug)]
pub(crate) struct Pool<T: Allocation>(Arc<Mutex<Vec<Entry<T>>>>);

impl<T: Allocation> Default for Pool<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Allocation> Clone for Pool<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Allocation> Pool<T> {
    /// At least `bytes` for `device`.
    pub(crate) fn take(&self, device: Device, bytes: usize) -> Result<Scratch<T>> {
        self.take_where(device, bytes, T::is_idle)
    }

    fn take_where(&self, device: Device, bytes: usize, suits: impl Fn(&T) -> bool) -> Result<Scratch<T>> {
        let mut spare = self.0.lock();
        let found = spare.iter().position(|it| it.device == device && it.bytes >= bytes && suits(&it.allocation));
        if let Some(place) = found {
            return Ok(Scratch { entry: Some(spare.swap_remove(place)), pool: self.clone() });
        }
        spare.retain(|it| it.device != device || it.bytes < WORTH_FREEING || !it.allocation.is_idle());
        drop(spare);
        // Rounded up, so that calls of varying size settle on one allocation.
        let step = bytes.next_power_of_two() / if bytes > WORTH_FREEING { 8 } else { 1 };
        let bytes = bytes.next_multiple_of(step).max(SMALLEST);
        let entry = Entry { device, bytes, allocation: Deferred::new(T::allocate(device, bytes)?) };
        Ok(Scratch { entry: Some(entry), pool: self.clone() })
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

/// An allocation that goes back to its pool when dropped.
#[derive(Debug)]
pub(crate) struct Scratch<T: Allocation> {
    entry: Option<Entry<T>>,
    pool: Pool<T>,
}

impl<T: Allocation> Deref for Scratch<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.entry.as_ref().expect("only `drop` takes it").allocation
    }
}

impl<T: Allocation> Drop for Scratch<T> {
    fn drop(&mut self) {
        self.pool.0.lock().extend(self.entry.take());
    }
}

/// Device memory that goes back to its pool while a stream still uses it.
#[derive(Debug)]
struct Ordered {
    memory: Memory,
    /// Follows its last use, which was on `stream`.
    used: Event,
    stream: Cell<usize>,
}

impl Allocation for Ordered {
    fn allocate(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Memory::new(device, bytes)?, used: Event::new(device)?, stream: Cell::new(0) })
    }

    fn is_idle(&self) -> bool {
        self.used.is_done().unwrap_or(false)
    }
}

pub(crate) type Kept = Box<dyn Any + Send>;

/// What the work on `stream` needs until it has passed `after`.
#[derive(Debug)]
struct Loan {
    stream: StreamId,
    after: Event,
    _needed: Kept,
}

/// A pool of device memory for work that is queued and not waited for.
#[derive(Debug, Default)]
pub(crate) struct StreamPool {
    pool: Pool<Ordered>,
    /// Oldest first.
    lent: Mutex<Vec<Loan>>,
    /// What is kept to the end, as for a graph, which may run at any time.
    given: Mutex<Vec<Kept>>,
}

impl StreamPool {
    /// Calls `queue` with the address of `bytes` that the work it queues on `stream` has to itself. `needed` is kept
    /// until that work has ended.
    pub(crate) fn with<T>(
        &self,
        stream: &Stream,
        bytes: u64,
        needed: Option<Kept>,
        queue: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        if stream.is_capturing()? {
            let memory = Deferred::new(Memory::new(stream.device(), bytes as usize)?);
            let queued = queue(memory.address());
            self.given.lock().push(Box::new((memory, needed)));
            return queued;
        }
        let spare = self.end_loans();
        let scratch = self
            .pool
            .take_where(stream.device(), bytes as usize, |it| it.stream.get() == stream.as_raw() || it.is_idle())?;
        // One handle can name several streams: each thread's default one.
        stream.wait_for(&scratch.used)?;
        let queued = queue(scratch.memory.address());
        if let Some(needed) = needed {
            self.lend(stream, needed, spare);
        }
        stream.record(&scratch.used)?;
        scratch.stream.set(stream.as_raw());
        queued
    }

    /// Keeps `needed` until the work that is on `stream` now has ended.
    pub(crate) fn keep(&self, stream: &Stream, needed: Kept) {
        if stream.is_capturing().unwrap_or(true) {
            return self.given.lock().push(needed);
        }
        self.lend(stream, needed, self.end_loans());
    }

    fn lend(&self, stream: &Stream, needed: Kept, spare: Option<Event>) {
        match spare.filter(|event| stream.record(event).is_ok()).or_else(|| stream.mark().ok()) {
            Some(after) => self.lent.lock().push(Loan { stream: stream.id(), after, _needed: needed }),
            None => self.given.lock().push(needed),
        }
    }

    /// Lets go of what finished work needed.
    pub(crate) fn settle(&self) {
        self.end_loans();
    }

    /// Returns one of their events, to be used again. A stream is asked only up to its first unfinished work, or a
    /// long queue would slow every call.
    fn end_loans(&self) -> Option<Event> {
        let mut busy = Vec::new();
        let has_ended = |loan: &mut Loan| {
            if !busy.contains(&loan.stream) && !loan.after.is_done().unwrap_or(true) {
                busy.push(loan.stream);
            }
            !busy.contains(&loan.stream)
        };
        self.lent.lock().extract_if(.., has_ended).last().map(|loan| loan.after)
    }
}
