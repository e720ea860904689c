//! The `mapped` route: pins each chunk, and has the device copy out of it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use gpusluice_device::Device;
use gpusluice_fork::Mutex;
use gpusluice_io::Version;
use gpusluice_io::local::LocalFile;
use gpusluice_provenance::reason;

use crate::bulk::open::{Chunk, OpenFile, PinnedChunks};
use crate::bulk::part::Part;
use crate::bulk::plan::Work;
use crate::bulk::run::{Call, InFlight, Refused, Stage, Workers};
use crate::memory::{MayCallCuda, Piece};
use crate::record::{Recording, Refusal};
use crate::{Result, Route, RouteRequest, interrupt};

/// The version that is read, and what a job has pinned of it in advance.
type Pins<'a> = (Version, Option<&'a PinnedChunks>);

/// Gives the pieces whose chunks could not be had.
pub(super) fn read<'a>(
    call: Call,
    local: &LocalFile,
    pins: Pins,
    pieces: Cow<'a, [Piece]>,
    work_of: impl Fn(Cow<'a, [Piece]>) -> Work<'a>,
    recording: &mut Recording,
) -> Result<Option<Refused>> {
    let mut attempt = |pieces| pin_and_copy(call, local, pins, &work_of(pieces), recording);
    // `auto` has another route to go on with, and a job pins nothing.
    if call.open.options.settings.route != RouteRequest::Mapped || call.context.cuda().is_none() {
        return attempt(pieces);
    }
    let beside_others = call.open.chunks.turn.read();
    match attempt(pieces)? {
        Some((refusal, rest)) if refusal.reason == reason::PINNED_BUDGET => {
            drop(beside_others);
            let _alone = call.open.chunks.turn.write();
            attempt(rest.into())
        }
        refused => Ok(refused),
    }
}

fn pin_and_copy(
    call: Call,
    local: &LocalFile,
    (version, pinned): Pins,
    work: &Work,
    recording: &mut Recording,
) -> Result<Option<Refused>> {
    let (chunks, device) = (&call.open.chunks, call.part.place.device());
    let refused: Mutex<Option<Refusal>> = Mutex::default();
    let chunk_at = |offset: u64| {
        let number = offset / chunks.chunk_bytes();
        let found =
            pinned.map_or_else(|| chunks.find(device, number, version), |(_, pinned)| pinned.get(&number).cloned());
        let earlier_refusal = refused.lock().clone();
        match (found, earlier_refusal, call.context.cuda()) {
            (Some(chunk), ..) => Ok(chunk),
            (None, Some(refusal), _) => Err(refusal),
            (None, None, None) => Err(Refusal::new(reason::PINNED_BUDGET, "its pages were unpinned")),
            (None, None, Some(cuda)) => chunks
                .pin(local, (device, number), version, (true, cuda))
                .inspect_err(|why| *refused.lock() = Some(why.clone())),
        }
    };
    let tally = Workers::new(call, work).staged(|_, pass| pass(&mut FromChunks { device, chunk_at }))?;
    Ok(tally.enter(Route::Mapped, work, recording))
}

/// The storage stage that gives each task the pinned chunk which holds it.
struct FromChunks<F> {
    device: Device,
    chunk_at: F,
}

impl<F: FnMut(u64) -> std::result::Result<Chunk, Refusal>> Stage for FromChunks<F> {
    fn start(&mut self, flight: &mut InFlight) -> Result<Option<Refusal>> {
        let chunk = match (self.chunk_at)(flight.task.pieces[0].file) {
            Ok(chunk) => flight.chunk.insert(chunk),
            Err(refusal) => return Ok(Some(refusal)),
        };
        if self.device == Device::Cpu {
            chunk.mapping().arm();
        }
        Ok(None)
    }
}

/// A job's workers cannot register memory, so a job that must take `mapped` has it all done beforehand.
pub(in crate::bulk) fn pin_all(open: &OpenFile, part: &Part, cuda: MayCallCuda) -> Result<PinnedChunks> {
    let (version, chunk) = (open.version()?, open.chunks.chunk_bytes());
    part.require_inside(version.len)?;
    let mut pinned = HashMap::new();
    for number in part.pieces.iter().flat_map(|piece| piece.cut(chunk)).map(|piece| piece.file / chunk) {
        if let Entry::Vacant(entry) = pinned.entry(number) {
            interrupt::check()?;
            let pin = |local: &LocalFile| open.chunks.pin(local, (part.place.device(), number), version, (false, cuda));
            entry.insert(open.local().and_then(pin).map_err(|refusal| refusal.into_error(RouteRequest::Mapped))?);
        }
    }
    Ok((version, pinned))
}
