//! A remote object as a source. Requests that lie close together share one GET, whose body goes straight to their memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{fmt, io};

use gpusluice_io::remote::Traffic;
use gpusluice_io::{Channel, Geometry, Opcode, Origin, Reply, Request, Source, Version};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::connection::Tally;
use crate::failure::{Failure, Result};
use crate::object::Object;
use crate::runtime::{WAIT_STEP, runtime};
use crate::stretches::Stretches;

/// A connection receives this much in about a millisecond, and a further request takes tens of them.
const WIDEST_GAP: u64 = 64 << 10;
/// Longer ones would leave a few connections with all the work.
const LONGEST_GET: u64 = 2 << 20;

pub(crate) struct RemoteSource {
    object: Arc<Object>,
    should_stop: fn() -> bool,
    stretches: Stretches,
}

impl RemoteSource {
    pub(crate) fn new(object: Arc<Object>, should_stop: fn() -> bool) -> Self {
        Self { object, should_stop, stretches: Stretches::new(&[]) }
    }
}

impl fmt::Debug for RemoteSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteSource").field(&self.object.identity).finish()
    }
}

impl Source for RemoteSource {
    fn require_current(&self) -> io::Result<()> {
        let object = self.object.clone();
        Ok(crate::runtime::run(self.should_stop, async move { object.require_current().await })?)
    }

    /// It is the version that was opened. Once there is another, reads fail.
    fn version(&self) -> io::Result<Version> {
        let identity = &self.object.identity;
        Ok(Version::new(identity.len, BuildHasherDefault::<DefaultHasher>::default().hash_one(identity).into()))
    }

    fn geometry(&self) -> Geometry {
        let has_stretches = self.object.allows_long_gets;
        Geometry { request_bytes: LONGEST_GET, depth: 128, channels: 8, has_stretches, is_remote: true }
    }

    fn for_stretches(&self, stretches: &[Range<u64>]) -> Option<Box<dyn Source>> {
        Some(Box::new(Self { object: self.object.clone(), stretches: Stretches::new(stretches), ..*self }))
    }

    fn channel(&self, _: Version) -> io::Result<Box<dyn Channel + '_>> {
        let ((sender, replies), tally) = (channel(), Tally::part_of(&self.object.tally).into());
        Ok(Box::new(Gets { source: self, runtime: runtime()?, tally, tasks: JoinSet::new(), sender, replies }))
    }

    fn traffic(&self) -> Traffic {
        self.object.tally.get()
    }
}

struct Gets<'a> {
    source: &'a RemoteSource,
    runtime: &'static Runtime,
    tally: Arc<Tally>,
    tasks: JoinSet<()>,
    sender: Sender<Vec<Reply>>,
    replies: Receiver<Vec<Reply>>,
}

/// The requests of one GET, in order and apart. They are answered when it is dropped, however that comes about.
struct Group {
    requests: Vec<Request>,
    outcome: Result<()>,
    sender: Sender<Vec<Reply>>,
}

impl Drop for Group {
    fn drop(&mut self) {
        let reply = |request: Request| request.reply(self.outcome.clone().map(|()| Origin::Direct).map_err(Into::into));
        _ = self.sender.send(self.requests.drain(..).map(reply).collect());
    }
}

/// Copies what `requests` want of the `bytes` at `offset`.
///
/// # Safety
/// Their memory is valid.
unsafe fn deliver(requests: &[Request], offset: u64, bytes: &[u8]) {
    let end = offset + bytes.len() as u64;
    let first = requests.partition_point(|request| request.range().end <= offset);
    for request in requests[first..].iter().take_while(|request| request.offset < end) {
        let mut start = request.offset;
        for (memory, len) in request.payload.spans() {
            let (from, to) = (start.max(offset), (start + len as u64).min(end));
            if from < to {
                let part = &bytes[(from - offset) as usize..(to - offset) as usize];
                // SAFETY: inside a span of the caller's.
                unsafe { memory.add((from - start) as usize).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            }
            start += len as u64;
        }
    }
}

impl Gets<'_> {
    /// # Safety
    /// Each request's memory is valid until its reply.
    unsafe fn fetch(&mut self, requests: Vec<Request>) {
        let range = requests[0].offset..requests[requests.len() - 1].range().end;
        let wanted: u64 = requests.iter().map(|request| request.needed as u64).sum();
        self.tally.add(Traffic { skipped: range.end - range.start - wanted, ..Traffic::default() });
        let group = Group { requests, outcome: Err(Failure::Interrupted), sender: self.sender.clone() };
        let (object, tally) = (self.source.object.clone(), self.tally.clone());
        let link = self.source.stretches.link(&range);
        let work = async move {
            let mut group = group;
            // SAFETY: the group answers only after this has ended or been dropped.
            let take = |offset, bytes: &[u8]| unsafe { deliver(&group.requests, offset, bytes) };
            let outcome = object.fetch(range, link, &tally, take).await;
            group.outcome = outcome;
        };
        self.tasks.spawn_on(work, self.runtime.handle());
    }
}

impl Channel for Gets<'_> {
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        while self.tasks.try_join_next().is_some() {}
        requests.sort_by_key(|request| request.offset);
        let (source, mut group) = (self.source, Vec::<Request>::new());
        for request in requests.drain(..) {
            let range = request.range();
            let outcome = match (request.opcode, source.object.head.get(range.start as usize..range.end as usize)) {
                (Opcode::Flush, _) => Ok(Origin::Direct),
                (Opcode::Write, _) => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
                _ if range.is_empty() => Ok(Origin::Direct),
                _ if range.end > source.object.identity.len => Err(io::ErrorKind::UnexpectedEof.into()),
                (Opcode::Read, Some(bytes)) => {
                    // SAFETY: the caller's promise.
                    unsafe { request.payload.fill(bytes.as_ptr(), bytes.len()) };
                    Ok(Origin::Direct)
                }
                (Opcode::Read, None) => {
                    let is_near =
                        |last: &Request| range.start.checked_sub(last.range().end).is_some_and(|gap| gap <= WIDEST_GAP);
                    if group.last().is_some_and(|last| !is_near(last) || range.end - group[0].offset > LONGEST_GET) {
                        // SAFETY: the caller's promise.
                        unsafe { self.fetch(std::mem::take(&mut group)) };
                    }
                    group.push(request);
                    continue;
                }
            };
            replies.push(request.reply(outcome));
        }
        if !group.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { self.fetch(group) };
        }
    }

    fn collect(&mut self, wanted: usize, patience: Duration, replies: &mut Vec<Reply>) {
        let (enough, started) = (replies.len() + wanted, Instant::now());
        replies.extend(self.replies.try_iter().flatten());
        while replies.len() < enough
            && let Some(left) = patience.checked_sub(started.elapsed())
        {
            if (self.source.should_stop)() {
                self.tasks.abort_all();
            }
            replies.extend(self.replies.recv_timeout(left.min(WAIT_STEP)).into_iter().flatten());
        }
    }

    fn traffic(&self) -> Traffic {
        self.tally.get()
    }
}
