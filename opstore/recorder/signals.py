"""Synchronous signal handling, so that no signal can interrupt a commit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_BLOCKED_SIGNALS = {*STOP_SIGNALS, signal.SIGCHLD, signal.SIGIO, signal.SIGALRM}
_MIN_TIMEOUT_SECONDS = 1e-6


def wake_main_thread(signal_number: int = signal.SIGIO, _frame: object = None) -> None:
    """Send `signal_number` to the main thread. It also serves as a signal handler."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal_number)


@contextmanager
def block_signals() -> Iterator[None]:
    """Block the signals that `wait_for_signal` accepts, and discard pending ones on exit.

    Call it on the main thread.
    """
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    blocked_signals = _BLOCKED_SIGNALS - {signal.SIGHUP} if is_under_nohup else _BLOCKED_SIGNALS
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    # Threads that are running already, such as numpy's, do not share the mask.
    previous_handlers = {
        signal_number: signal.signal(signal_number, wake_main_thread)
        for signal_number in blocked_signals
    }
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        while signal.sigtimedwait(blocked_signals, 0):
            pass
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def wait_for_signal(timeout_seconds: float | None = None) -> signal.struct_siginfo:
    """Return the next blocked signal, or SIGALRM after `timeout_seconds`."""
    # Python's sigtimedwait returns a spurious signal if it times out while the process is stopped.
    if timeout_seconds is not None:
        signal.setitimer(signal.ITIMER_REAL, max(timeout_seconds, _MIN_TIMEOUT_SECONDS))
    return signal.sigwaitinfo(_BLOCKED_SIGNALS)
