//! io_uring, to keep many of one thread's operations in flight.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use gpusluice_fork::Process;
use io_uring::{IoUring, Probe, opcode, squeue};

use super::is_fuse;
use super::registered::Registered;

thread_local! {
    /// The thread's last ring, kept for its next call: making one takes longer than a short read from a fast drive.
    static SPARE: Cell<Option<(Process, IoUring)>> = const { Cell::new(None) };
}

/// Something that a [`Ring`] carries out.
pub(super) trait RingOperation {
    /// What is left of it, as one entry.
    fn entry(&mut self, registered: &Registered) -> squeue::Entry;
}

/// Operations in flight, and those that wait for room.
pub(super) struct Ring<T> {
    ring: ManuallyDrop<IoUring>,
    /// By the number that the kernel echoes.
    in_flight: Vec<Option<T>>,
    vacant: Vec<usize>,
    waiting: VecDeque<T>,
    /// Those that wait for room, and those that have been given a place since the last turn.
    unsubmitted: usize,
    registered: Registered,
    process: Process,
}

impl<T: RingOperation> Ring<T> {
    /// A ring with room for `depth` operations, or the reason why there is none.
    pub(super) fn new(depth: usize) -> io::Result<Self> {
        let (in_flight, vacant) = (0..depth).map(|place| (None, place)).unzip();
        // A seccomp filter may have come since, so submitting nothing shows whether the ring still works.
        let fits = |(process, ring): &(Process, IoUring)| {
            process.is_current()
                && ring.params().sq_entries() as usize == depth.next_power_of_two()
                && ring.submit().is_ok()
        };
        let spare = SPARE.try_with(Cell::take).ok().flatten().filter(fits);
        let ring = ManuallyDrop::new(spare.map_or_else(|| ring(depth as u32), |(_, ring)| Ok(ring))?);
        Ok(Self {
            ring,
            in_flight,
            vacant,
            waiting: VecDeque::new(),
            unsubmitted: 0,
            registered: Registered::default(),
            process: Process::current(),
        })
    }

    /// Makes operations on `files` and `memory` cheaper.
    ///
    /// # Safety
    /// The files stay open, and the same pages stay at `memory`, until the ring is dropped.
    pub(super) unsafe fn registering(mut self, files: &[&File], memory: Range<usize>) -> Self {
        // SAFETY: the caller's promise.
        self.registered = unsafe { Registered::with(&self.ring, files, memory) };
        self
    }

    /// Adds an operation, which the next [`Ring::turn`] submits.
    ///
    /// # Safety
    /// What its entry refers to is valid until it has ended, and the ring is not dropped before that.
    #[inline]
    pub(super) unsafe fn push(&mut self, operation: T) {
        match self.vacant.pop_if(|_| self.waiting.is_empty()) {
            Some(place) => self.queue(place, operation),
            None => self.waiting.push_back(operation),
        }
        self.unsubmitted += 1;
    }

    #[inline]
    fn queue(&mut self, place: usize, operation: T) {
        let entry = self.in_flight[place].insert(operation).entry(&self.registered).user_data(place as u64);
        // SAFETY: the promise made to `push`. The operation stays in `in_flight` until its completion.
        unsafe { self.ring.submission().push(&entry) }.expect("the ring has an entry for each place");
    }

    /// How many operations have not been submitted.
    pub(super) fn waiting(&self) -> usize {
        self.unsubmitted
    }

    /// Whether any operation waits for room.
    pub(super) fn is_full(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Submits what fits, waits up to `patience` for `wanted` operations to end, and gives each that has to `ended`,
    /// with the bytes that it moved.
    pub(super) fn turn(&mut self, wanted: usize, patience: Duration, mut ended: impl FnMut(&mut T, io::Result<usize>)) {
        let taken = self.take_ended(&mut ended);
        while let Some(&place) = self.vacant.last()
            && let Some(operation) = self.waiting.pop_front()
        {
            self.vacant.pop();
            self.queue(place, operation);
        }
        self.unsubmitted = self.waiting.len();
        let wanted = wanted.saturating_sub(taken).min(self.in_flight.len() - self.vacant.len());
        let waits_in_kernel = if patience == Duration::MAX { wanted } else { 0 };
        let has_work = {
            let queue = self.ring.submission();
            !queue.is_empty() || queue.taskrun()
        };
        if (waits_in_kernel > 0 || has_work) && self.ring.submit_and_wait(waits_in_kernel).is_err() {
            // The ring has worked before, so this is a signal or a passing shortage. The entries go with the next turn.
            std::thread::sleep(patience.min(Duration::from_micros(100)));
        } else if wanted > waits_in_kernel && !patience.is_zero() {
            let mut watched = libc::pollfd { fd: self.ring.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            let timeout = libc::timespec { tv_sec: patience.as_secs() as _, tv_nsec: patience.subsec_nanos().into() };
            // SAFETY: the pointers are to locals. However the wait ends, the ring is looked at next.
            unsafe { libc::ppoll(&mut watched, 1, &timeout, std::ptr::null()) };
        }
        self.take_ended(&mut ended);
    }

    fn take_ended(&mut self, ended: &mut impl FnMut(&mut T, io::Result<usize>)) -> usize {
        let before = self.vacant.len();
        for entry in self.ring.completion() {
            let (place, result) = (entry.user_data() as usize, entry.result());
            // An operation is large, and moving it would take longer than ending it.
            if let Some(operation) = &mut self.in_flight[place] {
                ended(operation, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)));
                self.in_flight[place] = None;
                self.vacant.push(place);
            }
        }
        self.vacant.len() - before
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let ring = unsafe { ManuallyDrop::take(&mut self.ring) };
        let is_idle = self.vacant.len() == self.in_flight.len();
        if is_idle && self.process.is_current() && self.registered.release(&ring).is_ok() {
            _ = SPARE.try_with(|spare| spare.set(Some((self.process, ring))));
        }
    }
}

/// Fails for a file that a ring must not read. Under FUSE, Linux can report a short read as whole to io_uring.
pub(super) fn require_fit_for_ring(file: &File) -> io::Result<()> {
    if is_fuse(file) {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "io_uring can hide a short read under FUSE"));
    }
    Ok(())
}

/// A ring of `depth` entries that is known to take reads and writes, or the reason why there is none.
pub fn ring(depth: u32) -> io::Result<IoUring> {
    // Completions then wait for the thread's next system call, and do not interrupt it. Linux before 5.19 refuses that.
    let quiet = IoUring::builder().setup_coop_taskrun().setup_taskrun_flag().build(depth);
    let mut ring = quiet.or_else(|_| IoUring::new(depth))?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    if !(probe.is_supported(opcode::Read::CODE) && probe.is_supported(opcode::Write::CODE)) {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "this kernel's io_uring cannot read and write"));
    }
    // A sandbox may allow a ring to be made and still forbid its use.
    // SAFETY: a no-op refers to no memory.
    unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
    while ring.completion().next().is_none() {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    Ok(ring)
}
