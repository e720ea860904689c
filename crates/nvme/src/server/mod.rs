//! Plays the controller for queues in shared memory. It only reads and writes that memory, so it can never be held up
//! by whatever holds up its client.

mod crew;
mod ring;
mod worker;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::admit::Gate;
use crate::backend::Ticket;
use crate::{Backend, Layout, Region};
use crew::Crew;
use ring::Ring;

/// What a server has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Commands taken from the queues.
    pub commands: u64,
    /// Flushes that succeeded.
    pub flushes: u64,
    /// Reads that succeeded, by [`Origin`](gpusluice_io::Origin).
    pub reads: [u64; 4],
    /// Their bytes.
    pub read_bytes: [u64; 4],
    /// Writes that succeeded, by origin.
    pub writes: [u64; 4],
    /// Their bytes.
    pub written_bytes: [u64; 4],
    /// The CPU time of its threads.
    pub cpu_nanoseconds: u64,
}

impl Counts {
    /// Joins each figure with its twin in `other`, as in a sum or a difference.
    #[must_use]
    pub fn combine(&self, other: &Self, join: impl Fn(u64, u64) -> u64) -> Self {
        let each = |a: [u64; 4], b: [u64; 4]| std::array::from_fn(|origin| join(a[origin], b[origin]));
        Self {
            commands: join(self.commands, other.commands),
            flushes: join(self.flushes, other.flushes),
            reads: each(self.reads, other.reads),
            read_bytes: each(self.read_bytes, other.read_bytes),
            writes: each(self.writes, other.writes),
            written_bytes: each(self.written_bytes, other.written_bytes),
            cpu_nanoseconds: join(self.cpu_nanoseconds, other.cpu_nanoseconds),
        }
    }
}

/// Serves one client's queues, on more threads under load and on one sleeping thread when idle.
///
/// Dropping it tells its threads to end. They keep the region until the back end has answered all that it was given.
pub struct Server(Arc<Shared>);

struct Shared {
    rings: Vec<Ring>,
    gate: Gate,
    backend: Arc<dyn Backend>,
    crew: Arc<Crew>,
    on_death: Box<dyn Fn() + Send + Sync>,
}

impl Server {
    /// Starts serving empty queues in `region`, on up to `threads` threads. If one of them panics, `on_death` is
    /// called and the others stop.
    pub fn start(
        region: Arc<dyn Region>,
        layout: &Layout,
        backend: Arc<dyn Backend>,
        threads: usize,
        on_death: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let namespaces = backend.namespaces();
        let invalid = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if region.bytes() < layout.bytes() {
            return invalid("the shared memory is smaller than its queues and staging");
        }
        if namespaces.iter().any(|namespace| !namespace.block_bytes.is_power_of_two() || namespace.block_bytes < 512) {
            return invalid("a logical block is a power of two of 512 bytes or more");
        }
        if namespaces.len() > Ticket::MOST_NAMESPACES {
            return invalid("there are too many namespaces");
        }
        let shared = Arc::new(Shared {
            // SAFETY: the region holds the layout, and the gate keeps it for as long as the rings.
            rings: (0..layout.queues()).map(|index| unsafe { Ring::new(region.as_ptr(), layout, index) }).collect(),
            gate: Gate::new(region, layout, namespaces),
            backend,
            crew: Crew::new(threads.clamp(1, layout.queues())).into(),
            on_death: Box::new(on_death),
        });
        shared.crew.resize(0, 1, |place| worker::spawn(&shared, place))?;
        Ok(Self(shared))
    }

    /// What it has done. Every completion that the client has seen is in it.
    pub fn counts(&self) -> Counts {
        let start = Counts { cpu_nanoseconds: self.0.crew.cpu_nanoseconds(), ..Counts::default() };
        self.0.rings.iter().fold(start, |sum, ring| sum.combine(&ring.counts(), u64::wrapping_add))
    }

    /// Takes no further commands, and waits for those that were taken. False if some are still in flight after
    /// `patience`, and so may yet land.
    pub fn stop(&self, patience: Duration) -> bool {
        self.0.crew.dismiss();
        self.0.crew.wait_until_gone(patience)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.crew.dismiss();
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("queues", &self.0.rings.len()).field("threads", &self.0.crew.active()).finish()
    }
}
