"""Finishing pending work when the process ends, so that no write is lost with an exit status of 0."""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable

from gpusluice import _native

# The calls that close this process's writable objects, oldest first.
_unclosed: dict[object, Callable[[], None]] = {}
_catches_sigterm = False


def close_in_the_end(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` when `owner` is collected or this process ends. A failure is printed and fails the exit status."""
    key = object()
    _unclosed[key] = close
    weakref.finalize(owner, _close, key).atexit = False
    finish_on_sigterm_if_daemon()


def finish_on_sigterm_if_daemon() -> None:
    """SIGTERM is how multiprocessing ends a daemonic child when all is well, as on leaving `with Pool()`."""
    global _catches_sigterm
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.current_process().daemon:
        _catches_sigterm |= _native.call_before_sigterm(_finish_pending_work)


def _stop_catching_sigterm() -> None:
    global _catches_sigterm
    # Python does not know of our handler, but it does of one that the program has set since.
    if _catches_sigterm and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _catches_sigterm = False


def _close(key: object) -> None:
    if close := _unclosed.pop(key, None):
        _reporting("closing an object that was left open", close)


def _reporting(what: str, call: Callable[[], None]) -> None:
    try:
        call()
    except KeyboardInterrupt:
        _native.report_failure(f"{what} was interrupted, so writes may be lost")
    except Exception as error:
        _native.report_failure(f"{what} failed: {error}")


def _finish_pending_work() -> None:
    _reporting("waiting for jobs and saves at exit", _native.finish_jobs)
    for key in reversed(list(_unclosed)):
        _close(key)


def _finish() -> None:
    if _catches_sigterm and not _native.ignore_sigterm():
        # The signal's own thread is finishing the work, and will end the process.
        threading.Event().wait()
    _finish_pending_work()
    _stop_catching_sigterm()


def _finish_multiprocessing_child() -> None:
    # Its other threads may still be writing, and multiprocessing joins them only after its finalizers.
    sys.modules["threading"]._shutdown()
    _finish()
    if _native.report_remaining_failures():
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _reporting("flushing output", stream.flush)
        os._exit(1)


def _watch_multiprocessing_child(_: object = None) -> None:
    """multiprocessing ends a forked child with `os._exit`, after its own finalizers. The lowest priority runs last."""
    sys.modules["multiprocessing.util"].Finalize(None, _finish_multiprocessing_child, exitpriority=-sys.maxsize)


def _watch_once_started() -> None:
    """A child of multiprocessing clears its finalizers as it starts, and then runs these."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_watch_once_started, _watch_multiprocessing_child)


def _after_fork() -> None:
    _unclosed.clear()
    # The thread that answers the signal has stayed in the parent.
    _stop_catching_sigterm()
    _watch_once_started()


atexit.register(_finish)
os.register_at_fork(after_in_child=_after_fork)
if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
    _watch_multiprocessing_child()
else:
    # A forkserver's child imports the program's main module after the fork, and before it knows its parent.
    _watch_once_started()
