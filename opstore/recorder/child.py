"""The recorded command: forked immediately, but blocked before exec until the events are open."""

import errno
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence

from opstore.errors import OpstoreError
from opstore.model.metadata import RunTotals
from opstore.recorder.signals import STOP_SIGNALS, wait_for_signal

_SI_KERNEL = 0x80
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


class Child:
    """A forked child process that executes `argv` when `start` is called.

    Create it before blocking signals or raising limits, so that the command inherits neither.
    """

    def __init__(self, argv: Sequence[str], variables: Mapping[str, str] = {}) -> None:
        """`variables` are set on top of the environment that this process started with."""
        self.program = argv[0]
        if _is_missing(self.program):  # Otherwise the recording would be announced first.
            raise OpstoreError(f"cannot run {self.program}: {os.strerror(errno.ENOENT)}")
        self.has_started = False
        self.totals: RunTotals | None = None
        """Set by `poll_status` once the command has exited."""
        self._start_time = self._exit_time = 0.0
        # The main thread may be in a commit when the command exits.
        self._exit_watcher = threading.Thread(target=self._note_exit_time, daemon=True)
        start_reader, self._start_writer = os.pipe()
        self._error_reader, error_writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._start_writer)
                # Python ignores these, and a program would inherit that.
                for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(signal_number, signal.SIG_DFL)
                environment = dict(_read_initial_environment())
                for name, value in variables.items():
                    environment[os.fsencode(name)] = os.fsencode(value)
                if os.read(start_reader, 1):
                    os.execvpe(argv[0], list(argv), environment)
            except (OSError, ValueError) as error:
                os.write(error_writer, (getattr(error, "strerror", None) or str(error)).encode())
            finally:
                os._exit(127)
        os.close(start_reader)
        os.close(error_writer)

    def start(self) -> None:
        """Let the child call exec. Raise `OpstoreError` if exec fails."""
        self._exit_watcher.start()
        self._start_time = time.monotonic()
        os.write(self._start_writer, b"!")
        if error_message := os.read(self._error_reader, 256).decode():
            raise OpstoreError(f"cannot run {self.program}: {error_message}")
        self.has_started = True

    def poll_status(self) -> int | None:
        """Return the exit status as a shell gives it, or None while the command runs."""
        if not self.totals and os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            if self._start_time:
                self._exit_watcher.join()
            _, status, usage = os.wait4(self.pid, 0)
            exit_code = os.waitstatus_to_exitcode(status)
            self.totals = RunTotals(
                round(self._exit_time - self._start_time, 6),
                round(usage.ru_utime, 6),
                round(usage.ru_stime, 6),
                exit_code if exit_code >= 0 else 128 - exit_code,
            )
        return self.totals.status if self.totals else None

    def _note_exit_time(self) -> None:
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._exit_time = time.monotonic()

    def forward_signal(self, signal_info: signal.struct_siginfo) -> bool:
        """Send a signal to the command and return True.

        Return False for a keyboard signal such as Ctrl-C, which the terminal has already
        delivered.
        """
        if signal_info.si_code == _SI_KERNEL and signal_info.si_signo in _KEYBOARD_SIGNALS:
            return False
        if self.poll_status() is None:
            os.kill(self.pid, signal_info.si_signo)
        return True

    def wait(self) -> int:
        """Forward stop signals until the command exits, and return its status.

        Signals must be blocked.
        """
        while (status := self.poll_status()) is None:
            if (signal_info := wait_for_signal()).si_signo in STOP_SIGNALS:
                self.forward_signal(signal_info)
        return status

    def close(self) -> None:
        """Close the pipes. A child that was never started exits."""
        os.close(self._start_writer)
        os.close(self._error_reader)


def _is_missing(program: str) -> bool:
    """Return whether `program` certainly does not exist. Only exec can tell if it may be run."""
    for directory in [""] if os.path.sep in program else os.get_exec_path():
        try:
            os.stat(os.path.join(directory, program))
        except FileNotFoundError:
            continue
        except OSError:
            return False
        return False
    return True


def _read_initial_environment() -> Mapping[bytes, bytes]:
    """Return the environment at exec time. In the C locale, Python adds LC_CTYPE to `os.environ`."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return os.environb
    return {name: value for name, _, value in entries if name}
