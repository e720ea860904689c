//! Pinned staging: slots, and the pools that lend them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpusluice_device::{Deferred, Device, Memory, PerProcess, Pinned, Stream};
use gpusluice_fork::{Condvar, Mutex};

use super::MayCallCuda;
use super::scratch::{self, Scratch};
use crate::{Error, Result};

/// The payload of a slot.
pub(crate) const SLOT_BYTES: u64 = 2 << 20;
/// A slot's room for a list of moves.
pub(crate) const LIST_BYTES: usize = 72 << 10;
/// More than one call takes, so that a long call does not hold up short ones.
const POOL_SLOTS: usize = 152;
/// Of the pool of stream-ordered jobs. The two stay under 512 MiB together.
const KERNEL_SLOTS: usize = 96;
/// A payload may start up to 63 bytes into its slot.
const LIST_OFFSET: usize = SLOT_BYTES as usize + 64;
/// From one slot of an allocation to the next: a whole number of any drive's blocks.
const SLOT_STRIDE: usize = (LIST_OFFSET + LIST_BYTES).next_multiple_of(64 << 10);

/// Room for one task: its bytes, and its list of moves.
#[derive(Debug)]
pub(crate) struct Slot {
    /// Shared with the slots that were made with it: pinning them one by one takes five times as long.
    memory: Arc<Pinned>,
    offset: usize,
    stream: Option<Stream>,
    /// Held only while the slot is lent. Slots take turns, so each would otherwise come to keep one.
    bounce: OnceLock<Option<Scratch<Memory>>>,
    bounces: scratch::Pool<Memory>,
}

impl Slot {
    /// Copies that host threads issue go here. Slots that feed a kernel have none.
    pub(crate) fn stream(&self) -> Result<&Stream> {
        self.stream.as_ref().ok_or_else(|| Error::invalid("this staging has no stream"))
    }

    /// Its twin in the device's memory, taken when first asked for: the addresses of the payload and of the list. None
    /// if the device had no room.
    pub(crate) fn bounce(&self, device: Device) -> Option<(u64, u64)> {
        let memory = self.bounce.get_or_init(|| self.bounces.take(device, LIST_OFFSET + LIST_BYTES).ok()).as_ref()?;
        Some((memory.address(), memory.address() + LIST_OFFSET as u64))
    }

    pub(crate) fn payload(&self) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(self.offset)
    }

    /// The payload, as the device sees it.
    pub(crate) fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }

    /// Room for [`LIST_BYTES`], as the host and as the device see it.
    pub(crate) fn list(&self) -> (*mut u8, u64) {
        (self.payload().wrapping_add(LIST_OFFSET), self.address() + LIST_OFFSET as u64)
    }
}

/// Who moves a slot's bytes. The two never share a pool: a thread can be stuck in a CUDA call, slot in hand, until a
/// running kernel ends, and that kernel may be waiting to be fed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MovedBy {
    /// The worker itself issues copies.
    Worker,
    /// The kernel that holds a job's stream.
    Kernel,
}

#[derive(Debug)]
pub(crate) struct Pool {
    device: Device,
    moved_by: MovedBy,
    most: usize,
    state: Deferred<Mutex<State>>,
    returned: Condvar,
    bounces: scratch::Pool<Memory>,
}

#[derive(Debug, Default)]
struct State {
    free: Vec<Slot>,
    /// Slots that exist or are being made.
    made: usize,
}

/// Slots that go back to their pool when this is dropped.
#[derive(Debug)]
pub(crate) struct Lease<'a> {
    pool: &'a Pool,
    pub(crate) slots: Vec<Slot>,
}

