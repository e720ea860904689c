//! What each attached client has taken: memory, and the blocks that nobody else may write meanwhile.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use gpusluice_fork::{Condvar, Mutex};

use super::caller::Caller;
use crate::explain::refuse;
use crate::vfio::number_of;

/// How long it may take to notice that a client has gone.
const NOTICING: Duration = Duration::from_millis(500);

/// A range of the storage that the text names.
pub(super) type Hold = (String, Range<u64>);

#[derive(Debug)]
struct Entry {
    number: u64,
    pid: i32,
    user: u32,
    memory: u64,
    holds: Vec<Hold>,
    is_leaving: bool,
}

fn overlap(ours: &[Hold], theirs: &[Hold]) -> bool {
    let meet = |(a, ours): &Hold, (b, theirs): &Hold| a == b && ours.start < theirs.end && theirs.start < ours.end;
    ours.iter().any(|ours| theirs.iter().any(|theirs| meet(ours, theirs)))
}

#[derive(Debug, Default)]
pub(super) struct Claims {
    entries: Mutex<Vec<Entry>>,
    changed: Condvar,
    /// How many writers each grant's holds have had.
    writers: Mutex<HashMap<Vec<Hold>, u64>>,
}

/// Given up when it is dropped.
#[derive(Debug)]
pub(super) struct Claim<'a>(&'a Claims, u64);

impl Claims {
    /// Takes `memory` of the caller's `allowance`, and `holds`. It waits for clients whose commands are still ending.
    pub(super) fn take(&self, caller: &Caller, memory: u64, allowance: u64, holds: Vec<Hold>) -> io::Result<Claim<'_>> {
        let (started, mut entries) = (Instant::now(), self.entries.lock());
        loop {
            let own = || entries.iter().filter(|entry| entry.user == caller.user);
            let used: u64 = own().map(|entry| entry.memory).sum();
            let rival =
                entries.iter().filter(|entry| overlap(&entry.holds, &holds)).min_by_key(|entry| entry.is_leaving);
            let is_late = started.elapsed() > NOTICING;
            match rival {
                None if used.saturating_add(memory) <= allowance => break,
                None if is_late && !own().any(|entry| entry.is_leaving) => refuse!(
                    OutOfMemory,
                    "queues and staging of {memory} bytes, beside the {used} that this user has, \
                     pass the broker's limit of {allowance}"
                ),
                Some(Entry { pid, user, is_leaving: false, .. }) if is_late => {
                    refuse!(ResourceBusy, "{} of user {user} is writing it, or has it exclusively", number_of(*pid))
                }
                _ => self.changed.wait_for(&mut entries, NOTICING / 4),
            }
        }
        let number = entries.last().map_or(0, |last| last.number + 1);
        entries.push(Entry { number, pid: caller.pid, user: caller.user, memory, holds, is_leaving: false });
        Ok(Claim(self, number))
    }

    /// Counts a new client if it `writes`. Returns how many writers have ever attached to any part of `holds`.
    pub(super) fn count_writers(&self, holds: &[Hold], writes: bool) -> u64 {
        let mut writers = self.writers.lock();
        *writers.entry(holds.to_vec()).or_default() += u64::from(writes);
        writers.iter().filter(|(theirs, _)| overlap(holds, theirs)).map(|(_, count)| count).sum()
    }
}

impl Claim<'_> {
    /// From now on, others wait for it instead of being refused.
    pub(super) fn begin_to_leave(&self) {
        self.0
            .entries
            .lock()
            .iter_mut()
            .filter(|entry| entry.number == self.1)
            .for_each(|entry| entry.is_leaving = true);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.entries.lock().retain(|entry| entry.number != self.1);
        self.0.changed.notify_all();
    }
}
