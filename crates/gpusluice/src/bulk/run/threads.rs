//! Running the workers of a call side by side.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use gpusluice_device::{Device, thread_cpu};
use gpusluice_fork::Mutex;

use crate::{Error, Result, interrupt};

/// Runs worker 0 on this thread and each of `helpers` on another, near `device`. They share their tasks, since a helper
/// may never start. A failure interrupts the others. Gives the results and the helpers' CPU time, or the first failure.
pub(in crate::bulk) fn side_by_side<T: Send>(
    helpers: impl Iterator<Item = usize>,
    device: Device,
    worker: &(impl Fn(usize) -> Result<T> + Sync),
) -> Result<(Vec<T>, Duration)> {
    // The first check starts to watch for Ctrl-C. On a busy machine the helpers could otherwise run long before it.
    interrupt::check()?;
    let (outcome, must_stop) = (Mutex::new(Ok((Vec::new(), Duration::ZERO))), AtomicBool::new(false));
    let enter = |result: Result<Option<T>>, time| {
        let mut outcome = outcome.lock();
        match (&mut *outcome, result) {
            (Ok((results, cpu)), Ok(result)) => {
                results.extend(result);
                *cpu += time;
            }
            (Ok(_), Err(error)) => *outcome = Err(error),
            (Err(_), _) => {}
        }
        must_stop.store(outcome.is_err(), Relaxed);
    };
    let work = |number| {
        let before = (number > 0).then(thread_cpu);
        let result = interrupt::stopped_by(&must_stop, || catch_unwind(AssertUnwindSafe(|| worker(number))));
        let time = before.map_or(Duration::ZERO, |before| thread_cpu() - before);
        enter(result.unwrap_or_else(|_| Err(Error::panicked())).map(Some), time);
    };
    let watch = || enter(interrupt::check().map(|()| None), Duration::ZERO);
    gpusluice_fork::side_by_side(helpers, device.numa_node().map(|node| &node.cores), &work, &watch);
    outcome.into_inner()
}

/// `call` of each of `items`, in their order, on up to `threads` threads. The error is that of the first that fails.
pub(crate) fn map_side_by_side<I: Sync, T: Send>(
    items: &[I],
    threads: usize,
    call: impl Fn(&I) -> Result<T> + Sync,
) -> Result<(Vec<T>, Duration)> {
    let (step, next) = ((items.len() / (4 * threads)).clamp(1, 64), AtomicUsize::new(0));
    let worker = |_| {
        let mut done = Vec::new();
        while let first = next.fetch_add(step, Relaxed)
            && first < items.len()
        {
            interrupt::check()?;
            let results: Result<Vec<T>> = items[first..items.len().min(first + step)].iter().map(&call).collect();
            if results.is_err() {
                // Every earlier item has been taken already, and will be finished.
                next.fetch_add(items.len(), Relaxed);
            }
            done.push((first, results));
        }
        Ok(done)
    };
    let (done, cpu) = side_by_side(1..threads.min(items.len()), Device::Cpu, &worker)?;
    let mut done: Vec<_> = done.into_iter().flatten().collect();
    done.sort_unstable_by_key(|(first, _)| *first);
    let mut all = Vec::with_capacity(items.len());
    done.into_iter().try_for_each(|(_, results)| results.map(|results| all.extend(results)))?;
    Ok((all, cpu))
}
