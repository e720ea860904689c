//! Device memory that gathers work in, kept from call to call because freeing it would wait for running kernels.

use std::any::Any;

use gpusluice_device::{Deferred, Event, Memory, Stream};
use parking_lot::Mutex;

use crate::Result;

#[derive(Debug)]
pub(super) struct Scratch {
    pub(super) memory: Deferred<Memory>,
    /// Follows its last use.
    used: Event,
    stream: usize,
}

type Kept = Box<dyn Any + Send>;

#[derive(Debug, Default)]
pub(super) struct Scratches {
    spare: Mutex<Vec<Scratch>>,
    /// What queued work still needs, and the event that follows that work. A graph has none: it may run at any time.
    lent: Mutex<Vec<(Option<Event>, Kept)>>,
}

impl Scratches {
    /// At least `bytes`, which work queued on `stream` from now on has to itself.
    pub(super) fn take(&self, stream: &Stream, bytes: usize) -> Result<Scratch> {
        if !stream.is_capturing()? {
            self.lent.lock().retain(|(after, _)| after.as_ref().is_none_or(|event| !event.is_done().unwrap_or(true)));
            let mut spare = self.spare.lock();
            let is_idle = |scratch: &Scratch| scratch.used.is_done().unwrap_or(false);
            let suits = |scratch: &Scratch| {
                scratch.memory.len() >= bytes && (scratch.stream == stream.as_raw() || is_idle(scratch))
            };
            if let Some(index) = spare.iter().position(suits) {
                let scratch = spare.swap_remove(index);
                // One handle can name several streams: each thread's default one.
                stream.wait_for(&scratch.used)?;
                return Ok(scratch);
            }
            spare.retain(|scratch| !is_idle(scratch));
        }
        // Rounded up, so that batches of varying size settle on one allocation.
        let memory = Memory::new(stream.device(), bytes.next_multiple_of(bytes.next_power_of_two().div_ceil(4)))?;
        Ok(Scratch { memory: Deferred::new(memory), used: Event::new(stream.device())?, stream: 0 })
    }

    /// Takes `scratch` back, and keeps `needed` until the work queued on `stream` has ended.
    pub(super) fn give_back(&self, stream: &Stream, scratch: Scratch, needed: Option<Kept>) -> Result<()> {
        if stream.is_capturing()? {
            self.lent.lock().push((None, Box::new((scratch, needed))));
            return Ok(());
        }
        if let Some(needed) = needed {
            let after = stream.mark()?;
            self.lent.lock().push((Some(after), needed));
        }
        stream.record(&scratch.used)?;
        self.spare.lock().push(Scratch { stream: stream.as_raw(), ..scratch });
        Ok(())
    }

    /// Lets go of what queued work needed. The device must be idle.
    pub(super) fn settle(&self) {
        self.lent.lock().retain(|(after, _)| after.as_ref().is_none_or(|event| !event.is_done().unwrap_or(true)));
    }
}
