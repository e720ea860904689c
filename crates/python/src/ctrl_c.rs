//! Lets Ctrl-C stop a call that runs without the interpreter's lock.
//!
//! Asking Python would take that lock, and run the program's handlers, while the library holds locks of its own. So a
//! long call puts a handler in front of Python's, which sets a flag. Python still gets the signal, and raises
//! KeyboardInterrupt when the call has returned.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use gpusluice::device::Process;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

static WAS_PRESSED: AtomicBool = AtomicBool::new(false);
/// The handler that ours passes the signal on to, and whether it takes three arguments.
static NEXT: AtomicUsize = AtomicUsize::new(0);
static NEXT_TAKES_INFO: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this is the main thread of that process. A thread that forks becomes the child's.
    static IS_MAIN: Cell<Option<(Process, bool)>> = const { Cell::new(None) };
    /// What to put back when the call ends.
    static REPLACED: Cell<Option<libc::sigaction>> = const { Cell::new(None) };
}

/// Whether Ctrl-C would raise KeyboardInterrupt on this thread. A handler of the program's own may want the call to
/// finish, as one that saves a checkpoint before leaving does.
#[inline]
pub(crate) fn would_raise(py: Python<'_>) -> bool {
    static SIGNAL: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();
    let has_default_handler = || -> PyResult<bool> {
        let (handler_of, default) = SIGNAL.get_or_try_init(py, || -> PyResult<_> {
            // `signal.getsignal` takes a microsecond to wrap this one's answer.
            let module = py.import("_signal")?;
            Ok((module.getattr("getsignal")?.unbind(), module.getattr("default_int_handler")?.unbind()))
        })?;
        Ok(handler_of.call1(py, (libc::SIGINT,))?.is(default))
    };
    is_main_thread() && has_default_handler().unwrap_or(false)
}

fn is_main_thread() -> bool {
    if let Some((_, is_main)) = IS_MAIN.get().filter(|(process, _)| process.is_current()) {
        return is_main;
    }
    // SAFETY: neither call takes anything.
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    IS_MAIN.set(Some((Process::current(), is_main)));
    is_main
}

/// Runs `call`, on the main thread, so that Ctrl-C stops it.
#[inline]
pub(crate) fn stoppable<T>(call: impl FnOnce() -> T) -> T {
    struct PutBack;
    impl Drop for PutBack {
        fn drop(&mut self) {
            REPLACED.take().inspect(set_action);
        }
    }
    let _put_back = PutBack;
    gpusluice::interruptible(was_pressed, call)
}

/// The first question of a call sets the handler, so a short call makes no system call for it.
fn was_pressed() -> bool {
    if REPLACED.get().is_none() {
        let current = action_of(libc::SIGINT);
        WAS_PRESSED.store(false, SeqCst);
        REPLACED.set(Some(current));
        // A child that another thread forked during a call has ours already.
        let ours = on_signal as *const () as usize;
        if ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&current.sa_sigaction) {
            NEXT.store(current.sa_sigaction, SeqCst);
            NEXT_TAKES_INFO.store(current.sa_flags & libc::SA_SIGINFO != 0, SeqCst);
            set_action(&libc::sigaction {
                sa_sigaction: ours,
                sa_flags: current.sa_flags | libc::SA_SIGINFO,
                ..current
            });
        }
    }
    WAS_PRESSED.load(SeqCst)
}

pub(crate) fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, and the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current);
        current
    }
}

fn set_action(action: &libc::sigaction) {
    // SAFETY: the action is the one that was there, or ours.
    unsafe { libc::sigaction(libc::SIGINT, action, std::ptr::null_mut()) };
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let next = NEXT.load(SeqCst);
    // SAFETY: `next` was this signal's handler, of the kind that its flags named.
    unsafe {
        if NEXT_TAKES_INFO.load(SeqCst) {
            std::mem::transmute::<usize, WithInfo>(next)(signal, info, context);
        } else {
            std::mem::transmute::<usize, Plain>(next)(signal);
        }
    }
    // Afterwards, so that Python has the signal by the time that the call returns.
    WAS_PRESSED.store(true, SeqCst);
}
