//! The back end for files and other sources: a window of each is a namespace.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpusluice_fork::Mutex;
use gpusluice_io::local::{Extent, IoMode};
use gpusluice_io::{Channel, Opcode, OwnWrite, Reply, Request, Source, Version, Watch};

use crate::backend::Ticket;
use crate::merged::Merged;
use crate::{Backend, Namespace, Status};

/// The bytes of a source that make one namespace. They may start anywhere, and end inside a block.
#[derive(Clone, Debug)]
pub struct Window {
    /// Open for writing, if the namespace is to be writable.
    pub source: Arc<dyn Source>,
    /// Inside the source.
    pub range: Range<u64>,
    /// With one, a write to a source that has changed from outside fails with `ESTALE`.
    pub watch: Option<Arc<Watch>>,
}

/// A slower path that a request had to take, with the system's reason.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Fallback {
    /// Blocks that were not resident went through the page cache.
    NoDirect(String),
    /// Each thread had one request at the drive at a time.
    NoRing(String),
}

/// Serves windows of sources as namespaces. It never reads or writes outside them.
#[derive(Debug)]
pub struct Sources {
    members: Vec<Member>,
    block_bytes: u32,
    /// Each namespace is said to be a multiple of this long.
    padding: u64,
    writable: bool,
    first_failure: OnceLock<String>,
}

#[derive(Debug)]
struct Member {
    window: Window,
    version: Version,
    /// A local file is served through this.
    extent: Option<Extent>,
    /// Linux reports lost pages to one `fdatasync` only, and they stay lost.
    has_lost_writes: AtomicBool,
    /// The latest, by opcode.
    errors: Mutex<[Option<Arc<io::Error>>; 3]>,
}

impl Sources {
    /// Serves `windows` in logical blocks of `block_bytes`. [`IoMode::Direct`] fails where a source does not allow it.
    pub fn new(windows: Vec<Window>, mode: IoMode, block_bytes: u32, writable: bool) -> io::Result<Self> {
        let member = |window: Window| {
            let extent = (window.source.local().is_some() || mode == IoMode::Direct)
                .then(|| Extent::new(window.source.clone(), window.range.clone(), mode, writable));
            let (version, extent) = (window.source.version()?, extent.transpose()?);
            Ok(Member { window, version, extent, has_lost_writes: false.into(), errors: Mutex::default() })
        };
        let members = windows.into_iter().map(member).collect::<io::Result<_>>()?;
        Ok(Self { members, block_bytes, padding: 1, writable, first_failure: OnceLock::new() })
    }

    /// Lets a command reach past a window's end, to the next multiple of `bytes`. It reads zeros there, and writes nothing.
    #[must_use]
    pub fn padded_to(self, bytes: u64) -> Self {
        Self { padding: bytes, ..self }
    }

    /// The slower paths that have been taken, each with its first reason.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        let first = |why: fn(&Extent) -> Option<&str>| {
            self.members.iter().find_map(|member| why(member.extent.as_ref()?)).map(String::from)
        };
        let no_direct = first(Extent::why_no_direct).map(Fallback::NoDirect);
        no_direct.into_iter().chain(first(Extent::why_no_ring).map(Fallback::NoRing)).collect()
    }

    /// The first request that failed and why, for a log. A completion has room only for a status.
    pub fn first_failure(&self) -> Option<&str> {
        self.first_failure.get().map(String::as_str)
    }

    /// The error of the latest such request that failed. The end of a source that has shrunk is
    /// [`io::ErrorKind::UnexpectedEof`].
    pub fn error_of(&self, namespace: usize, opcode: Opcode) -> Option<Arc<io::Error>> {
        self.members.get(namespace)?.errors.lock()[opcode as usize].clone()
    }

    /// Whether a flush has failed, so that writes may have been dropped.
    pub fn has_lost_writes(&self) -> bool {
        self.members.iter().any(|member| member.has_lost_writes.load(SeqCst))
    }
}

