//! How many threads serve. Those beyond the active number sleep until they are wanted again.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(super) struct Crew {
    most: usize,
    /// Zero before the start and after dismissal.
    active: AtomicUsize,
    hired: AtomicUsize,
    gone: AtomicUsize,
    cpu_nanoseconds: AtomicU64,
    /// Held to change the counts of threads. They lie outside it, since ThreadSanitizer cannot follow std's locks.
    roll: Mutex<()>,
    /// Not parking_lot's, whose sleepers are listed in a table of the process's, and would stay there in a forked child.
    changed: Condvar,
}

impl Crew {
    pub(super) fn new(most: usize) -> Self {
        Self {
            most,
            active: 0.into(),
            hired: 0.into(),
            gone: 0.into(),
            cpu_nanoseconds: 0.into(),
            roll: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    fn roll(&self) -> MutexGuard<'_, ()> {
        self.roll.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn most(&self) -> usize {
        self.most
    }

    pub(super) fn active(&self) -> usize {
        self.active.load(Relaxed)
    }

    fn hired(&self) -> usize {
        self.hired.load(Relaxed)
    }

    /// Goes from `from` active threads to `to`, unless another thread has decided first. It keeps those that `hire`
    /// could start.
    pub(super) fn resize(&self, from: usize, to: usize, hire: impl Fn(usize) -> io::Result<()>) -> io::Result<()> {
        let to = to.clamp(1, self.most);
        if to == from {
            return Ok(());
        }
        let _roll = self.roll();
        if self.active() != from {
            return Ok(());
        }
        let hired = (self.hired()..to).try_for_each(|place| hire(place).map(|()| self.hired.store(place + 1, Relaxed)));
        self.active.store(to.min(self.hired()), Relaxed);
        if to > from {
            self.changed.notify_all();
        }
        hired
    }

    /// Sleeps until the thread at `place` is wanted. False if it never will be.
    pub(super) fn wait_for_turn(&self, place: usize) -> bool {
        drop(self.changed.wait_while(self.roll(), |_| (1..=place).contains(&self.active())));
        self.active() != 0
    }

    pub(super) fn dismiss(&self) {
        let _roll = self.roll();
        self.active.store(0, Relaxed);
        self.changed.notify_all();
    }

    pub(super) fn leave(&self) {
        let _roll = self.roll();
        self.gone.fetch_add(1, Release);
        self.changed.notify_all();
    }

    pub(super) fn wait_until_gone(&self, patience: Duration) -> bool {
        let waited =
            self.changed.wait_timeout_while(self.roll(), patience, |()| self.gone.load(Acquire) < self.hired());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(super) fn add_cpu_time(&self, nanoseconds: u64) {
        self.cpu_nanoseconds.fetch_add(nanoseconds, Relaxed);
    }

    pub(super) fn cpu_nanoseconds(&self) -> u64 {
        self.cpu_nanoseconds.load(Relaxed)
    }
}
