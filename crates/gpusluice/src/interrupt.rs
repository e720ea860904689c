//! Stopping a long call from outside, as Ctrl-C does.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpusluice_device::{Backoff, Stream};

use crate::{ErrorKind, Result};

/// The longest that a wait goes without a [`check`].
pub(crate) const INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static SHOULD_STOP: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    static FLAGS: Cell<*const Flags> = const { Cell::new(std::ptr::null()) };
}

/// The flags of the calls that this thread is a part of, innermost first.
struct Flags {
    own: *const AtomicBool,
    outer: *const Flags,
}

/// Runs `calls`. The blocking ones among them ask `should_stop` on this thread, between tasks and while they wait. Once
/// it says yes they stop their work and fail with [`ErrorKind::Interrupted`].
///
/// `should_stop` is asked often and with locks held, so it should only read a flag.
#[inline]
pub fn interruptible<T>(should_stop: fn() -> bool, calls: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0);
        }
    }
    let _outer = Restore(SHOULD_STOP.replace(Some(should_stop)));
    calls()
}

/// Runs `calls` to their end, as the tidying after an interrupt must.
pub(crate) fn shielded<T>(calls: impl FnOnce() -> T) -> T {
    interruptible(|| false, calls)
}

/// Runs `calls` as one of several threads of a call. Setting `must_stop` interrupts them too.
pub(crate) fn stopped_by<T>(must_stop: &AtomicBool, calls: impl FnOnce() -> T) -> T {
    struct Restore(*const Flags);
    impl Drop for Restore {
        fn drop(&mut self) {
            FLAGS.set(self.0);
        }
    }
    let flags = Flags { own: must_stop, outer: FLAGS.get() };
    let _outer = Restore(FLAGS.replace(&flags));
    calls()
}

/// Fails if this thread's call should stop.
#[inline]
pub(crate) fn check() -> Result<()> {
    // SAFETY: `stopped_by` links only what lives further up this thread's stack.
    let mut flags = std::iter::successors(unsafe { FLAGS.get().as_ref() }, |flags| unsafe { flags.outer.as_ref() });
    // SAFETY: as above.
    if flags.any(|flags| unsafe { &*flags.own }.load(Relaxed))
        || SHOULD_STOP.get().is_some_and(|should_stop| should_stop())
    {
        return Err(ErrorKind::Interrupted.into());
    }
    Ok(())
}

/// Whether anything can stop this thread's call.
pub(crate) fn is_possible() -> bool {
    SHOULD_STOP.get().is_some()
}

/// Waits until `wait_for`, which is given the longest time to wait, has an answer.
pub(crate) fn wait<T>(mut wait_for: impl FnMut(Duration) -> Option<T>) -> Result<T> {
    let mut time = Duration::ZERO;
    loop {
        if let Some(answer) = wait_for(time) {
            return Ok(answer);
        }
        check()?;
        time = INTERVAL;
    }
}

/// Waits for the work that is on `stream` now. An interrupt ends the wait, and that work goes on.
pub(crate) fn wait_for_stream(stream: &Stream) -> Result<()> {
    if stream.is_idle()? {
        return Ok(());
    }
    let end = stream.mark()?;
    wait_until(|| Ok(end.is_done()?))
}

/// Polls `is_done`, which asks a device.
pub(crate) fn wait_until(is_done: impl Fn() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    Backoff::until(|| {
        // Most waits are for a kernel or two, and should not pay for watching a signal.
        if started.elapsed() > Duration::from_millis(1) {
            check()?;
        }
        is_done()
    })
}
