//! What a [`File`] offers to the front ends that stand in for libcufile and KvikIO. It may change in any release.

use std::ops::Range;

use gpusluice_device::{Device, Stream};
use gpusluice_io::local::link_to;
use gpusluice_provenance::reason;

use super::file::File;
use super::job::{Deferred, DeferredCall, Job, Owned};
use super::open::Seen;
use super::options::FileOptions;
use super::part::Part;
use super::plan::thresholds::RESIDENT_ENOUGH;
use super::plan::{Facts, all_by_cufile};
use crate::memory::{Direction, MayCallCuda, Piece};
use crate::record::Refusal;
use crate::{Buffer, Location, Place, Result, RouteRequest};

#[doc(hidden)]
impl FileOptions {
    /// Opens what `file` has open, even if it has no name any more.
    pub fn open_again(&self, file: &std::fs::File) -> Result<File> {
        let link = link_to(file);
        self.open_as(&Location::Path(link.clone()), &link.read_link().unwrap_or(link))
    }
}

#[doc(hidden)]
impl File {
    /// Keeps `auto` from handing anything to libcufile.
    pub fn avoid_cufile(&self) {
        if let Ok(open) = self.with_open(Ok) {
            [Direction::Read, Direction::Write].into_iter().for_each(|way| open.cufile.note(way, Seen::Unfit));
        }
    }

    /// Pins the resident chunks of `bytes`, so that short reads take `mapped` too. It waits for no kernel, and leaves
    /// alone what it cannot pin.
    pub fn pin(&self, bytes: Range<u64>, device: Device) {
        let Ok((version, open)) = self.with_open(|open| Ok((open.version()?, open))) else { return };
        let (facts, chunk) = (open.facts(Some(device), Some(version)), open.chunks.chunk_bytes());
        let Some(local) = open.source.local().filter(|_| facts.may_pin() && version.is_settled) else { return };
        (bytes.start / chunk..bytes.end.min(version.len).div_ceil(chunk))
            .filter(|&number| !facts.is_pinned(number))
            .filter(|&number| facts.share(facts.span_of(number)).is_some_and(|it| it.resident >= RESIDENT_ENOUGH))
            .for_each(|number| {
                _ = open.chunks.pin(local, (device, number), version, (false, MayCallCuda::as_caller()))
            });
    }

    /// Queues a read that names its bytes only when `stream` reaches it, and stops at the end of the file. They lie in
    /// `place`, and there are about `most` of them. The file's blocking calls do not wait for it.
    pub fn read_deferred(&self, call: impl DeferredCall, place: Place, most: u64, stream: &Stream) -> Result<Job> {
        self.deferred(Direction::Read, Deferred::new(call), place, most, stream)
    }

    /// The same for a write.
    pub fn write_deferred(&self, call: impl DeferredCall, place: Place, most: u64, stream: &Stream) -> Result<Job> {
        self.deferred(Direction::Write, Deferred::new(call), place, most, stream)
    }

    fn deferred(&self, direction: Direction, call: Deferred, place: Place, most: u64, stream: &Stream) -> Result<Job> {
        let outline = self.with_open(|open| {
            let facts = open.facts(Some(place.device()), None);
            if facts.route() == RouteRequest::Mapped || all_by_cufile(&facts, place) {
                let detail = "it needs to know a stream-ordered call's bytes when the call is made; use auto";
                return Err(Refusal::new(reason::UNSUPPORTED_ROUTE, detail).into_error(facts.route()));
            }
            // SAFETY: it has no bytes.
            let mut outline = Part::new(direction, &unsafe { Buffer::from_raw(0, 0, place, true) }, &[])?;
            outline.pieces.push(Piece { file: 0, memory: 0, len: most.clamp(1, 1 << 40) });
            Ok(outline)
        })?;
        self.queue(outline, Owned::Deferred(call), stream)
    }
}
