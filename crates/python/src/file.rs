//! `gpusluice.open` and its File. No Python code stands between a caller and these methods.

use std::ffi::OsStr;

use gpusluice::{Buffer, ByteRange, Stream, Transfers};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::error::{OrRaise, invalid};
use crate::job::{Job, Started};
use crate::policy::delivered;
use crate::ranges::ranges;
use crate::receipt::Receipt;
use crate::settings::{self, named, size, unsigned};
use crate::sigterm::expect_pending_work;
use crate::unlocked::Unlocked;

type Object<'py> = Bound<'py, PyAny>;

/// Opens a file for transfers to and from GPU or host memory.
///
/// `mode` is "r", "r+", "w" or "x". `route` is "auto", or a route that is used or else the call fails. `pinned` is the
/// budget for pinned pages, `staging` a limit on pinned staging of the file's own, `threads` the most threads that one
/// call uses, and `deadline` the seconds for which a job may hold its stream without moving a byte. `policy`
/// judges each call: it is a Policy, the path of its file, or a dictionary. `path` may be a URL, which is reached by
/// `storage_options` and only read.
#[pyfunction]
#[pyo3(signature = (path, mode = "r", *, route = "auto", policy = None, pinned = None, staging = None, threads = None, deadline = None, storage_options = None))]
#[expect(clippy::too_many_arguments, reason = "Python's keywords")]
pub(crate) fn open(
    path: &Object<'_>,
    mode: &str,
    route: &str,
    policy: Option<&Object<'_>>,
    pinned: Option<&Object<'_>>,
    staging: Option<&Object<'_>>,
    threads: Option<i64>,
    deadline: Option<f64>,
    storage_options: Option<&Object<'_>>,
) -> PyResult<File> {
    let common = settings::common(route, policy, pinned, deadline, storage_options)?;
    let mut options = settings::file_options(common, threads)?.mode(named(mode)?);
    if let Some(staging) = staging {
        options = options.staging(size("staging", staging)?);
    }
    let (py, path) = (path.py(), settings::path(path)?);
    Ok(File { file: py.unlocked(|| options.open(path)).or_raise()?, mode: mode.into() })
}

/// An open file. It has no position: every call names its offset, in bytes. Any thread may use it.
#[pyclass(frozen, weakref, module = "gpusluice")]
pub(crate) struct File {
    pub(crate) file: gpusluice::File,
    mode: String,
}

fn whole(file_offset: u64) -> impl FnOnce(u64) -> Vec<ByteRange> {
    move |len| vec![ByteRange { file_offset, buffer_offset: 0, len }]
}

