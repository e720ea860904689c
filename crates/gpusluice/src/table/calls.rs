//! The calls of a [`Table`].

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpusluice_device::{Deferred, Device, Memory, Stream, release_retired};
use gpusluice_provenance::{Basis, Control, Leg, Operation, Provenance};
use parking_lot::{Mutex, RwLock};

use super::batch::{self, Batch, Findings, scratch_bytes};
use super::scratch::Scratches;
use super::source::{Source, View};
use crate::account::{Stopwatch, latency_of, provenance_of};
use crate::pinning::Refusal;
use crate::{Buffer, Error, ErrorKind, Ids, Layout, Mode, Place, Receipt, Result, Route, RouteRequest, TableOptions};

/// Rows for memory that the device cannot write pass through at most this much of its own.
const RELAY_BYTES: u64 = 256 << 20;

/// The rows of a .npy or raw file, gathered by a device. Any thread may call it.
#[derive(Debug)]
pub struct Table {
    path: PathBuf,
    layout: Layout,
    device: Device,
    requested: RouteRequest,
    provenance: Arc<Provenance>,
    open: RwLock<Option<Open>>,
    total: Mutex<Receipt>,
}

#[derive(Debug)]
struct Open {
    source: Source,
    scratches: Scratches,
    /// The findings of calls that nobody waited for.
    unseen: Deferred<Memory>,
    /// The view that the last of those calls used.
    unseen_view: Mutex<Option<Arc<View>>>,
}

