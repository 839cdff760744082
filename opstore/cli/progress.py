"""A progress bar on stderr, for a terminal and for work that is slow enough to need one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy from rich import progress
lazy from rich.console import Console

_DELAY_SECONDS = 0.3


@contextmanager
def show_progress_bar(
    title: str, counts_bytes: bool = True
) -> Iterator[Callable[[int, int | None], None] | None]:
    """Yield a callback for the completed and total amount, or None if stderr is no terminal."""
    started = time.monotonic()
    bar: Any = None

    def update_progress(completed: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > _DELAY_SECONDS:
            amount = (
                progress.DownloadColumn(binary_units=True)
                if counts_bytes
                else progress.MofNCompleteColumn()
            )
            columns = (title, progress.BarColumn(), amount)
            bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
            is_visible.enter_context(bar).add_task(title)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=completed, total=total)

    with ExitStack() as is_visible:
        yield update_progress if sys.stderr.isatty() else None
