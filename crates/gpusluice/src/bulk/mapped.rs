//! The `mapped` route of one request: pins each chunk, and has the device copy out of it.

use gpusluice_device::Device;
use gpusluice_provenance::reason;
use parking_lot::Mutex;

use super::board::MOST_LANES;
use super::chunks::CHUNKS_IN_FLIGHT;
use super::request::Piece;
use super::staging::CALL_SLOTS;
use super::storage::FromChunks;
use super::transfer::{Ledger, Transfer};
use super::work::Work;
use crate::inode::Version;
use crate::refusal::Refusal;
use crate::{Result, Route};

impl Transfer<'_> {
    /// Returns the pieces whose chunks could not be had.
    pub(super) fn mapped(
        self,
        pieces: Vec<Piece>,
        version: Version,
        ledger: &mut Ledger,
    ) -> Result<Option<(Refusal, Vec<Piece>)>> {
        let (chunks, device) = (&self.open.chunks, self.request.place.device());
        let work = Work::mapped(pieces, chunks.chunk_bytes());
        let refused: Mutex<Option<Refusal>> = Mutex::default();
        let chunk_at = |offset: u64| {
            let number = offset / chunks.chunk_bytes();
            let found = match self.held {
                Some((_, held)) => held.get(&number).cloned(),
                None => chunks.find(device, number, version),
            };
            match (found, refused.lock().clone()) {
                (Some(chunk), _) => return Ok(chunk),
                (None, Some(refusal)) => return Err(refusal),
                _ if self.gate.is_some() => return Err(Refusal::new(reason::PINNED_BUDGET, "its pages were unpinned")),
                _ => {}
            }
            chunks
                .pin(&self.open.file, (device, number), version, true)
                .inspect_err(|why| *refused.lock() = Some(why.clone()))
        };
        // One block cannot fill the link, nor one thread the memory bus; but the driver registers one range at a time.
        let (lanes, slots) = match (self.feeding(), device) {
            (Some(_), _) => (MOST_LANES, CALL_SLOTS),
            (None, Device::Cpu) => (self.open.threads().min(CHUNKS_IN_FLIGHT), CHUNKS_IN_FLIGHT),
            (None, _) => (1, CHUNKS_IN_FLIGHT),
        };
        let crew = self.crew(&work);
        let mut tally = self.staged(&crew, lanes, slots.min(work.tasks()), |slots, mover| {
            crew.staged(slots, &mut FromChunks { device, chunk_at }, mover)
        })?;
        let refused = tally.refused.take();
        ledger.enter(Route::Mapped, &work, tally);
        Ok(refused)
    }
}
