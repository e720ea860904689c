//! What `gpusluice.checkpoint` calls, once it has turned the frameworks' tensors into names, types and memory.

use std::ffi::OsStr;
use std::path::Path;

use gpusluice::checkpoint::{Element, Metadata, SaveOptions, Target, TensorData};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::array::Array;
use crate::error::OrRaise;
use crate::job::wait;
use crate::policy::delivered;
use crate::receipt::Receipt;
use crate::settings::{self, FileSettings, size};
use crate::sigterm::expect_pending_work;
use crate::unlocked::Unlocked;

type Object<'py> = Bound<'py, PyAny>;
type Slice = Vec<(u64, u64)>;

/// Says which tensor an array was refused as.
fn array_of<'py>(name: &str, object: &Object<'py>, file: &Path) -> PyResult<Array<'py>> {
    let py = object.py();
    Array::of(object)
        .and_then(|array| array.lend(file).map(drop).map(|()| array))
        .map_err(|error| PyErr::from_type(error.get_type(py), format!("tensor {name:?}: {}", error.value(py))))
}

#[pyclass(frozen, module = "gpusluice._native")]
pub(crate) struct Checkpoint(gpusluice::checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(path: &Object<'_>, settings: &FileSettings) -> PyResult<Self> {
        use gpusluice::checkpoint::Checkpoint;
        let py = path.py();
        if let Ok(list) = path.cast::<PyList>() {
            let files: Vec<_> =
                list.iter().map(|file| settings::path(&file).map(Into::into)).collect::<PyResult<_>>()?;
            return py.unlocked(|| Checkpoint::open_files(&files, &settings.0)).map(Self).or_raise();
        }
        let path = settings::path(path)?;
        py.unlocked(|| Checkpoint::open_with(path, &settings.0)).map(Self).or_raise()
    }

    #[getter]
    fn name(&self) -> &OsStr {
        self.0.path().as_os_str()
    }

    fn __len__(&self) -> usize {
        self.0.tensors().len()
    }

    /// A tensor's name, dtype as frameworks and as the header spell it, shape and bytes.
    fn tensor(&self, index: usize) -> PyResult<(&str, &str, &str, &[u64], u64)> {
        let it = self.0.tensors().get(index).ok_or_else(|| PyIndexError::new_err(index))?;
        Ok((&it.name, it.element.name(), it.element.code(), &it.shape, it.bytes))
    }

    fn metadata(&self) -> Option<&Metadata> {
        self.0.metadata()
    }

    fn load_into(&self, py: Python<'_>, targets: Vec<(String, Slice, Object<'_>)>) -> PyResult<Receipt> {
        let arrays: Vec<_> =
            targets.iter().map(|(name, _, object)| array_of(name, object, self.0.path())).collect::<PyResult<_>>()?;
        let targets = targets.iter().zip(&arrays).map(|((name, slice, _), array)| {
            Ok(Target::new(name, array.lend(self.0.path())?).slice(slice.iter().map(|&(start, stop)| start..stop)))
        });
        let targets = targets.collect::<PyResult<_>>()?;
        delivered(py.unlocked(|| self.0.load_into(targets)))
    }

    fn receipt(&self) -> Receipt {
        Receipt(self.0.receipt())
    }

    fn release(&self, py: Python<'_>) {
        py.unlocked(|| self.0.release());
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.unlocked(|| self.0.close()).or_raise()
    }
}

/// The receipt of `load_into`, with the names that it has passed over, as `load_state_dict` gives them.
#[pyclass(frozen, extends = Receipt, module = "gpusluice.checkpoint")]
pub(crate) struct LoadReceipt {
    /// Wanted, and not stored.
    #[pyo3(get)]
    missing_keys: Vec<String>,
    /// Stored, and not wanted.
    #[pyo3(get)]
    unexpected_keys: Vec<String>,
}

#[pymethods]
impl LoadReceipt {
    #[new]
    fn new(receipt: &Receipt, missing_keys: Vec<String>, unexpected_keys: Vec<String>) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Receipt(receipt.0.clone())).add_subclass(Self { missing_keys, unexpected_keys })
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let (receipt, names) = (Receipt(this.as_super().get().0.clone()), this.get());
        (this.get_type(), (receipt, &names.missing_keys, &names.unexpected_keys)).into_bound_py_any(this.py())
    }
}

/// `manner` is `blocking`, `background`, or `alone` for a file that is no part of a checkpoint.
#[pyfunction]
pub(crate) fn save_checkpoint<'py>(
    tensors: Vec<(String, String, Vec<u64>, Object<'py>)>,
    path: &Object<'py>,
    metadata: Option<Metadata>,
    max_shard_size: Option<&Object<'py>>,
    manner: &str,
    settings: &FileSettings,
) -> PyResult<Object<'py>> {
    let (py, path) = (path.py(), settings::path(path)?);
    let mut options = metadata.into_iter().fold(SaveOptions::new().files(settings.0.clone()), SaveOptions::metadata);
    if let Some(bytes) = max_shard_size {
        options = options.shard_bytes(size("max_shard_size", bytes)?);
    }
    let location = gpusluice::Location::from(&path);
    let arrays: Vec<_> =
        tensors.iter().map(|(name, .., object)| array_of(name, object, location.name())).collect::<PyResult<_>>()?;
    let sources = tensors.iter().zip(&arrays).map(|((name, dtype, shape, _), array)| {
        let unknown = || PyTypeError::new_err(format!("tensor {name:?}: safetensors has no dtype {dtype}"));
        Ok(TensorData::new(
            name,
            Element::from_name(dtype).ok_or_else(unknown)?,
            shape.as_slice(),
            array.lend(location.name())?,
        ))
    });
    let sources = sources.collect::<PyResult<_>>()?;
    match manner {
        "alone" => delivered(py.unlocked(|| options.save_alone(sources, &path)))?.into_bound_py_any(py),
        "background" => {
            expect_pending_work(py)?;
            Saving(py.unlocked(|| options.save_in_background(sources, &path)).or_raise()?).into_bound_py_any(py)
        }
        _ => delivered(py.unlocked(|| options.save(sources, &path)))?.into_bound_py_any(py),
    }
}

/// A save in the background. It goes on whether or not this object is kept, and the interpreter waits for it at exit.
#[pyclass(frozen, module = "gpusluice.checkpoint")]
pub(crate) struct Saving(gpusluice::checkpoint::Saving);

#[pymethods]
impl Saving {
    /// Whether it has ended, well or badly.
    fn done(&self) -> bool {
        self.0.done()
    }

    /// Waits until the checkpoint is durable, and returns the receipt or raises the error.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Receipt> {
        delivered(Ok(wait(py, timeout, |time| self.0.wait_for(time))?))
    }
}
