"""The recorder process of `opstore.record()`.

Its arguments are the descriptor of the message pipe, followed by options of `opstore record`.
"""

import os
import sys
from typing import TextIO

from opstore.api.recorder_messages import send_message
from opstore.cli.allocator import tune_allocator
from opstore.cli.commands.record import COMMAND, build_options
from opstore.errors import OpstoreError
from opstore.recorder.main_loop import Recording
from opstore.recorder.runtimes import Runtimes
from opstore.recorder.signals import block_signals
from opstore.store.directory import Store


def run_worker(pipe: TextIO, argv: list[str]) -> int:
    """Record until a stop signal arrives, report on `pipe`, and return the exit status."""
    try:
        args = COMMAND.parse_arguments(argv)
        sampling_options, options = build_options(args)
        tune_allocator()
        with (
            block_signals(),
            Runtimes(options.runtime_symbols, options.log_message) as runtimes,
            Recording(Store(args.store), sampling_options, options, None, runtimes) as recording,
        ):
            if runtimes.symbols:
                runtimes.symbols.track_new_processes(os.environ, [])
            recording.open()
            recording.run(on_start=lambda: send_message(pipe, "started", recording.rotator.name))
    except (OpstoreError, OSError) as error:
        send_message(pipe, "failed", str(error))
        return COMMAND.failure_status
    return 0


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w", encoding="ascii") as message_pipe:
        sys.exit(run_worker(message_pipe, sys.argv[2:]))
