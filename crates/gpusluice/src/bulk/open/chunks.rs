//! A file's pinned chunks, kept from call to call within the budget.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use gpusluice_device::{Deferred, Device, release_retired};
use gpusluice_fork::{Mutex, RwLock};
use gpusluice_io::Version;
use gpusluice_io::local::LocalFile;

use crate::bulk::plan::thresholds::CHUNKS_IN_FLIGHT;
use crate::memory::{Budget, MayCallCuda, PinnedPages};
use crate::record::Refusal;

/// Large enough that each registration and copy runs at full speed, and small enough that they overlap early.
const LARGEST_CHUNK: u64 = 64 << 20;
const SMALLEST_CHUNK: u64 = 64 << 10;
/// How many spans that have been read are remembered.
const MOST_SPANS: usize = 64;

pub(in crate::bulk) type Chunk = Arc<Deferred<PinnedPages>>;

/// Chunks that a job pinned when it was queued, by number, and the version that they show.
pub(in crate::bulk) type PinnedChunks = (Version, HashMap<u64, Chunk>);

#[derive(Debug)]
pub(in crate::bulk) struct Chunks {
    budget: Arc<Budget>,
    kept: Mutex<Kept>,
    /// Shared by the blocking calls that must pin. One that the others have left no room takes it alone.
    pub(in crate::bulk) turn: RwLock<()>,
}

#[derive(Debug, Default)]
struct Kept {
    /// The version that the chunks show.
    version: Option<Version>,
    /// By device and number, each with the time of its last use.
    chunks: HashMap<(Device, u64), (Chunk, u64)>,
    clock: u64,
    /// The latest long spans that have been read, which are worth pinning if they are read again.
    read: Vec<Range<u64>>,
}

impl Chunks {
    pub(in crate::bulk) fn new(limit: Option<u64>) -> Self {
        Self { budget: Budget::new(limit), kept: Mutex::default(), turn: RwLock::default() }
    }

    /// A power of two.
    pub(in crate::bulk) fn chunk_bytes(&self) -> u64 {
        1 << (self.budget.limit() / CHUNKS_IN_FLIGHT as u64).clamp(SMALLEST_CHUNK, LARGEST_CHUNK).ilog2()
    }

    /// Retires every chunk unless they show `version`.
    pub(in crate::bulk) fn refresh(&self, version: Version) {
        let mut kept = self.kept.lock();
        if kept.version.replace(version) != Some(version) {
            kept.chunks.clear();
            kept.read.clear();
        }
    }

    /// Takes note that nearly all of `span` has been read.
    pub(in crate::bulk) fn note_read(&self, mut span: Range<u64>) {
        let (read, new) = (&mut self.kept.lock().read, span.clone());
        for old in read.extract_if(.., |old| old.start <= new.end && new.start <= old.end) {
            span = span.start.min(old.start)..span.end.max(old.end);
        }
        read.drain(..read.len().saturating_sub(MOST_SPANS - 1));
        read.push(span);
    }

    pub(in crate::bulk) fn was_read(&self, span: Range<u64>) -> bool {
        self.kept.lock().read.iter().any(|old| old.start <= span.start && span.end <= old.end)
    }

    /// Retires every chunk.
    pub(in crate::bulk) fn clear(&self) {
        *self.kept.lock() = Kept::default();
    }

    /// A chunk that is pinned already. This makes no CUDA call.
    pub(in crate::bulk) fn find(&self, device: Device, number: u64, version: Version) -> Option<Chunk> {
        let kept = &mut *self.kept.lock();
        let (chunk, used) = kept.chunks.get_mut(&(device, number)).filter(|_| kept.version == Some(version))?;
        kept.clock += 1;
        *used = kept.clock;
        Some(chunk.clone())
    }

    /// Pins a chunk. With `may_wait`, idle ones are unpinned to make room, which waits for running kernels.
    pub(in crate::bulk) fn pin(
        &self,
        local: &LocalFile,
        (device, number): (Device, u64),
        version: Version,
        (may_wait, cuda): (bool, MayCallCuda),
    ) -> Result<Chunk, Refusal> {
        let may_wait = may_wait && !cuda.is_background;
        if let Some(chunk) = self.find(device, number, version) {
            return Ok(chunk);
        }
        let span = number * self.chunk_bytes()..version.len.min((number + 1) * self.chunk_bytes());
        let bytes = span.end - span.start;
        let charge = loop {
            if may_wait {
                release_retired();
            }
            match self.budget.charge(bytes) {
                Some(charge) => break charge,
                None if may_wait && self.retire_oldest_idle() => {}
                None => return Err(Refusal::over(&self.budget, bytes)),
            }
        };
        local.notice_ends_of_writes();
        let chunk = Arc::new(Deferred::new(PinnedPages::new(local.file(), span, device, charge)?));
        let mut kept = self.kept.lock();
        if version.is_settled && kept.version == Some(version) {
            let used = kept.clock;
            kept.chunks.insert((device, number), (chunk.clone(), used));
            kept.clock += 1;
        }
        Ok(chunk)
    }

    fn retire_oldest_idle(&self) -> bool {
        let chunks = &mut self.kept.lock().chunks;
        let idle = chunks.iter().filter(|(_, (chunk, _))| Arc::strong_count(chunk) == 1);
        let oldest = idle.min_by_key(|(_, (_, used))| *used).map(|(&key, _)| key);
        oldest.is_some_and(|key| chunks.remove(&key).is_some())
    }
}