impl Backend for Sources {
    fn namespaces(&self) -> Vec<Namespace> {
        let lens = self.members.iter().map(|member| member.window.range.end - member.window.range.start);
        let lens = lens.map(|bytes| bytes.next_multiple_of(self.padding));
        lens.map(|bytes| Namespace { bytes, block_bytes: self.block_bytes, writable: self.writable }).collect()
    }

    fn channel(&self) -> Box<dyn Channel + '_> {
        // Local files share one channel, so that a thread has one ring and submits once for a batch.
        let extents: Option<Vec<_>> = self.members.iter().map(|member| member.extent.as_ref()).collect();
        let outlets = match extents {
            Some(extents) => {
                let channel = Extent::joint_channel(extents, |tag| Ticket::of(tag).namespace);
                vec![Outlet { channel: Some(channel), ..Outlet::default() }]
            }
            None => self.members.iter().map(|_| Outlet::default()).collect(),
        };
        let writes = self.members.iter().map(|_| Writes::default()).collect();
        Box::new(SourcesChannel { sources: self, outlets, writes, merged: Merged::default(), batch: 0 })
    }
}

impl Member {
    fn source(&self) -> &dyn Source {
        self.extent.as_ref().map_or(&*self.window.source, |extent| extent)
    }

    /// Where the window starts in [`Member::source`].
    fn base(&self) -> u64 {
        if self.extent.is_some() { 0 } else { self.window.range.start }
    }
}

struct SourcesChannel<'a> {
    sources: &'a Sources,
    /// One for each namespace, or one for all.
    outlets: Vec<Outlet<'a>>,
    /// By namespace.
    writes: Vec<Writes<'a>>,
    merged: Merged,
    /// The number of the present call of `start`.
    batch: u64,
}

#[derive(Default)]
struct Outlet<'a> {
    /// Opened by the first request, and by the next if that fails.
    channel: Option<Box<dyn Channel + 'a>>,
    requests: Vec<Request>,
    in_flight: usize,
}

/// One thread's writes and flushes of one member.
#[derive(Default)]
struct Writes<'a> {
    in_flight: usize,
    /// Held while any is in flight.
    guard: Option<OwnWrite<'a>>,
    /// The writes of one batch share an examination of their source.
    examined_in: u64,
}

impl<'a> Writes<'a> {
    /// Refuses a write that would land on another program's change, or lengthen a source that has shrunk.
    fn admit(&mut self, window: &'a Window, request: &Request, batch: u64) -> io::Result<()> {
        self.in_flight += 1;
        let end = window.range.start + request.range().end;
        match (request.opcode, &window.watch) {
            (Opcode::Write, Some(watch)) if self.examined_in != batch => {
                (self.guard, self.examined_in) = (Some(watch.begin_write()?), batch);
            }
            (Opcode::Write, None) if window.source.version().is_ok_and(|now| now.len < end) => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            (Opcode::Flush, Some(watch)) => self.guard = watch.begin_flush().or(self.guard.take()),
            _ => {}
        }
        Ok(())
    }
}