impl File {
    #[inline]
    fn blocking(
        &self,
        buf: &Object<'_>,
        call: impl FnOnce(Buffer<'_>) -> gpusluice::Result<gpusluice::Receipt> + Send,
    ) -> PyResult<Started<Receipt, Job>> {
        let array = Array::of(buf)?;
        let buffer = array.lend(self.file.path())?;
        delivered(buf.py().unlocked(|| call(buffer))).map(Started::Ended)
    }

    /// `ranges` is given the buffer's length.
    fn in_background(
        &self,
        buf: &Object<'_>,
        ranges: impl FnOnce(u64) -> Vec<ByteRange> + Send,
        start: fn(Transfers<'static>) -> gpusluice::Result<gpusluice::Job>,
    ) -> PyResult<Started<Receipt, Job>> {
        let (buffer, mut transfers) = (Array::on(buf, None)?.keep(self.file.path())?, Transfers::new());
        expect_pending_work(buf.py())?;
        let job = buf.py().unlocked(|| {
            let ranges = ranges(buffer.len() as u64);
            transfers.add(&self.file, buffer, ranges).and_then(|()| start(transfers))
        });
        job.map(|job| Started::Job(Job(job))).or_raise()
    }

    fn ordered(
        &self,
        buf: &Object<'_>,
        stream: Option<&Object<'_>>,
        call: impl FnOnce(Buffer<'static>, &Stream) -> gpusluice::Result<gpusluice::Job> + Send,
    ) -> PyResult<Job> {
        let array = Array::on(buf, stream)?;
        let (stream, buffer) = (array.stream(), array.keep(self.file.path())?);
        expect_pending_work(buf.py())?;
        buf.py().unlocked(|| call(buffer, &stream)).map(Job).or_raise()
    }
}

#[pymethods]
impl File {
    /// Fills `buf` from `offset`, or raises EOFError. With `partial`, the receipt's `bytes` says how much there was.
    /// With `background` it returns a Job at once, as `write` and the `_ranges` calls do.
    #[pyo3(signature = (buf, offset = 0, *, partial = false, background = false))]
    fn read_into(
        &self,
        buf: &Object<'_>,
        offset: i64,
        partial: bool,
        background: bool,
    ) -> PyResult<Started<Receipt, Job>> {
        let offset = unsigned("offset", offset)?;
        match (background, partial) {
            (false, false) => self.blocking(buf, |buf| self.file.read_into(buf, offset)),
            (false, true) => self.blocking(buf, |buf| self.file.read_up_to(buf, offset)),
            (true, false) => self.in_background(buf, whole(offset), Transfers::read_in_background),
            (true, true) => Err(invalid("a read in the background cannot be partial; shorten buf by the file's size")),
        }
    }

    /// Writes all of `buf` at `offset`. `sync` makes it durable.
    #[pyo3(signature = (buf, offset = 0, *, background = false))]
    fn write(&self, buf: &Object<'_>, offset: i64, background: bool) -> PyResult<Started<Receipt, Job>> {
        let offset = unsigned("offset", offset)?;
        if background {
            return self.in_background(buf, whole(offset), Transfers::write_in_background);
        }
        self.blocking(buf, |buf| self.file.write(buf, offset))
    }

    /// Reads `sizes[i]` bytes from `file_offsets[i]` to `buf_offsets[i]`, for every i. `sizes` may be one integer.
    #[pyo3(signature = (buf, file_offsets, buf_offsets, sizes, *, background = false))]
    fn read_ranges(
        &self,
        buf: &Object<'_>,
        file_offsets: &Object<'_>,
        buf_offsets: &Object<'_>,
        sizes: &Object<'_>,
        background: bool,
    ) -> PyResult<Started<Receipt, Job>> {
        let ranges = ranges(file_offsets, buf_offsets, sizes)?;
        if background {
            return self.in_background(buf, |_| ranges.to_vec(), Transfers::read_in_background);
        }
        self.blocking(buf, |buf| self.file.read_ranges(buf, &ranges))
    }

    /// Writes `sizes[i]` bytes from `buf_offsets[i]` to `file_offsets[i]`, for every i. `sizes` may be one integer.
    #[pyo3(signature = (buf, file_offsets, buf_offsets, sizes, *, background = false))]
    fn write_ranges(
        &self,
        buf: &Object<'_>,
        file_offsets: &Object<'_>,
        buf_offsets: &Object<'_>,
        sizes: &Object<'_>,
        background: bool,
    ) -> PyResult<Started<Receipt, Job>> {
        let ranges = ranges(file_offsets, buf_offsets, sizes)?;
        if background {
            return self.in_background(buf, |_| ranges.to_vec(), Transfers::write_in_background);
        }
        self.blocking(buf, |buf| self.file.write_ranges(buf, &ranges))
    }

    /// `read_into`, queued on `stream` (by default the current one of `buf`'s framework). Returns at once.
    #[pyo3(signature = (buf, offset = 0, stream = None))]
    fn read_into_async(&self, buf: &Object<'_>, offset: i64, stream: Option<&Object<'_>>) -> PyResult<Job> {
        let offset = unsigned("offset", offset)?;
        self.ordered(buf, stream, |buf, stream| self.file.read_into_async(buf, offset, stream))
    }

    /// `write`, queued on `stream`. Returns at once.
    #[pyo3(signature = (buf, offset = 0, stream = None))]
    fn write_async(&self, buf: &Object<'_>, offset: i64, stream: Option<&Object<'_>>) -> PyResult<Job> {
        let offset = unsigned("offset", offset)?;
        self.ordered(buf, stream, |buf, stream| self.file.write_async(buf, offset, stream))
    }

    /// `read_ranges`, queued on `stream`. The offsets and sizes are read now.
    #[pyo3(signature = (buf, file_offsets, buf_offsets, sizes, stream = None))]
    fn read_ranges_async(
        &self,
        buf: &Object<'_>,
        file_offsets: &Object<'_>,
        buf_offsets: &Object<'_>,
        sizes: &Object<'_>,
        stream: Option<&Object<'_>>,
    ) -> PyResult<Job> {
        let ranges = ranges(file_offsets, buf_offsets, sizes)?;
        self.ordered(buf, stream, |buf, stream| self.file.read_ranges_async(buf, &ranges, stream))
    }

    /// `write_ranges`, queued on `stream`. The offsets and sizes are read now.
    #[pyo3(signature = (buf, file_offsets, buf_offsets, sizes, stream = None))]
    fn write_ranges_async(
        &self,
        buf: &Object<'_>,
        file_offsets: &Object<'_>,
        buf_offsets: &Object<'_>,
        sizes: &Object<'_>,
        stream: Option<&Object<'_>>,
    ) -> PyResult<Job> {
        let ranges = ranges(file_offsets, buf_offsets, sizes)?;
        self.ordered(buf, stream, |buf, stream| self.file.write_ranges_async(buf, &ranges, stream))
    }

    /// Waits for its jobs, and makes what has been written durable.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        py.unlocked(|| self.file.sync()).or_raise()
    }

    fn _avoid_cufile(&self) {
        self.file.avoid_cufile();
    }

    /// Unpins the file's pages and keeps it open. It waits for running kernels.
    fn release(&self, py: Python<'_>) {
        py.unlocked(|| self.file.release());
    }

    /// Waits for its jobs, and raises the first error of one that nobody waited for. Closing again does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.unlocked(|| self.file.close()).or_raise()
    }

    /// The file's length in bytes, now.
    #[getter]
    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        py.unlocked(|| self.file.len()).or_raise()
    }

    /// The bytes that its calls have moved so far. Another thread may poll it during a call.
    #[getter]
    fn progress(&self) -> u64 {
        self.file.progress()
    }

    /// The path that was opened.
    #[getter]
    fn name(&self) -> &OsStr {
        self.file.path().as_os_str()
    }

    /// The mode that it was opened in.
    #[getter]
    fn mode(&self) -> &str {
        &self.mode
    }

    /// Whether it has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.file.is_closed()
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(exception.py())
    }

    fn __repr__(&self) -> String {
        let state = if self.closed() { " closed" } else { "" };
        format!("<gpusluice.File {:?} mode={:?}{state}>", self.file.path(), self.mode)
    }
}
