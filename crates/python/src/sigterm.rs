//! A last call into Python before SIGTERM ends the process.
//!
//! A handler written in Python would wait for the main thread, which may be stuck. So the call runs on a thread of its own.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use gpusluice_fork::PerProcess;
use pyo3::prelude::*;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use crate::ctrl_c::action_of;

/// After this long without the interpreter's lock, the process ends without the call.
const LOCK_SECONDS: u32 = 5;

/// Set by the signal or by the process's own exit, whichever comes first. The other must not cut it short.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Comes before work that outlasts its call, which a daemonic child of multiprocessing must finish on SIGTERM.
pub(crate) fn expect_pending_work(py: Python<'_>) -> PyResult<()> {
    static WAS_EXPECTED: PerProcess<AtomicBool> = PerProcess::new();
    if !WAS_EXPECTED.get().swap(true, SeqCst) {
        py.import("gpusluice._exit")?.call_method0("finish_on_sigterm_if_daemon")?;
    }
    Ok(())
}

/// Makes SIGTERM run `call` before it ends the process. Returns false, and does nothing, if the signal has a handler already.
#[pyfunction]
pub(crate) fn call_before_sigterm(call: Py<PyAny>) -> PyResult<bool> {
    if action_of(SIGTERM).sa_sigaction != libc::SIG_DFL {
        return Ok(false);
    }
    let mut signals = Signals::new([SIGTERM])?;
    gpusluice_fork::spawn("sluice-sigterm", move || {
        signals.forever().next();
        if IS_ENDING.swap(true, SeqCst) {
            return;
        }
        // SAFETY: SIGALRM only ends the process sooner.
        unsafe { libc::alarm(LOCK_SECONDS) };
        Python::attach(|py| {
            // SAFETY: it cancels that alarm.
            unsafe { libc::alarm(0) };
            _ = call.call0(py).map_err(|error| error.print(py));
        });
        _ = signal_hook::low_level::emulate_default_handler(SIGTERM);
    })?;
    Ok(true)
}

/// Cancels that call, and ignores the signal from now on. Returns false if the signal has come, and is ending the process.
#[pyfunction]
pub(crate) fn ignore_sigterm() -> bool {
    !IS_ENDING.swap(true, SeqCst)
}
