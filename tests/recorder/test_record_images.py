"""A recorder reads binaries through their processes, even if their paths are deleted or replaced."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.commands import count_by_symbol, run_checked
from tests.support.programs import capture_output
from tests.support.recorders import (
    FAULTS,
    build_pages,
    build_unshare_command,
    count_touches,
    run_recorder,
    start_process,
    start_recorder,
    wait_until,
)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """The same code, with touch() under two names."""
    return [build_pages(tmp_path_factory.mktemp(name), name) for name in ("touch", "other")]


@pytest.fixture
def app(builds, project):
    return Path(shutil.copy2(builds[0], project / "app"))


def count_touches_by_build():
    return count_touches(), count_touches(symbol="other")


def wait_until_opened(process, binary):
    """Wait until the recorder has seen the binary mapped."""

    def is_open():
        with suppress(FileNotFoundError):
            return any(
                os.readlink(fd) == str(binary) for fd in Path(f"/proc/{process.pid}/fd").iterdir()
            )

    wait_until(is_open)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_binary_changed_before_recording_is_symbolized(app, builds, change):
    with start_process(app, "pause", "touch", 80) as program:
        program.read_line()
        app.unlink()
        if change == "replaced":
            shutil.copy(builds[1], app)
        with start_recorder(*FAULTS, "-p", program.pid) as process:
            program.resume()
            assert process.finish() == 0
    assert count_touches_by_build() == (80, 0)


def test_binary_replaced_while_running_keeps_its_symbols(app, builds):
    script = f"{app} pause touch 80; {app} touch 7"
    with start_recorder(*FAULTS, "--", "sh", "-c", script) as process:
        process.read_line()
        wait_until_opened(process, app)
        os.rename(shutil.copy(builds[1], "new"), app)
        process.resume()
        assert process.finish() == 0
    assert count_touches_by_build() == (80, 7)


def test_binary_overwritten_while_running_keeps_its_symbols(app, builds):
    # The kernel refuses writes to a program that it started, but not to one that the loader did.
    loader = re.search(r"interpreter: (.*)]", capture_output("readelf", "-l", app))[1]
    script = f"{loader} {app} touch 80 pause touch 5; {app} touch 7"
    with start_recorder(*FAULTS, "--", "sh", "-c", script) as process:
        wait_until(lambda: count_touches() == 80)
        with app.open("r+b") as file:
            file.write(builds[1].read_bytes())
        process.resume()
        assert process.finish() == 0
    assert count_touches_by_build() == (85, 7)


def test_binary_overwritten_by_an_older_file_never_gets_its_symbols(app, builds):
    script = f"{app} touch 80 pause; cp -p {builds[1]} {app}; {app} touch 7"
    with start_recorder(*FAULTS, "--", "sh", "-c", script) as process:
        process.read_line()
        wait_until_opened(process, app)
        process.resume()
        assert process.finish() == 0
    assert count_touches_by_build() in [(0, 7), (80, 7)]


def test_memfd_is_symbolized(app):
    script = f"""import ctypes, os, pathlib
file = ctypes.CDLL(None).memfd_create(b"program", 0)
os.write(file, pathlib.Path("{app}").read_bytes())
os.execve(file, ["program", "touch", "80", "pause"], {{}})"""
    with start_recorder(*FAULTS, "--", sys.executable, "-c", script) as process:
        wait_until(lambda: count_touches("image:*memfd:program*") == 80)
        process.resume()
        assert process.finish() == 0
    assert count_touches_by_build() == (80, 0)


def test_container_binaries_at_the_same_path_are_distinguished(builds, project):
    (project / "root").mkdir()
    script = 'mount -t tmpfs none root; cp "$0" root/app; exec root/app touch $1 pause'
    container = " ".join(f"'{argument}'" for argument in build_unshare_command(script))
    script = f"{container} {builds[0]} 80; {container} {builds[1]} 7"
    with start_recorder(*FAULTS, "--", "sh", "-c", script) as process:
        for expected in (80, 87):
            wait_until(lambda total=expected: sum(count_touches_by_build()) == total)
            process.resume()
        assert process.finish() == 0
    assert count_touches_by_build() == (80, 7)


@pytest.mark.parametrize("initial_map", [None, "1000 10 unrelated\n"])
@pytest.mark.parametrize("end_trigger", ["exit", "epoch"])
def test_late_jit_map_symbolizes_earlier_samples(app, initial_map, end_trigger):
    with start_recorder(*FAULTS, "--name", "s", "--", app, "pause", "jit", 80, "pause") as process:
        perf_map = Path(f"/tmp/perf-{process.read_line()}.map")
        try:
            if initial_map:
                perf_map.write_text(initial_map)
            process.resume()
            address = process.read_line()
            wait_until(lambda: count_touches("image:[anon]", symbol="[unknown]") == 80)
            perf_map.write_text(f"{initial_map or ''}{address} 100 compiled\n")
            if end_trigger == "epoch":
                run_checked("opstore", "epoch")
            process.resume()
            assert process.finish() == 0
        finally:
            perf_map.unlink(missing_ok=True)
    assert count_by_symbol("s", "image:[anon]") == {"compiled": 80}


def test_binary_is_stored_for_listings(app):
    run_recorder(*FAULTS, "--", app, "touch", 80)
    app.unlink()
    assert "touch" in run_checked("opannotate", "-a", "-i", "touch").out


@pytest.mark.parametrize("open_file_limit", [128, 400])
def test_more_binaries_than_descriptors_are_all_symbolized(app, project, open_file_limit):
    (project / "copies").mkdir()
    for index in range(open_file_limit + 20):
        shutil.copy(app, f"copies/app{index}")
    command_prefix = ["sh", "-c", f'ulimit -n {open_file_limit}; exec "$@"', "sh"]
    run_recorder(
        *FAULTS,
        "--",
        "sh",
        "-c",
        "for app in copies/*; do $app touch 2; done",
        command_prefix=command_prefix,
    )
    assert count_touches() == 2 * (open_file_limit + 20)
