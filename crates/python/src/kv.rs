//! `gpusluice.KvStore`, its jobs and its pagers.

use gpusluice::kv::{self, Blocks, KvOptions};
use gpusluice::{DeviceChoice, VolumeOptions};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::Array;
use crate::error::OrRaise;
use crate::job::{Started, wait};
use crate::kv_layers::{Given, Layout};
use crate::policy::delivered;
use crate::receipt::Receipt;
use crate::settings::{self, named, seconds, size};
use crate::sigterm::expect_pending_work;
use crate::unlocked::Unlocked;

type Object<'py> = Bound<'py, PyAny>;

fn keys_of(keys: &Object<'_>) -> PyResult<Vec<PyBackedBytes>> {
    let key = |key: PyResult<Object>| {
        let key = key?;
        let refusal = |_| PyTypeError::new_err(format!("keys must be a list of bytes, not of {}", key.get_type()));
        key.extract().map_err(refusal)
    };
    keys.try_iter()?.map(key).collect()
}

/// KV-cache blocks of `block_bytes` each, under keys that name their contents, in a folder.
///
/// `folder` may be a list, with one on each drive. Any processes of one machine may open it at once.
/// A store that exists remembers its `block_bytes` and `capacity`; a new one's capacity is 64 GiB by default. Keys are
/// bytes. Blocks are an array with a row for each key, or a list of paged layers with `slots=`, a slot for each key.
/// `axis=` names their dimension that counts blocks, and `short=True` lets blocks be shorter than the store's.
#[pyclass(frozen, module = "gpusluice")]
pub(crate) struct KvStore(kv::KvStore);

impl KvStore {
    fn call<'py>(
        &self,
        (keys, blocks, layout): (&Object<'py>, &Object<'py>, Layout<'_, 'py>),
        background: bool,
        blocking: fn(&kv::KvStore, &[PyBackedBytes], Blocks) -> gpusluice::Result<Vec<bool>>,
        start: fn(&kv::KvStore, &[PyBackedBytes], Blocks<'static>) -> gpusluice::Result<kv::KvJob>,
    ) -> PyResult<Started<Vec<bool>, KvJob>> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        if background {
            let blocks = Given::of(keys.len(), blocks, layout, |array| Array::on(array, None))?.keep(self.0.path())?;
            expect_pending_work(py)?;
            return py.unlocked(|| start(&self.0, &keys, blocks)).map(|job| Started::Job(KvJob(job))).or_raise();
        }
        let given = Given::of(keys.len(), blocks, layout, Array::of)?;
        let blocks = given.lend(self.0.path())?;
        py.unlocked(|| blocking(&self.0, &keys, blocks)).map(Started::Ended).or_raise()
    }
}

#[pymethods]
impl KvStore {
    #[new]
    #[pyo3(signature = (folder, capacity = None, block_bytes = None, *, route = "auto", policy = None, pinned = None, threads = None))]
    fn new(
        folder: &Object<'_>,
        capacity: Option<&Object<'_>>,
        block_bytes: Option<&Object<'_>>,
        route: &str,
        policy: Option<&Object<'_>>,
        pinned: Option<&Object<'_>>,
        threads: Option<i64>,
    ) -> PyResult<Self> {
        let mut options = KvOptions::new()
            .files(settings::file_options(settings::common(route, policy, pinned, None, None)?, threads)?);
        if let Some(capacity) = capacity {
            options = options.capacity(size("capacity", capacity)?);
        }
        if let Some(bytes) = block_bytes {
            options = options.block_bytes(size("block_bytes", bytes)?);
        }
        let (py, is_list) = (folder.py(), folder.is_instance_of::<PyList>() || folder.is_instance_of::<PyTuple>());
        let folders = if is_list { folder.extract()? } else { vec![folder.clone()] };
        let folders: Vec<_> = folders.iter().map(settings::path).collect::<PyResult<_>>()?;
        py.unlocked(|| options.open_across(&folders)).map(Self).or_raise()
    }

