"""The terminal browser: the time to its first screen, and to its answer to a key."""

import os
import pty
import select
import signal
import statistics
import subprocess
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    COMPARISON_HEADER,
    Row,
    Target,
    build_latency_row,
)
from tools.benchmark.timing import Argv, Measurement, build_argv, build_time_row

_TIMEOUT_SECONDS = 300


@contextmanager
def start_on_terminal(argv: Argv) -> Iterator[int]:
    """Run `argv` on a terminal of 80 by 24 cells, and yield the descriptor of its other end."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(argv, **streams, env=environment, start_new_session=True) as process:
        os.close(terminal)
        try:
            yield screen
        finally:
            process.send_signal(signal.SIGKILL)
            os.close(screen)


def wait_for_text(screen: int, text: bytes) -> float:
    """Return the seconds until `text` is written to the terminal."""
    start_time, output = time.perf_counter(), b""
    while text not in output:
        if not select.select([screen], [], [], _TIMEOUT_SECONDS)[0]:
            raise SystemExit(f"{text!r} did not appear")
        output = output[-len(text) :] + os.read(screen, 1 << 16)
    return time.perf_counter() - start_time


def time_keys(argv: Argv, steps: list[tuple[bytes, bytes]], run_count: int = 3) -> list[float]:
    """Return the median seconds of each step: a key to send, and the text that answers it."""
    runs = []
    for _ in range(run_count):
        with start_on_terminal(argv) as screen:
            runs.append([])
            for key, text in steps:
                os.write(screen, key)
                runs[-1].append(wait_for_text(screen, text))
                time.sleep(0.3)
                while select.select([screen], [], [], 0)[0]:
                    os.read(screen, 1 << 16)
    return [statistics.median(seconds) for seconds in zip(*runs, strict=True)]


def measure_browser(bench: Bench) -> Iterator[Row]:
    """Yield the times of `opstore browse`, beside `perf report`'s first screen."""
    yield COMPARISON_HEADER
    bench.reset_store("deep", "symbols")
    steps = [(b"", b"runtime."), (b"j", b"%"), (b"\r", b"<- ")]
    first, move, calls = time_keys(build_argv("opstore", "browse", "deep"), steps)
    [peer] = time_keys(["perf", "report", "-i", bench.get_input("deep")], [(b"", b"compile")], 1)
    [large] = time_keys(build_argv("opstore", "browse", "symbols"), [(b"", b"huge_function")])
    yield build_time_row(
        "first screen, `deep`: `report`", Measurement(first), Measurement(peer), Target(10), True
    )
    yield build_latency_row("first screen, `symbols`", large)
    yield build_latency_row("an arrow key", move, 0.1)
    yield build_latency_row("Enter: callers and callees", calls, 0.1)
