//! Holding `fork` back until no call is in flight, since the child would inherit that call's locks and never its thread.

use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A call may be waiting for the thread that forks.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(50);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn before() {
    let started = Instant::now();
    FORKS.fetch_add(1, SeqCst);
    while CALLS.load(SeqCst) > 0 && started.elapsed() < LONGEST_WAIT {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    CALLS.store(0, SeqCst);
}

/// Work that a fork waits for.
pub(crate) struct InCall(());

impl InCall {
    /// Lets any fork that is waiting go first.
    pub(crate) fn begin() -> Self {
        static ONCE: Once = Once::new();
        // SAFETY: the library is never unloaded.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
        loop {
            let call = Self::go_on();
            if FORKS.load(SeqCst) == 0 {
                return call;
            }
            drop(call);
            std::thread::sleep(PAUSE);
        }
    }

    /// For work that a call in flight hands to another thread.
    pub(crate) fn go_on() -> Self {
        CALLS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for InCall {
    fn drop(&mut self) {
        let _ = CALLS.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }
}
