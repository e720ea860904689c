//! Timing a run, and how many runs make a figure.

use std::time::{Duration, Instant};

use gpusluice::device::process_cpu;
use gpusluice::{File, Receipt, Result};

const USUAL_RUNS: usize = 5;
const FEWEST_RUNS: usize = 3;
/// Once a figure has taken this long, [`FEWEST_RUNS`] are enough.
const PATIENCE: Duration = Duration::from_millis(1200);

/// The results of `runs` runs; of one at least.
pub(crate) fn repeat<T, E>(
    runs: Option<u32>,
    mut run: impl FnMut() -> std::result::Result<T, E>,
) -> std::result::Result<Vec<T>, E> {
    let (start, mut results) = (Instant::now(), Vec::new());
    loop {
        results.push(run()?);
        let usual = if start.elapsed() > PATIENCE { FEWEST_RUNS } else { USUAL_RUNS };
        if results.len() >= runs.map_or(usual, |runs| runs as usize) {
            return Ok(results);
        }
    }
}

/// The middle one of one or more values; the upper of two.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One run of one route.
pub(crate) struct Sample {
    /// From the opening of the file until the bytes are where they belong.
    pub(crate) seconds: f64,
    /// The whole process's, over the same span and the closing too.
    pub(crate) cpu_seconds: f64,
    pub(crate) requests: u64,
    /// The share of the file that was in the page cache beforehand.
    pub(crate) resident: Option<f64>,
    pub(crate) receipt: Receipt,
}

impl Sample {
    /// Times `work`. If it hands a file back, closing that counts as CPU time only.
    pub(crate) fn of(requests: u64, work: impl FnOnce() -> Result<(Receipt, Option<File>)>) -> Result<Self> {
        let (cpu, start) = (process_cpu(), Instant::now());
        let (receipt, file) = work()?;
        let seconds = start.elapsed().as_secs_f64();
        file.map_or(Ok(()), |file| file.close())?;
        Ok(Self { seconds, cpu_seconds: (process_cpu() - cpu).as_secs_f64(), requests, resident: None, receipt })
    }
}