    /// Stores the block of each key that it lacks, evicting the least recently used. Returns a bool a key: whether
    /// it now has it. Only a call with more keys than it has room for leaves some out, the last ones.
    ///
    /// With `background` it returns a KvJob at once, as `get` does, and the keys count as present from then on.
    #[pyo3(signature = (keys, blocks, slots = None, *, axis = None, short = false, background = false))]
    fn put<'py>(
        &self,
        keys: &Object<'py>,
        blocks: &Object<'py>,
        slots: Option<&Object<'py>>,
        axis: Option<isize>,
        short: bool,
        background: bool,
    ) -> PyResult<Started<Vec<bool>, KvJob>> {
        self.call(
            (keys, blocks, Layout { slots, axis, short }),
            background,
            kv::KvStore::put,
            kv::KvStore::put_in_background,
        )
    }

    /// Reads blocks into `out`. Returns a bool a key: whether its block arrived and passed its checksum.
    #[pyo3(signature = (keys, out, slots = None, *, axis = None, short = false, background = false))]
    fn get<'py>(
        &self,
        keys: &Object<'py>,
        out: &Object<'py>,
        slots: Option<&Object<'py>>,
        axis: Option<isize>,
        short: bool,
        background: bool,
    ) -> PyResult<Started<Vec<bool>, KvJob>> {
        self.call(
            (keys, out, Layout { slots, axis, short }),
            background,
            kv::KvStore::get,
            kv::KvStore::get_in_background,
        )
    }

    /// `put` in the order of `stream`, by default the framework's current one. The keys count as present at once.
    #[pyo3(signature = (keys, blocks, slots = None, stream = None, *, axis = None, short = false))]
    fn put_async<'py>(
        &self,
        keys: &Object<'py>,
        blocks: &Object<'py>,
        slots: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
        axis: Option<isize>,
        short: bool,
    ) -> PyResult<KvJob> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        let given = Given::of(keys.len(), blocks, Layout { slots, axis, short }, |array| Array::on(array, stream))?;
        let stream = given.stream();
        let blocks = given.keep(self.0.path())?;
        expect_pending_work(py)?;
        py.unlocked(|| self.0.put_async(&keys, blocks, &stream)).map(KvJob).or_raise()
    }

    /// `get` in the order of `stream`, by default the framework's current one.
    #[pyo3(signature = (keys, out, slots = None, stream = None, *, axis = None, short = false))]
    fn get_async<'py>(
        &self,
        keys: &Object<'py>,
        out: &Object<'py>,
        slots: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
        axis: Option<isize>,
        short: bool,
    ) -> PyResult<KvJob> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        let given = Given::of(keys.len(), out, Layout { slots, axis, short }, |array| Array::on(array, stream))?;
        let stream = given.stream();
        let out = given.keep(self.0.path())?;
        py.unlocked(|| self.0.get_async(&keys, out, &stream)).map(KvJob).or_raise()
    }

    /// How many of the leading keys it has. That counts as a use of them.
    fn longest_prefix(&self, keys: &Object<'_>) -> PyResult<usize> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        py.unlocked(|| self.0.longest_prefix(&keys)).or_raise()
    }

    /// Keeps the blocks of the keys that it has from being evicted by any process. That counts as a use of them.
    fn hold(&self, keys: &Object<'_>) -> PyResult<Hold> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        let hold = py.unlocked(|| self.0.hold(&keys)).or_raise()?;
        Ok(Hold { found: hold.found(), hold: Some(hold) })
    }

    /// Forgets the keys that it has.
    fn remove(&self, keys: &Object<'_>) -> PyResult<()> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        py.unlocked(|| self.0.remove(&keys)).or_raise()
    }

    /// Lets kernels read blocks that the host has pinned. The settings are a Volume's.
    #[pyo3(signature = (device = None, *, cache = None, line = None, deadline = None))]
    fn pager(
        &self,
        py: Python<'_>,
        device: Option<&Object<'_>>,
        cache: Option<&Object<'_>>,
        line: Option<&Object<'_>>,
        deadline: Option<f64>,
    ) -> PyResult<Pager> {
        let mut options = VolumeOptions::new()
            .cache(cache.map_or(Ok(0), |cache| size("cache", cache))?)
            .line(line.map_or(Ok(16 << 10), |line| size("line", line))?);
        let name = match device {
            Some(device) => py.import("gpusluice._frameworks")?.call_method1("device_name", (device,))?.extract()?,
            None => String::from("auto"),
        };
        let name: String = py.import("gpusluice._current_gpu")?.call_method1("resolve", (name,))?.extract()?;
        options = options.device(named::<DeviceChoice>(&name)?);
        if let Some(deadline) = deadline {
            options = options.deadline(seconds("deadline", deadline)?);
        }
        py.unlocked(|| self.0.pager(options)).map(Pager).or_raise()
    }

    /// Waits for its jobs, makes every block durable, and raises the first error that nobody has seen.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        delivered(py.unlocked(|| self.0.flush().and_then(|()| self.0.receipt()))).map(drop)
    }

    /// Closes its pagers, flushes, and releases its holds.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.closed(py) {
            return Ok(());
        }
        delivered(py.unlocked(|| self.0.close().and_then(|()| self.0.receipt()))).map(drop)
    }

    /// Accounts for every put and get that has ended. It also works after `close`.
    fn receipt(&self, py: Python<'_>) -> PyResult<Receipt> {
        py.unlocked(|| self.0.receipt()).map(Receipt).or_raise()
    }

    /// Counts of blocks: the store's `blocks` and `capacity`, and what has happened since this object opened it.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = py.unlocked(|| self.0.stats()).or_raise()?;
        let counts = [
            ("blocks", stats.blocks),
            ("capacity", stats.capacity),
            ("hits", stats.hits),
            ("misses", stats.misses),
            ("lookup_hits", stats.lookup_hits),
            ("lookup_misses", stats.lookup_misses),
            ("evicted", stats.evicted),
            ("damaged", stats.damaged),
        ];
        pyo3::types::IntoPyDict::into_py_dict(counts, py)
    }

    /// The length of every block.
    #[getter]
    fn block_bytes(&self) -> u64 {
        self.0.block_bytes()
    }

    /// Whether it has been closed.
    #[getter]
    fn closed(&self, py: Python<'_>) -> bool {
        py.unlocked(|| self.0.is_closed())
    }

    fn __contains__(&self, py: Python<'_>, key: PyBackedBytes) -> PyResult<bool> {
        py.unlocked(|| self.0.contains(&key)).or_raise()
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(py.unlocked(|| self.0.stats()).or_raise()?.blocks as usize)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<gpusluice.KvStore {:?} with blocks of {} bytes>", self.0.path(), self.0.block_bytes())
    }
}

