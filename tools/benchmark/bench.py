"""The state that benchmarks share: recorded inputs, a scratch store and a scratch cache."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from tools.benchmark.inputs import get_or_record_input
from tools.benchmark.timing import Argv, build_argv, capture_output, run_commands

SELF_COST_OPTIONS = ("--no-children", "--no-inline", "-g", "none")
"""With these, `perf report` skips the stacks, which is its fastest flat report."""
SYMBOL_REPORT_OPTIONS = (*SELF_COST_OPTIONS, "--sort", "dso,sym")


def build_perf_report_argv(path: Path, *options: str) -> Argv:
    """Return the `perf report` command line for the recording at `path`."""
    return ["perf", "report", "-i", path, "--stdio", *options]


def read_rows(program: str, *arguments: str | Path) -> list[dict[str, Any]]:
    """Run an opstore program and return the rows of its JSON report."""
    return json.loads(capture_output(build_argv(program, *arguments, "--format", "json")))["rows"]


class Bench:
    """The inputs and scratch store in `directory`. Child processes use that store."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.store = directory / "store"
        self.cache = directory / "cache"
        os.environ.update(OPSTORE_DIR=str(self.store), XDG_CACHE_HOME=str(self.cache))

    def get_input(self, name: str) -> Path:
        """Return the path of input `name`, recording it if it is missing."""
        return get_or_record_input(self.directory, name)

    def clear_store(self) -> None:
        """Delete the scratch store."""
        shutil.rmtree(self.store, ignore_errors=True)

    def clear_cache(self) -> None:
        """Delete what opstore has derived from binaries and recordings."""
        shutil.rmtree(self.cache / "opstore", ignore_errors=True)

    def clear_saved_reports(self) -> None:
        """Delete the rows that reports have saved in the store."""
        for path in (self.store / "cache").iterdir():
            path.unlink()

    def build_import_argv(self, name: str, session: str = "") -> Argv:
        """Return the command line that imports input `name` as `session` (default: `name`)."""
        return build_argv("opstore", "import", self.get_input(name), "--name", session or name)

    def reset_store(self, *names: str) -> None:
        """Replace the store with one that has only the inputs in `names`."""
        self.clear_store()
        run_commands(*map(self.build_import_argv, names))
