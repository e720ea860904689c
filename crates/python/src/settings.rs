//! Paths, sizes and names, as Python programs pass them.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::invalid;

/// Whatever the built-in `open` takes as a name, `bytes` included.
pub(crate) fn path(given: &Bound<'_, PyAny>) -> PyResult<PathBuf> {
    given.py().import("os")?.call_method1("fsdecode", (given,))?.extract()
}

pub(crate) fn named<T: FromStr<Err: Display>>(text: &str) -> PyResult<T> {
    text.parse().map_err(invalid)
}

/// A number of bytes, or a text such as `"1.5GiB"`.
pub(crate) fn size(what: &str, given: &Bound<'_, PyAny>) -> PyResult<u64> {
    match given.cast::<PyString>() {
        Ok(text) => gpusluice::parse_size(text.to_str()?).map_err(|error| invalid(format!("{what}: {error}"))),
        Err(_) => unsigned(what, given.extract()?),
    }
}

#[inline]
pub(crate) fn unsigned(what: &str, number: i64) -> PyResult<u64> {
    number.try_into().map_err(|_| invalid(format!("{what} is {number}, and cannot be negative")))
}

pub(crate) fn seconds(what: &str, number: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(number).map_err(|_| invalid(format!("{what} is {number}, not a number of seconds")))
}

/// How the files of a checkpoint or a store are opened.
#[pyclass(frozen, module = "gpusluice._native")]
pub(crate) struct Settings(pub(crate) gpusluice::FileOptions);

#[pymethods]
impl Settings {
    #[new]
    pub(crate) fn new(
        route: &str,
        policy: Option<&Bound<'_, PyAny>>,
        pinned: Option<&Bound<'_, PyAny>>,
        threads: Option<i64>,
    ) -> PyResult<Self> {
        let mut options = gpusluice::FileOptions::new().route(named(route)?);
        if let Some(policy) = policy {
            options = options.policy(crate::policy::policy(policy)?);
        }
        if let Some(pinned) = pinned {
            options = options.pinned(size("pinned", pinned)?);
        }
        if let Some(threads) = threads {
            options = options.threads(unsigned("threads", threads)? as usize);
        }
        Ok(Self(options))
    }
}