/// Blocks that are not evicted until `release`, the end of its `with` block, or the end of this object or its process.
#[pyclass(module = "gpusluice")]
pub(crate) struct Hold {
    /// A bool a key: whether its block is held.
    #[pyo3(get)]
    found: Vec<bool>,
    hold: Option<kv::Hold>,
}

#[pymethods]
impl Hold {
    /// Releasing again does nothing.
    fn release(this: &Bound<'_, Self>) {
        let hold = this.borrow_mut().hold.take();
        this.py().unlocked(|| drop(hold));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) {
        Self::release(this);
    }
}

/// A stream-ordered or background put or get. It goes on, and keeps its arrays alive, whether or not this object is kept.
#[pyclass(frozen, module = "gpusluice")]
pub(crate) struct KvJob(kv::KvJob);

#[pymethods]
impl KvJob {
    /// Whether it has ended, well or badly.
    fn done(&self, py: Python<'_>) -> bool {
        py.unlocked(|| self.0.done())
    }

    /// Waits for it, and returns a bool a key as the blocking call does. After a timeout or Ctrl-C the job goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<bool>> {
        wait(py, timeout, |time| self.0.wait_for(time))
    }
}

/// A store's pinned blocks as kernels see them: block `n` starts at byte `n * block_bytes` of the volume `handle`.
#[pyclass(frozen, module = "gpusluice")]
pub(crate) struct Pager(kv::Pager);

#[pymethods]
impl Pager {
    /// Pass it to a kernel as its `gpusluice::Volume`. It never changes, so a captured graph outlasts any pin.
    #[getter]
    fn handle(&self) -> u64 {
        self.0.handle()
    }

    /// Keeps the blocks of `keys` in place, and returns their numbers: -1 for a key that is absent or damaged.
    fn pin(&self, keys: &Object<'_>) -> PyResult<Vec<i64>> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        let numbers = py.unlocked(|| self.0.pin(&keys)).or_raise()?;
        Ok(numbers.into_iter().map(|number| number.map_or(-1, |number| number as i64)).collect())
    }

    /// Waits for the device, and lets the blocks of `keys` be evicted again.
    fn unpin(&self, keys: &Object<'_>) -> PyResult<()> {
        let (py, keys) = (keys.py(), keys_of(keys)?);
        py.unlocked(|| self.0.unpin(&keys)).or_raise()
    }

    /// Waits for the device, and raises the first error of any kernel.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.unlocked(|| self.0.check()).or_raise()
    }

    /// Waits for the device, and accounts for its kernels' reads. It also works after `close`.
    fn receipt(&self, py: Python<'_>) -> PyResult<Receipt> {
        py.unlocked(|| self.0.receipt()).map(Receipt).or_raise()
    }

    /// Waits for the device, unpins everything, and raises the first error.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        crate::policy::closing(py, || !self.0.is_closed(), || self.0.close(), || self.0.receipt())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
