//! The extent, and one thread's channel to it.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::regions::{Presence, Regions};
use super::stores::Stores;
use crate::local::transfer::Transfer;
use crate::local::{Direct, LocalFile, Ring, page_bytes, prefetch, require_fit_for_ring};
use crate::{Channel, Opcode, Origin, Reply, Request, Source, Version};

/// Requests that one thread has at the drive. Beyond the block layer's own depth, io_uring would start threads.
const DEPTH: usize = 128;
/// Fewer requests than this wait for more, until the next `collect`.
const BATCH: usize = DEPTH / 2;
/// How often a thread puts the SIGBUS guard back in front of handlers that the program has installed since.
const REARM: Duration = Duration::from_millis(1);

/// Whether requests go through the page cache or around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    /// Reads of what is resident, and writes, use the page cache. Other reads use O_DIRECT where the file allows it.
    Auto,
    /// Everything uses the page cache.
    Buffered,
    /// Everything uses O_DIRECT, but for writes that are not aligned for it.
    Direct,
}

/// A range of a local file, which may start and end anywhere. Offsets count from its start, and nothing outside it is
/// ever read into a payload or written.
#[derive(Debug)]
pub struct Extent {
    source: Arc<dyn Source>,
    range: Range<u64>,
    mode: IoMode,
    direct: io::Result<Direct>,
    regions: Regions,
    stores: Stores,
    no_direct: OnceLock<String>,
    no_ring: OnceLock<String>,
}

impl Extent {
    /// `range` of `source`. It fails unless that is a local file, and for [`IoMode::Direct`] one that allows O_DIRECT.
    pub fn new(source: Arc<dyn Source>, range: Range<u64>, mode: IoMode, is_writable: bool) -> io::Result<Self> {
        let local = source.local().ok_or_else(|| io::Error::other("it is not a local file"))?;
        let direct = match Direct::open(local.file(), is_writable && mode == IoMode::Direct) {
            Err(error) if mode == IoMode::Direct => return Err(error),
            opened => opened,
        };
        let (regions, stores) = (Regions::new(local, range.clone()), Stores::new(local.file(), &range));
        Ok(Self { source, range, mode, direct, regions, stores, no_direct: OnceLock::new(), no_ring: OnceLock::new() })
    }

    /// One channel to several extents, with one ring for all. `place_of` gives a request's extent from its tag.
    pub fn joint_channel(extents: Vec<&Self>, place_of: fn(u64) -> usize) -> Box<dyn Channel + '_> {
        let extents = extents.into_iter().map(|it| (it, it.source.local().expect("`new` has checked it"))).collect();
        Box::new(ExtentChannel {
            extents,
            place_of,
            ring: None,
            memory: None,
            copies: Vec::new(),
            stores: (0, Vec::new()),
            armed: None,
        })
    }

    /// Why reads that were not resident went through the page cache, if any have.
    pub fn why_no_direct(&self) -> Option<&str> {
        self.no_direct.get().map(String::as_str)
    }

    /// Why a thread had only one request at the drive at a time, if one did.
    pub fn why_no_ring(&self) -> Option<&str> {
        self.no_ring.get().map(String::as_str)
    }

    /// The path for `range` of the file, and the descriptor if it is O_DIRECT.
    fn choose(&self, file: &LocalFile, opcode: Opcode, range: &Range<u64>, second: u32) -> (Origin, Option<&Direct>) {
        match (opcode, self.mode, &self.direct) {
            (Opcode::Read, IoMode::Direct, Ok(direct)) => (Origin::Direct, Some(direct)),
            (Opcode::Write, IoMode::Direct, Ok(direct)) if self.can_write_directly(direct, range) => {
                (Origin::Direct, Some(direct))
            }
            (Opcode::Write | Opcode::Flush, ..) => (Origin::Buffered, None),
            (Opcode::Read, mode, direct) => match (self.regions.presence(file, range, second), mode, direct) {
                (Presence::Resident, ..) => (Origin::Resident, None),
                (Presence::Absent, IoMode::Auto, Ok(direct)) => (Origin::Direct, Some(direct)),
                (Presence::Absent, IoMode::Auto, Err(error)) => {
                    self.no_direct.get_or_init(|| error.to_string());
                    (Origin::Buffered, None)
                }
                _ => (Origin::Buffered, None),
            },
        }
    }

    /// Serves a request that a mapping could not, with plain system calls.
    ///
    /// # Safety
    /// Its memory is valid.
    unsafe fn run_plainly(&self, file: &LocalFile, request: Request) -> Reply {
        // SAFETY: the caller's promise.
        unsafe { Transfer::new(request, Origin::Buffered, file.file(), self.range.start, 1) }.run()
    }

    /// A page that is written both ways can lose the direct write, so the extent's partial pages are always buffered.
    fn can_write_directly(&self, direct: &Direct, range: &Range<u64>) -> bool {
        let (extent, page) = (&self.range, page_bytes());
        extent.start.is_multiple_of(page)
            && range.end <= extent.end - extent.end % page
            && (range.start | range.end).is_multiple_of(direct.block())
    }
}