impl Pool {
    /// Makes slots until `wanted` are free or the pool is full.
    pub(crate) fn grow(&self, wanted: usize, _: MayCallCuda) -> Result<()> {
        let mut state = self.state.lock();
        let count = wanted.saturating_sub(state.free.len()).min(self.most - state.made);
        if count == 0 {
            return Ok(());
        }
        state.made += count;
        drop(state);
        // Fewer slots are slower, but they do.
        let slots = self.new_slots(count).or_else(|_| self.new_slots(1));
        let mut state = self.state.lock();
        state.made -= count - slots.as_ref().map_or(0, Vec::len);
        self.returned.notify_all();
        slots.map(|slots| state.free.extend(slots)).or_else(|error| if state.made == 0 { Err(error) } else { Ok(()) })
    }

    fn new_slots(&self, count: usize) -> Result<Vec<Slot>> {
        let memory = Arc::new(Pinned::new(self.device, count * SLOT_STRIDE)?);
        let slot = |number| {
            let stream = (self.moved_by == MovedBy::Worker).then(|| Stream::new(self.device)).transpose()?;
            Ok(Slot {
                memory: memory.clone(),
                offset: number * SLOT_STRIDE,
                stream,
                bounce: OnceLock::new(),
                bounces: self.bounces.clone(),
            })
        };
        (0..count).map(slot).collect()
    }

    /// Takes between one slot and `wanted`. Whoever holds slots never waits for more, so this cannot deadlock.
    /// Without `cuda` it makes none. `while_waiting` is called now and then, and may end the wait.
    pub(crate) fn lease(
        &self,
        wanted: usize,
        cuda: Option<MayCallCuda>,
        while_waiting: impl Fn() -> Result<()>,
    ) -> Result<Lease<'_>> {
        loop {
            cuda.map_or(Ok(()), |cuda| self.grow(wanted, cuda))?;
            let mut state = self.state.lock();
            let (free, unmade) = (state.free.len(), self.most - state.made);
            if free > 0 {
                // Leave a quarter for other callers.
                let count = wanted.min(free).min(((free + unmade) * 3).div_ceil(4));
                return Ok(Lease { pool: self, slots: state.free.split_off(free - count) });
            }
            self.returned.wait_for(&mut state, Duration::from_millis(10));
            drop(state);
            while_waiting()?;
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.slots.iter_mut().for_each(|slot| _ = slot.bounce.take());
        self.pool.state.lock().free.append(&mut self.slots);
        self.pool.returned.notify_all();
    }
}

/// A pool for each device and mover, made on demand.
#[derive(Debug)]
pub(crate) struct Staging {
    slots: usize,
    pools: Mutex<HashMap<(Device, MovedBy), Arc<Pool>>>,
}

impl Default for Staging {
    fn default() -> Self {
        Self { slots: POOL_SLOTS, pools: Mutex::default() }
    }
}

impl Staging {
    pub(crate) fn shared() -> &'static Self {
        static SHARED: PerProcess<Staging> = PerProcess::new();
        SHARED.get()
    }

    pub(crate) fn of_bytes(bytes: u64) -> Self {
        Self { slots: (bytes / SLOT_BYTES).clamp(1, POOL_SLOTS as u64) as usize, ..Self::default() }
    }

    pub(crate) fn pool(&self, device: Device, moved_by: MovedBy) -> Arc<Pool> {
        let mut pools = self.pools.lock();
        let pool = pools.entry((device, moved_by)).or_insert_with(|| {
            let state = Deferred::new(Mutex::default());
            let most = if moved_by == MovedBy::Kernel { self.slots.min(KERNEL_SLOTS) } else { self.slots };
            Arc::new(Pool {
                device,
                moved_by,
                most,
                state,
                returned: Condvar::new(),
                bounces: scratch::Pool::default(),
            })
        });
        pool.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_that_take_turns_share_one_bounce_buffer() {
        let pool = Staging::default().pool(Device::Cpu, MovedBy::Worker);
        let bounce_of = |number: usize| {
            let lease = pool.lease(4, Some(MayCallCuda::as_caller()), || Ok(())).unwrap();
            lease.slots[number].bounce(Device::Cpu).unwrap()
        };
        assert_eq!([1, 2, 3].map(bounce_of), [bounce_of(0); 3]);
    }
}