impl SourcesChannel<'_> {
    /// Ends the writes among `replies[first..]`, keeps the errors, puts statuses in their place, and answers the reads
    /// that were merged into them.
    fn finish(&mut self, replies: &mut Vec<Reply>, first: usize) {
        let needs_work = |reply: &&mut Reply| reply.opcode != Opcode::Read || reply.outcome.is_err();
        for Reply { tag, opcode, range, outcome } in replies[first..].iter_mut().filter(needs_work) {
            let namespace = Ticket::of(*tag).namespace;
            let (member, writes) = (&self.sources.members[namespace], &mut self.writes[namespace]);
            writes.in_flight -= usize::from(*opcode != Opcode::Read);
            writes.guard.take_if(|_| writes.in_flight == 0);
            if *opcode == Opcode::Flush && member.has_lost_writes.fetch_or(outcome.is_err(), SeqCst) {
                *outcome = Err(io::Error::other("an earlier flush failed, and its writes may be lost"));
            }
            let Err(error) = outcome else { continue };
            let status = match (*opcode, error.raw_os_error()) {
                (Opcode::Read, _) => Status::READ_ERROR,
                (_, Some(libc::ENOSPC | libc::EDQUOT)) => Status::CAPACITY_EXCEEDED,
                _ => Status::WRITE_FAULT,
            };
            self.sources.first_failure.get_or_init(|| {
                let shift = member.window.range.start - member.base();
                format!(
                    "{opcode:?} of bytes {:?} of file {}: {error}",
                    shift + range.start..shift + range.end,
                    namespace + 1
                )
            });
            member.errors.lock()[*opcode as usize] = Some(std::mem::replace(error, status.into_error()).into());
        }
        self.merged.answer(replies, first);
    }
}

impl Channel for SourcesChannel<'_> {
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        let (first, members, last_outlet) = (replies.len(), &self.sources.members, self.outlets.len() - 1);
        self.batch += 1;
        for mut request in requests.drain(..) {
            let namespace = Ticket::of(request.tag).namespace;
            let (member, outlet) = (&members[namespace], &mut self.outlets[namespace.min(last_outlet)]);
            // SAFETY: the caller's promise.
            unsafe { request.cut_at(member.window.range.end - member.window.range.start) };
            let mut admitted = match request.opcode {
                Opcode::Read => Ok(()),
                _ => self.writes[namespace].admit(&member.window, &request, self.batch),
            };
            if admitted.is_ok() && outlet.channel.is_none() {
                admitted = member.source().channel(member.version).map(|channel| outlet.channel = Some(channel));
            }
            request.offset += member.base();
            // Only local files: a remote source merges its reads by itself.
            let last = outlet.requests.last_mut().filter(|_| member.extent.is_some());
            match admitted {
                Ok(()) if last.is_some_and(|last| self.merged.absorb(last, &request)) => {}
                Ok(()) => outlet.requests.push(request),
                Err(error) => replies.push(request.reply(Err(error))),
            }
        }
        for outlet in self.outlets.iter_mut().filter(|outlet| !outlet.requests.is_empty()) {
            let (before, Some(channel)) = (replies.len(), &mut outlet.channel) else { continue };
            outlet.in_flight += outlet.requests.len();
            // SAFETY: the caller's promise.
            unsafe { channel.start(&mut outlet.requests, replies) };
            outlet.in_flight -= replies.len() - before;
        }
        self.finish(replies, first);
    }

    /// Only one channel can be waited on at a time, so those with requests share the patience.
    fn collect(&mut self, wanted: usize, patience: Duration, replies: &mut Vec<Reply>) {
        let (first, busy) = (replies.len(), self.outlets.iter().filter(|outlet| outlet.in_flight > 0).count());
        for outlet in self.outlets.iter_mut().filter(|outlet| outlet.in_flight > 0) {
            let (before, Some(channel)) = (replies.len(), &mut outlet.channel) else { continue };
            let missing = wanted.saturating_sub(before - first);
            channel.collect(missing, if missing == 0 { Duration::ZERO } else { patience / busy as u32 }, replies);
            outlet.in_flight -= replies.len() - before;
        }
        self.finish(replies, first);
    }

    unsafe fn expect_memory(&mut self, addresses: Range<usize>) {
        for channel in self.outlets.iter_mut().filter_map(|outlet| outlet.channel.as_mut()) {
            // SAFETY: the caller's promise.
            unsafe { channel.expect_memory(addresses.clone()) };
        }
    }

    fn is_full(&self) -> bool {
        self.outlets.iter().all(|outlet| outlet.channel.as_ref().is_some_and(|channel| channel.is_full()))
    }
}
