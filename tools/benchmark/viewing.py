"""Writing the page, and using it in Chromium."""

import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path

lazy from playwright.sync_api import sync_playwright

from tools.benchmark.bench import Bench
from tools.benchmark.results import (
    COMPARISON_HEADER,
    Row,
    Target,
    build_latency_row,
    format_outcome,
)
from tools.benchmark.timing import (
    Measurement,
    build_argv,
    build_time_row,
    run_commands,
)

_RUN_COUNT = 5
# A task queued from an animation frame runs once that frame is painted.
_PAINT_PROMISE = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)
# The page renders only after it has decompressed its data.
_RENDER_PROMISE = """new Promise(function poll(done) {
    document.getElementById("graph") ? done() : setTimeout(poll, 1, done);
})"""
_ZOOM = """
    const graph = document.getElementById("graph"), {left, top} = graph.getBoundingClientRect();
    graph.dispatchEvent(new MouseEvent("click", {clientX: left + 5, clientY: top + 28}));
"""
_SEARCH = """
    const search = document.getElementById("search");
    search.value = "alloc";
    search.dispatchEvent(new Event("input"));
"""
_SET_STATE = """
    const state = new URLSearchParams(location.hash.slice(1));
    for (const [name, value] of new URLSearchParams("{}")) state.set(name, value);
    history.pushState(null, "", "#" + state);
    dispatchEvent(new PopStateEvent("popstate"));
"""
_ACTIONS = {
    "zoom": _ZOOM,
    "search": _SEARCH,
    "time selection": _SET_STATE.format("zoom=&time=5,40"),
    "switch to Inverted": _SET_STATE.format("time=&inverted=1"),
    "switch to Map": _SET_STATE.format("view=map"),
    "time selection in Map": _SET_STATE.format("time=5,35"),
}


def measure_viewer(bench: Bench) -> Iterator[Row]:
    """Yield the time to write the page, its size, and its latencies in Chromium."""
    yield COMPARISON_HEADER
    bench.reset_store("deep")
    page, pprof_path = bench.directory / "deep.html", bench.directory / "deep.pb.gz"
    run_commands(
        build_argv("opstore", "export", "deep", "--to", "pprof", "-o", pprof_path, "--force")
    )
    view_argv = build_argv("opstore", "view", "deep", "-o", page, "--force")
    run_commands(["go", "tool", "-n", "pprof"])  # Go builds the tool on its first use.
    opstore_seconds, pprof_seconds = _measure_medians(
        lambda: (run_commands(view_argv).seconds, _time_pprof_server(pprof_path))
    )
    label = "`view -o`: `go tool pprof -http`, to its first flame graph"
    sides = Measurement(opstore_seconds), Measurement(pprof_seconds)
    yield build_time_row(label, *sides, Target(2), is_perf=False)
    size_mb = page.stat().st_size / 1e6
    yield Row(
        ("the page's size", f"{size_mb:.1f} MB", "", "", format_outcome("10 MB", size_mb <= 10))
    )
    first_paint, *latencies = _time_page_actions(page)
    yield build_latency_row("first paint of the flame graph", first_paint / 1000, 1)
    for label, milliseconds in zip(_ACTIONS, latencies, strict=True):
        yield build_latency_row(label, milliseconds / 1000, None if "to Map" in label else 0.1)


def _measure_medians(measure_once: Callable[[], tuple[float, ...]]) -> list[float]:
    return list(
        map(statistics.median, zip(*(measure_once() for _ in range(_RUN_COUNT)), strict=True))
    )


def _time_pprof_server(profile: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = ["go", "tool", "pprof", f"-http=127.0.0.1:{port}", "-no_browser", profile]
    start_time = time.perf_counter()
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                if _has_served(port):
                    return time.perf_counter() - start_time
                time.sleep(0.01)
        finally:
            server.terminate()
    raise SystemExit("go tool pprof ended before it served a flame graph")


def _has_served(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/ui/flamegraph")
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"go tool pprof answered with status {response.status}")
        # The page has hundreds of MB, and later children would inherit this process's peak memory.
        return sum(map(len, iter(lambda: response.read(1 << 20), b""))) > 0
    except ConnectionRefusedError:
        return False
    finally:
        connection.close()


def _time_page_actions(path: Path) -> list[float]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def measure_once() -> tuple[float, ...]:
            with browser.new_page() as page:
                page.goto(f"{path.as_uri()}#view=flame")
                page.evaluate(_RENDER_PROMISE)
                times = [page.evaluate(_PAINT_PROMISE)]
                for label, action in _ACTIONS.items():
                    timing_script = f"const start = performance.now(); {action} return await {_PAINT_PROMISE} - start"
                    times.append(page.evaluate(f"async () => {{ {timing_script} }}"))
                    if label == "search" and not page.is_visible("#matched"):
                        raise SystemExit("the page did not search")
                    if label == "zoom" and "zoom=" not in page.evaluate("location.hash"):
                        raise SystemExit("the page did not zoom")
                return tuple(times)

        return _measure_medians(measure_once)
