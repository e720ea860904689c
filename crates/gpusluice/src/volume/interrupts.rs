//! Ending a volume's waits on an interrupt, and making it usable again.
//!
//! An interrupt halts the volume as a deadline does, but is not kept as a failure. Resetting the queues waits for the
//! commands that storage still has, so it may be left to the next call.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpusluice_device::spawn_work;
use gpusluice_fork::{Condvar, Mutex};

use crate::{Device, Error, ErrorKind, Result, Stream, interrupt, interruptible};

/// How long an interrupted call goes on trying to reset the queues.
const RESET_TIME: Duration = Duration::from_millis(400);

pub(crate) fn is_interrupt(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted)
}

/// Waits for all of `device`. An interrupt ends the wait, and the kernels go on.
pub(super) fn wait_for_device(device: Device) -> Result<()> {
    // CUDA cannot be asked whether a whole device is idle, so another thread does the waiting.
    let shared = Arc::new((Mutex::new(None), Condvar::new()));
    let (theirs, (answer, arrived)) = (shared.clone(), &*shared);
    let synchronize = move || {
        *theirs.0.lock() = Some(device.synchronize());
        theirs.1.notify_all();
    };
    if !(interrupt::is_possible() && spawn_work(synchronize).is_ok()) {
        return Ok(device.synchronize()?);
    }
    let waited = interrupt::wait(|time| {
        let mut answer = answer.lock();
        arrived.wait_while_for(&mut answer, |answer| answer.is_none(), time);
        answer.take()
    })?;
    Ok(waited?)
}

/// Runs `reset`, and interrupts it after [`RESET_TIME`].
pub(super) fn briefly(reset: impl FnOnce() -> Result<()>) -> Result<()> {
    thread_local! {
        static UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    }
    UNTIL.set(Some(Instant::now() + RESET_TIME));
    interruptible(|| Some(Instant::now()) > UNTIL.get(), reset)
}

/// Waits for a stream of the library's own. On an interrupt it calls `stop`, which makes the stream's kernels end soon, and waits for that.
pub(super) fn wait_for(stream: &Stream, stop: impl FnOnce() -> Result<()>) -> Result<()> {
    match interrupt::wait_until(|| Ok(stream.is_idle()?)) {
        Err(error) if is_interrupt(&error) => {
            let stopped = stop();
            stream.synchronize()?;
            stopped.and(Err(error))
        }
        waited => waited,
    }
}