impl Table {
    /// Opens a .npy file. [`TableOptions`] has the other ways.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        TableOptions::new().open(path)
    }

    pub(super) fn with(path: &Path, options: &TableOptions) -> Result<Self> {
        if options.mode != Mode::Read || !matches!(options.route, RouteRequest::Auto | RouteRequest::Mapped) {
            return Err(Refusal::new("unsupported-route", "a Table is only read, by the route mapped")
                .into_error(options.route));
        }
        let _ = options.cache;
        let file = options.mode.open(path)?;
        let layout = Layout::of(&file, &options.layout)?;
        let device = Device::open(options.device)?;
        batch::preload(device)?;
        let provenance = provenance_of(&file, device);
        let open = Open {
            source: Source::new(file, layout.clone(), device, options)?,
            scratches: Scratches::default(),
            unseen: Deferred::new(Memory::from_bytes(device, &[0; size_of::<Findings>()])?),
            unseen_view: Mutex::default(),
        };
        let total = Mutex::new(Receipt::new(Operation::Gather, options.route, provenance.clone()));
        Ok(Self {
            path: path.into(),
            layout,
            device,
            requested: options.route,
            provenance,
            open: RwLock::new(Some(open)),
            total,
        })
    }

    /// Its type and shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The device that gathers.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The path by which it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.open.read().is_none()
    }

    /// Fills `out` with the row of each id, and waits. Either may be host or device memory. If an id is out of range,
    /// `out` is left alone.
    pub fn gather<'a>(&self, ids: impl Into<Ids<'a>>, out: impl Into<Buffer<'a>>) -> Result<Receipt> {
        let (ids, out) = (ids.into(), out.into());
        self.naming(|open| {
            let count = self.count(&ids, &out)?;
            for stream in [out.earlier_work(), ids.buffer.earlier_work()].into_iter().flatten() {
                if stream.is_capturing()? {
                    return Err(Error::invalid(
                        "a gather that waits cannot be captured in a CUDA graph; use gather_async",
                    ));
                }
                stream.synchronize()?;
            }
            let (watch, view, stream) = (Stopwatch::start(), open.source.view()?, Stream::new(self.device)?);
            let gathered = self.gather_on(&stream, open, &view, (&ids, count), &out);
            // The buffers are only borrowed, whatever has gone wrong.
            let (findings, tasks) = gathered.inspect_err(|_| _ = stream.synchronize())?;
            findings.require_valid(&self.layout)?;
            open.source.confirm(&view)?;
            let mut receipt = self.receipt_of(&findings, &view);
            (receipt.decomposition.requests, receipt.decomposition.tasks) = (count, tasks);
            receipt.decomposition.task_bytes = receipt.bytes.div_ceil(tasks.max(1));
            watch.stop(Duration::ZERO, &mut receipt);
            receipt.latency = latency_of(&mut [Duration::from_secs_f64(receipt.seconds)]);
            if self.device == Device::Cpu {
                // The kernels ran on threads that are not timed.
                receipt.cpu_seconds = None;
            }
            self.total.lock().merge(&receipt);
            release_retired();
            Ok(receipt)
        })
    }

    /// Like [`Table::gather`], in stream order, and returns at once. Both buffers are in the memory of the table's
    /// device. It can be captured in a CUDA graph, which is valid until the table is closed. [`Table::check`] reports
    /// a bad id.
    pub fn gather_async(&self, ids: Ids<'static>, out: impl Into<Buffer<'static>>, stream: &Stream) -> Result<()> {
        let out = out.into();
        self.naming(|open| {
            let count = self.count(&ids, &out)?;
            if stream.device() != self.device || (count > 0 && !(self.reaches(&ids.buffer) && self.reaches(&out))) {
                return Err(Error::invalid(format!("the ids, the rows and the stream must all be on {}", self.device)));
            }
            let view = open.source.view()?;
            let scratch = open.scratches.take(stream, scratch_bytes(count) as usize)?;
            let batch = Batch {
                findings: open.unseen.address(),
                ..self.batch(stream, &view, &ids, count, scratch.memory.address())
            };
            // SAFETY: the scratch, the view and both buffers are kept until the stream has passed.
            let queued = unsafe { batch.validate().and_then(|()| batch.gather(0..count, out.address())) };
            *open.unseen_view.lock() = Some(view.clone());
            open.scratches.give_back(stream, scratch, Some(Box::new((view, ids, out))))?;
            queued.map(drop)
        })
    }

    /// Waits for the device, and reports the first failure of the calls that did not wait.
    pub fn check(&self) -> Result<()> {
        self.naming(|open| self.collect(open, true))
    }

    /// The receipt of everything so far. It waits for the device if any call did not. Those calls count in its bytes
    /// and not in its time.
    pub fn receipt(&self) -> Result<Receipt> {
        if let Some(open) = self.open.read().as_ref() {
            self.collect(open, false).map_err(|error| error.on(&self.path))?;
        }
        Ok(self.total.lock().clone())
    }

    /// Checks it, and frees and unpins everything. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        let Some(open) = self.open.write().take() else { return Ok(()) };
        let checked = if self.device.is_alive() { self.collect(&open, true) } else { Ok(()) };
        drop(open);
        release_retired();
        checked.map_err(|error| error.on(&self.path))
    }

    fn naming<T>(&self, call: impl FnOnce(&Open) -> Result<T>) -> Result<T> {
        self.open
            .read()
            .as_ref()
            .ok_or_else(|| ErrorKind::Closed.into())
            .and_then(call)
            .map_err(|error| error.on(&self.path))
    }

    fn count(&self, ids: &Ids, out: &Buffer) -> Result<u64> {
        out.require_writable()?;
        let (count, row_bytes) = (ids.count()?, self.layout.row_bytes());
        if count.checked_mul(row_bytes) != Some(out.len() as u64) {
            return Err(Error::invalid(format!(
                "{count} rows of {row_bytes} bytes do not fill a buffer of {}",
                out.len()
            )));
        }
        Ok(count)
    }

    fn reaches(&self, buffer: &Buffer) -> bool {
        buffer.place().device() == self.device
    }

    fn batch<'a>(&'a self, stream: &'a Stream, view: &View, ids: &Ids, count: u64, scratch: u64) -> Batch<'a> {
        if let (Device::Cpu, Some(pages)) = (self.device, &view.pages) {
            pages.mapping().arm();
        }
        Batch {
            stream,
            layout: &self.layout,
            table: view.pages.as_ref().map_or(0, |pages| pages.address() + self.layout.data_offset()),
            ids: ids.buffer.address(),
            id_bytes: ids.kind.bytes() as u64,
            count,
            padding: ids.padding,
            scratch,
            findings: scratch,
        }
    }

    /// Returns the findings and the number of parts. Buffers that the device cannot reach are relayed through scratch.
    fn gather_on(
        &self,
        stream: &Stream,
        open: &Open,
        view: &View,
        (ids, count): (&Ids, u64),
        out: &Buffer,
    ) -> Result<(Findings, u64)> {
        let row_bytes = self.layout.row_bytes();
        let step = if self.reaches(out) { count } else { count.min((RELAY_BYTES / row_bytes.max(1)).max(1)) };
        let ids_at = scratch_bytes(step);
        let out_at =
            ids_at + if self.reaches(&ids.buffer) { 0 } else { (ids.buffer.len() as u64).next_multiple_of(256) };
        let scratch =
            open.scratches.take(stream, (out_at + if self.reaches(out) { 0 } else { step * row_bytes }) as usize)?;
        let base = scratch.memory.address();
        let mut batch = self.batch(stream, view, ids, count, base);
        let relay = |buffer: &Buffer, to, from, len: u64| {
            let via = match (buffer.place(), self.device) {
                (Place::Device(device), Device::Cpu) => &Stream::new(device)?,
                _ => stream,
            };
            stream.synchronize()?;
            // SAFETY: one side lies in the caller's buffer and the other in the scratch, and this waits.
            unsafe { via.copy(to, from, len as usize) }?;
            via.synchronize()
        };
        if !self.reaches(&ids.buffer) {
            batch.ids = base + ids_at;
            relay(&ids.buffer, batch.ids, ids.buffer.address(), ids.buffer.len() as u64)?;
        }
        let mut tasks = 0;
        // SAFETY: the caller waits for the stream before any address goes away.
        let findings = unsafe {
            batch.validate()?;
            if self.reaches(out) {
                tasks += batch.gather(0..count, out.address())?;
            } else {
                Findings::read(stream, base)?.require_valid(&self.layout)?;
                for start in (0..count).step_by(step.max(1) as usize) {
                    let end = count.min(start + step);
                    tasks += batch.gather(start..end, base + out_at)?;
                    relay(out, out.address() + start * row_bytes, base + out_at, (end - start) * row_bytes)?;
                }
            }
            Findings::read(stream, base)?
        };
        open.scratches.give_back(stream, scratch, None).map(|()| (findings, tasks))
    }

    fn receipt_of(&self, findings: &Findings, view: &View) -> Receipt {
        let (fetches, row_bytes) = (findings.rows - findings.repeats, self.layout.row_bytes());
        let mut receipt = Receipt::new(Operation::Gather, self.requested, self.provenance.clone());
        receipt.add_leg(Leg::counted(Route::Mapped, Control::Gpu, findings.rows * row_bytes, fetches));
        receipt.set_fetched(fetches * row_bytes);
        let _ = view.share;
        (receipt.page_cache_share, receipt.page_cache_basis) = (Some(1.0), Some(Basis::Measured));
        receipt
    }

    /// Moves the counts of the calls that did not wait into the total. With `report`, their first failure too.
    fn collect(&self, open: &Open, report: bool) -> Result<()> {
        let view = open.unseen_view.lock();
        let Some(view) = view.as_ref() else { return Ok(()) };
        self.device.synchronize()?;
        open.scratches.settle();
        // SAFETY: the allocation holds findings.
        let findings = unsafe { Findings::read(&Stream::default_of(self.device), open.unseen.address()) }?;
        let from = if report { 0 } else { std::mem::offset_of!(Findings, rows) };
        open.unseen.upload(from, &[0; size_of::<Findings>()][from..])?;
        let mut receipt = self.receipt_of(&findings, view);
        receipt.decomposition.requests = findings.rows;
        self.total.lock().merge(&receipt);
        if report { findings.require_valid(&self.layout).and_then(|()| open.source.confirm(view)) } else { Ok(()) }
    }
}