impl Source for Extent {
    fn version(&self) -> io::Result<Version> {
        let whole = self.source.version()?;
        Ok(Version { len: whole.len.min(self.range.end).saturating_sub(self.range.start), ..whole })
    }

    fn channel(&self, _at: Version) -> io::Result<Box<dyn Channel + '_>> {
        Ok(Self::joint_channel(vec![self], |_| 0))
    }
}

struct ExtentChannel<'a> {
    extents: Vec<(&'a Extent, &'a LocalFile)>,
    place_of: fn(u64) -> usize,
    /// Made when first needed. The inner None means that io_uring cannot be used.
    ring: Option<Option<Ring<Transfer<'a>>>>,
    /// Where the payloads lie, if it has been told.
    memory: Option<Range<usize>>,
    /// Reads of resident bytes, with their extents and addresses. They are prefetched together, and then copied.
    copies: Vec<(Request, usize, *const u8)>,
    /// Writes that go through the mapping of one extent, all in one call.
    stores: (usize, Vec<Request>),
    armed: Option<Instant>,
}

impl ExtentChannel<'_> {
    /// # Safety
    /// As for [`Channel::start`].
    unsafe fn route(&mut self, mut request: Request, second: u32, replies: &mut Vec<Reply>) {
        let (place, opcode) = ((self.place_of)(request.tag), request.opcode);
        let (extent, local) = self.extents[place];
        let len = extent.range.end - extent.range.start;
        if request.offset.saturating_add(request.needed as u64) > len {
            return replies.push(request.reply(Err(io::ErrorKind::UnexpectedEof.into())));
        } else if request.needed == 0 && opcode != Opcode::Flush {
            return replies.push(request.reply(Ok(Origin::Buffered)));
        }
        // SAFETY: the caller's promise.
        unsafe { request.cut_at(len) };
        let start = extent.range.start + request.offset;
        let range = start..start + request.needed as u64;
        let (origin, direct) = extent.choose(local, opcode, &range, second);
        let may_store = opcode == Opcode::Write && extent.mode != IoMode::Direct && extent.stores.takes(&request);
        if may_store && extent.regions.count_write(local, &range, second) {
            if self.stores.0 != place {
                self.store(replies);
            }
            self.stores.0 = place;
            return self.stores.1.push(request);
        }
        if let Some(from) = extent.regions.address_of(start).filter(|_| origin == Origin::Resident) {
            prefetch(from, request.needed);
            return self.copies.push((request, place, from));
        }
        if opcode != Opcode::Flush && origin == Origin::Buffered {
            extent.regions.note_arrival(start);
        }
        let (descriptor, alignment) = direct.map_or((local.file(), 1), |direct| (direct.file(), direct.block()));
        // SAFETY: the caller's promise.
        let mut transfer = unsafe { Transfer::new(request, origin, descriptor, extent.range.start, alignment) };
        // These end in the page cache, and io_uring would only hand them to another thread.
        if origin == Origin::Resident || (opcode, origin) == (Opcode::Write, Origin::Buffered) {
            return replies.push(transfer.run());
        }
        let fit = || self.extents.iter().try_for_each(|(_, local)| require_fit_for_ring(local.file()));
        let register = |ring: Ring<_>| {
            let Some(memory) = self.memory.clone() else { return ring };
            let files = self.extents.iter().flat_map(|(extent, _)| extent.direct.iter().map(Direct::file));
            // SAFETY: the extents outlive the channel, and `expect_memory` has had the same promise.
            unsafe { ring.registering(&files.collect::<Vec<_>>(), memory) }
        };
        let open = || fit().and_then(|()| Ring::new(DEPTH)).map(register);
        match self.ring.get_or_insert_with(|| open().map_err(|error| extent.no_ring.set(error.to_string())).ok()) {
            // SAFETY: the caller's promise.
            Some(ring) => unsafe { ring.push(transfer) },
            None => replies.push(transfer.run()),
        }
    }

    fn store(&mut self, replies: &mut Vec<Reply>) {
        let ((extent, local), requests) = (self.extents[self.stores.0], &mut self.stores.1);
        if requests.is_empty() {
            return;
        }
        // SAFETY: they have had no reply.
        let stored = unsafe { extent.stores.write(local.file(), extent.range.start, requests) };
        replies.extend(requests.drain(..stored).map(|request| request.reply(Ok(Origin::Buffered))));
        // A plain write will either succeed or say what is wrong.
        // SAFETY: as above.
        replies.extend(requests.drain(..).map(|request| unsafe { extent.run_plainly(local, request) }));
    }

    fn copy(&mut self, now: Instant, replies: &mut Vec<Reply>) {
        let must_arm = !self.copies.is_empty() && self.armed.is_none_or(|armed| now - armed > REARM);
        if let Some(mapping) = self.extents.iter().filter(|_| must_arm).find_map(|(extent, _)| extent.regions.mapping())
        {
            mapping.arm();
            self.armed = Some(now);
        }
        for (request, place, from) in self.copies.drain(..) {
            let (extent, local) = self.extents[place];
            // SAFETY: inside the mapping, which is guarded, and the request has had no reply.
            unsafe { request.payload.fill(from, request.needed) };
            replies.push(if extent.regions.mapping().is_some() {
                request.reply(Ok(Origin::Resident))
            } else {
                // The copy may have read zeros. A read will either succeed or say what is wrong.
                // SAFETY: as above.
                unsafe { extent.run_plainly(local, request) }
            });
        }
    }
}

impl Channel for ExtentChannel<'_> {
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        static EPOCH: OnceLock<Instant> = OnceLock::new();
        let now = Instant::now();
        let second = now.duration_since(*EPOCH.get_or_init(|| now)).as_secs() as u32;
        // SAFETY: the caller's promise.
        requests.drain(..).for_each(|request| unsafe { self.route(request, second, replies) });
        // The drive starts on what is waiting before the copies are made. With no copies, a few requests wait for more.
        let waiting = self.ring.iter().flatten().map(Ring::waiting).sum::<usize>();
        if waiting >= if self.copies.is_empty() { BATCH } else { 1 } {
            self.collect(0, Duration::ZERO, replies);
        }
        self.copy(now, replies);
        self.store(replies);
    }

    fn collect(&mut self, wanted: usize, patience: Duration, replies: &mut Vec<Reply>) {
        if let Some(Some(ring)) = &mut self.ring {
            ring.turn(wanted, patience, |transfer, moved| replies.push(transfer.after_ring(moved)));
        }
    }

    unsafe fn expect_memory(&mut self, addresses: Range<usize>) {
        self.memory = Some(addresses);
    }

    fn is_full(&self) -> bool {
        matches!(&self.ring, Some(Some(ring)) if ring.is_full())
    }
}
