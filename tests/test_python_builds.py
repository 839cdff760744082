"""Builds of Python differ in their optional modules and system calls."""

import os
import sys

import pytest

from tests.support.commands import count_by_image, run_installed
from tests.support.machine import DEMO
from tests.support.recorders import require_sampling

# conda's builds lack these functions; builds from source lack the modules whose headers were absent.
OPTIONAL_FUNCTIONS = ["memfd_create", "copy_file_range", "pidfd_open", "statx"]
OPTIONAL_MODULES = ["_bz2", "_curses", "_lzma", "_sqlite3", "_ssl", "_uuid", "_zstd", "readline"]


@pytest.fixture
def remove_modules(project, monkeypatch):
    def write_site_hook(modules):
        (project / "hook").mkdir()
        (project / "hook/sitecustomize.py").write_text(
            f"import os, sys\nsys.modules.update(dict.fromkeys({modules}))\n"
            f"for name in {OPTIONAL_FUNCTIONS}: vars(os).pop(name, None)\n"
        )
        monkeypatch.setenv("PYTHONPATH", "hook", prepend=os.pathsep)

    return write_site_hook


def test_commands_need_no_optional_module(remove_modules):
    require_sampling()
    remove_modules(OPTIONAL_MODULES)
    reads_clock = "import time\nfor _ in range(3_000_000): time.monotonic()"
    for arguments in (
        ("import", DEMO / "perf.data", "--root", DEMO / "root"),
        ("record", "-g", "--name", "clock", "--", sys.executable, "-c", reads_clock),
        ("annotate", "clock", "image:[vdso]", "-a"),
        ("view", "-o", "page.html"),
        ("archive", "clock", "-o", "clock.tar.zst"),
        ("freeze", "clock"),
        ("verify",),
    ):
        result = run_installed("opstore", *arguments)
        assert result.status == 0, result.err
    assert count_by_image("clock")["[vdso]"] > 0


def test_a_missing_required_module_is_named(remove_modules):
    remove_modules(["_ctypes"])
    result = run_installed("opstore", "record", "--", "true")
    assert result.status != 0
    [line] = result.err.splitlines()
    assert "built without the module _ctypes" in line
