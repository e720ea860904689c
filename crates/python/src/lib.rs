//! `gpusluice._native`: the library's types for Python. Loading it makes no CUDA call and starts no thread.

mod array;
mod checkpoint;
mod ctrl_c;
mod distributed;
mod error;
mod file;
mod job;
mod kv;
mod kv_layers;
mod location;
mod logging;
mod many;
mod policy;
mod ranges;
mod receipt;
mod search;
mod settings;
mod sigterm;
mod stream;
mod table;
mod unlocked;
mod volume;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::array::torch_stream;
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, LoadReceipt, Saving, save_checkpoint};
    #[pymodule_export]
    use crate::distributed::{
        Lock, Snapshot, checksums, release_snapshots, save_bytes, save_parts, with_framework_bytes,
    };
    #[pymodule_export]
    use crate::file::{File, open};
    #[pymodule_export]
    use crate::job::{Job, finish_jobs};
    #[pymodule_export]
    use crate::kv::{Hold, KvJob, KvStore, Pager};
    #[pymodule_export]
    use crate::location::{is_url, join_url, list_objects, name_of, remove_object, require_local, write_object};
    #[pymodule_export]
    use crate::many::{NpyFiles, read_many, write_many};
    #[pymodule_export]
    use crate::policy::{Excluded, Flagged, Policy};
    #[pymodule_export]
    use crate::receipt::{Receipt, merge_receipts};
    #[pymodule_export]
    use crate::search::VectorIndex;
    #[pymodule_export]
    use crate::settings::FileSettings;
    #[pymodule_export]
    use crate::sigterm::{call_before_sigterm, ignore_sigterm};
    #[pymodule_export]
    use crate::table::{Table, TableOpener};
    #[pymodule_export]
    use crate::volume::Volume;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The first call sets the fork handlers. No Python thread can fork during this one.
    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        drop(gpusluice::device::InCall::begin());
        crate::logging::start();
        Ok(())
    }

    /// Unpins the pages of files that were dropped unclosed. It waits for running kernels.
    #[pyo3::pyfunction]
    fn release_retired(py: pyo3::Python<'_>) {
        crate::unlocked::Unlocked::unlocked(py, gpusluice::device::release_retired);
    }

    /// Prints a failure that cannot be raised to anyone, and makes the exit status fail.
    #[pyo3::pyfunction]
    fn report_failure(message: &str) {
        gpusluice::unreported::report(message);
    }

    /// Prints the failures that nobody has asked for, and says whether the exit status must fail.
    #[pyo3::pyfunction]
    fn report_remaining_failures() -> bool {
        gpusluice::unreported::report_remaining()
    }

    /// `gpusluice::stats`, as JSON.
    #[pyo3::pyfunction]
    fn stats(py: pyo3::Python<'_>) -> pyo3::PyResult<String> {
        serde_json::to_string(&crate::unlocked::Unlocked::unlocked(py, gpusluice::stats)).map_err(crate::error::invalid)
    }

    /// The bytes of files that this process holds pinned. Staging and queues are not counted.
    #[pyo3::pyfunction]
    fn pinned_bytes() -> u64 {
        gpusluice::pinned_bytes()
    }
}
