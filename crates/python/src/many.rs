//! `gpusluice.read_many` and `write_many`, and the native half of `load_npy`.

use std::path::Path;

use gpusluice::{Buffer, FileOptions, Location, ManyFiles};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::array::Array;
use crate::error::OrRaise;
use crate::file::File;
use crate::job::{Job, Started};
use crate::policy::delivered;
use crate::receipt::Receipt;
use crate::settings::{self, FileSettings, common, file_options, unsigned};
use crate::sigterm::expect_pending_work;
use crate::unlocked::Unlocked;

type Object<'py> = Bound<'py, PyAny>;

enum Given<'py> {
    Named(Location),
    Open(Bound<'py, File>),
}

impl Given<'_> {
    fn name(&self) -> &Path {
        match self {
            Self::Named(location) => location.name(),
            Self::Open(file) => file.get().file.path(),
        }
    }

    fn add_to<'a>(&self, files: &mut ManyFiles<'a>, buffer: Buffer<'a>, offset: u64) -> PyResult<()> {
        match self {
            Self::Named(location) => files.add(location, buffer, offset),
            Self::Open(file) => files.add_open(&file.get().file, buffer, offset).or_raise()?,
        }
        Ok(())
    }
}

/// Each entry's file, array and offset.
fn entries_of<'py>(entries: &Object<'py>, background: bool) -> PyResult<Vec<(Given<'py>, Array<'py>, u64)>> {
    let entry = |entry: PyResult<Object<'py>>| {
        let entry = entry?;
        let is_sequence = entry.is_instance_of::<PyTuple>() || entry.is_instance_of::<PyList>();
        if !(is_sequence && matches!(entry.len()?, 2 | 3)) {
            return Err(PyTypeError::new_err(format!(
                "an entry is (path, buf) or (path, buf, offset), not {}",
                shortened(&entry)?
            )));
        }
        let file = match entry.get_item(0)?.cast_into::<File>() {
            Ok(file) => Given::Open(file),
            Err(other) => Given::Named(settings::path(&other.into_inner())?.into()),
        };
        let rest = || {
            let offset = if entry.len()? == 3 { unsigned("offset", entry.get_item(2)?.extract()?)? } else { 0 };
            let buf = entry.get_item(1)?;
            Ok((if background { Array::on(&buf, None) } else { Array::of(&buf) }?, offset))
        };
        let (array, offset) = rest().map_err(|error| naming(entries.py(), error, file.name()))?;
        Ok((file, array, offset))
    };
    entries.try_iter()?.map(entry).collect()
}

fn shortened(object: &Object<'_>) -> PyResult<String> {
    object.py().import("reprlib")?.call_method1("repr", (object,))?.extract()
}

/// The same kind of error, with the file that it is about.
fn naming(py: Python<'_>, error: PyErr, file: &Path) -> PyErr {
    if !error.is_instance_of::<pyo3::exceptions::PyException>(py) {
        return error;
    }
    PyErr::from_type(error.get_type(py), format!("{}: {}", file.display(), error.value(py)))
}

type Blocking = fn(&FileOptions, ManyFiles) -> gpusluice::Result<gpusluice::Receipt>;
type InBackground = fn(&FileOptions, ManyFiles<'static>) -> gpusluice::Result<gpusluice::Job>;

fn many(
    entries: &Object<'_>,
    options: &FileOptions,
    background: bool,
    calls: (Blocking, InBackground),
) -> PyResult<Started<Receipt, Job>> {
    let (py, entries) = (entries.py(), entries_of(entries, background)?);
    if background {
        let mut files = ManyFiles::new();
        for (file, array, offset) in entries {
            file.add_to(&mut files, array.keep(file.name())?, offset)?;
        }
        expect_pending_work(py)?;
        return py.unlocked(|| calls.1(options, files)).map(|job| Started::Job(Job(job))).or_raise();
    }
    let mut files = ManyFiles::new();
    for (file, array, offset) in &entries {
        file.add_to(&mut files, array.lend(file.name())?, *offset)?;
    }
    delivered(py.unlocked(|| calls.0(options, files))).map(Started::Ended)
}

/// Fills each buffer from its file in one call, with every drive busy at once, and returns one receipt.
///
/// An entry is `(path, buf)` or `(path, buf, offset)`, and an open File may stand for the path. With `background` it
/// returns a Job at once.
#[pyfunction]
#[pyo3(signature = (entries, route = "auto", policy = None, *, background = false, threads = None, storage_options = None))]
pub(crate) fn read_many(
    entries: &Object<'_>,
    route: &str,
    policy: Option<&Object<'_>>,
    background: bool,
    threads: Option<i64>,
    storage_options: Option<&Object<'_>>,
) -> PyResult<Started<Receipt, Job>> {
    let options = file_options(common(route, policy, None, None, storage_options)?, threads)?;
    many(entries, &options, background, (FileOptions::read_many, FileOptions::read_many_in_background))
}

/// Writes each buffer to its file in one call, with every drive busy at once, and returns one receipt.
///
/// An entry is `(path, buf)`, which replaces what the file held, or `(File, buf, offset)`. With `background` it returns
/// a Job at once.
#[pyfunction]
#[pyo3(signature = (entries, route = "auto", policy = None, *, background = false, threads = None))]
pub(crate) fn write_many(
    entries: &Object<'_>,
    route: &str,
    policy: Option<&Object<'_>>,
    background: bool,
    threads: Option<i64>,
) -> PyResult<Started<Receipt, Job>> {
    let options = file_options(common(route, policy, None, None, None)?, threads)?;
    many(entries, &options, background, (FileOptions::write_many, FileOptions::write_many_in_background))
}

/// .npy files whose headers have been read.
#[pyclass(frozen, module = "gpusluice._native")]
pub(crate) struct NpyFiles(gpusluice::NpyFiles);

#[pymethods]
impl NpyFiles {
    #[new]
    fn new(py: Python<'_>, paths: Vec<Object<'_>>, settings: &FileSettings) -> PyResult<Self> {
        let paths: Vec<_> = paths.iter().map(settings::path).collect::<PyResult<_>>()?;
        py.unlocked(|| settings.0.open_npy(paths)).map(Self).or_raise()
    }

    /// Each array's dtype, shape, and whether it is in Fortran order.
    fn headers(&self) -> Vec<(&str, &[u64], bool)> {
        self.0.headers().iter().map(|header| (header.dtype.name(), &header.shape[..], header.fortran_order)).collect()
    }

    fn load_into(&self, py: Python<'_>, arrays: Vec<Object<'_>>) -> PyResult<Receipt> {
        let arrays: Vec<_> = arrays.iter().map(Array::of).collect::<PyResult<_>>()?;
        let buffers = arrays.iter().map(|array| array.lend(Path::new(""))).collect::<PyResult<_>>()?;
        delivered(py.unlocked(|| self.0.load_into(buffers)))
    }
}
