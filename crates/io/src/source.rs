//! Bytes at offsets, wherever they are kept.

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::time::Duration;

use crate::local::LocalFile;
use crate::remote::Traffic;
use crate::{Channel, Opcode, Payload, Request};

/// Bytes at offsets. No method may call CUDA, since a running kernel may be waiting for it.
///
/// One implementation serves a File, a checkpoint, a Table and a Volume.
pub trait Source: Debug + Send + Sync {
    /// The state of its contents now.
    fn version(&self) -> io::Result<Version>;

    /// The requests that suit it.
    fn geometry(&self) -> Geometry {
        Geometry::default()
    }

    /// A way in for one thread. `at` is the version that the caller's reads expect.
    fn channel(&self, at: Version) -> io::Result<Box<dyn Channel + '_>>;

    /// A view of it for one call, which promises to read each of these sorted spans from its start to its end. None if the
    /// source gains nothing by that.
    fn for_stretches(&self, _stretches: &[Range<u64>]) -> Option<Box<dyn Source>> {
        None
    }

    /// The file, if it is one on this machine. Only such a source can be mapped, or handed to libcufile.
    fn local(&self) -> Option<&LocalFile> {
        None
    }

    /// All that its server has been asked for it, if it is remote.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Asks a server whether the version that was opened is still there. A local file has a `Watch` for that.
    fn require_current(&self) -> io::Result<()> {
        Ok(())
    }
}

/// A state of a source's contents.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    /// The length in bytes.
    pub len: u64,
    /// Anything that differs after a change, such as a count of writes or the hash of an ETag.
    pub tag: u128,
    /// False just after a change that a clock has dated, when a second change could leave `tag` as it is.
    pub is_settled: bool,
}

impl Version {
    /// For a `tag` that every change moves.
    pub fn new(len: u64, tag: u128) -> Self {
        Self { len, tag, is_settled: true }
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        (self.len, self.tag) == (other.len, other.tag)
    }
}

/// The requests that suit a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The longest request: a power of two.
    pub request_bytes: u64,
    /// How many requests it is worth having in flight.
    pub depth: usize,
    /// How many channels it is worth keeping busy.
    pub channels: usize,
    /// Whether a long read should name its [stretches](Source::for_stretches).
    pub has_stretches: bool,
    /// Whether its bytes come from a server. Its channels then wait more than they work.
    pub is_remote: bool,
}

impl Default for Geometry {
    fn default() -> Self {
        Self { request_bytes: 2 << 20, depth: 32, channels: 4, has_stretches: false, is_remote: false }
    }
}

impl dyn Source + '_ {
    /// Fills `bytes` from `offset`, and waits. For headers and other short reads. The end of the source is
    /// [`io::ErrorKind::UnexpectedEof`].
    pub fn read_exact_at(&self, at: Version, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        if offset.checked_add(bytes.len() as u64).is_none_or(|end| end > at.len) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (geometry, mut channel) = (self.geometry(), self.channel(at)?);
        let step = geometry.request_bytes as usize;
        let parts = bytes.chunks_mut(step).zip((offset..).step_by(step));
        let mut requests = parts
            .map(|(part, offset)| Request::new(0, Opcode::Read, offset, Payload::of(part.as_mut_ptr(), part.len())));
        while let batch = Vec::from_iter(requests.by_ref().take(geometry.depth))
            && !batch.is_empty()
        {
            // SAFETY: `bytes` is borrowed until the replies have come.
            unsafe { run(&mut *channel, batch) }?;
        }
        Ok(())
    }

    /// Makes every write that has ended durable.
    pub fn flush(&self) -> io::Result<()> {
        // SAFETY: it has no memory.
        unsafe {
            run(&mut *self.channel(self.version()?)?, vec![Request::new(0, Opcode::Flush, 0, Payload::default())])
        }
    }
}

/// # Safety
/// As for [`Channel::start`].
unsafe fn run(channel: &mut dyn Channel, mut requests: Vec<Request>) -> io::Result<()> {
    let (count, mut replies) = (requests.len(), Vec::new());
    // SAFETY: the caller's promise.
    unsafe { channel.start(&mut requests, &mut replies) };
    while replies.len() < count {
        channel.collect(count - replies.len(), Duration::MAX, &mut replies);
    }
    replies.into_iter().try_for_each(|reply| reply.outcome.map(drop))
}
