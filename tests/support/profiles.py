"""A small recording that fills every part of a session: two events, threads, stacks and names."""

import random
from pathlib import Path

from tests.support.elf import Binary
from tests.support.perfdata import CALLCHAIN, KERNEL_TEXT, PERIOD, Event, Recording

_START = 0x7000_0000


def build_random_recording(
    directory: Path, samples: int = 60, seed: int = 0, **options: object
) -> Recording:
    """Return a seeded recording of a binary that is written to `directory`."""
    rng = random.Random(seed)
    binary = Binary(
        directory / f"app{seed}", [f"step{seed}_{index}" for index in range(12)]
    ).write()
    fields = PERIOD | CALLCHAIN
    recording = Recording([Event(fields=fields), Event("faults", 1, 2, fields)], **options)
    recording.map_kernel()
    recording.add_exec(10, "app")
    recording.map_binary(10, binary, _START)
    recording.add_fork(10, 11)
    recording.add_lost(3)
    for index in range(samples):
        stack = [_START + rng.randrange(binary.text_size) for _ in range(rng.randint(1, 5))]
        recording.add_sample(
            rng.choice([10, 11]),
            KERNEL_TEXT + 0x110 if index % 9 == 0 else stack[0],
            cpu=rng.randrange(4),
            period=rng.choice([1000, 1000, 777]),
            event=index % 2,
            callers=stack[1:],
        )
        if index % 25 == 0:
            recording.end_round()
    recording.add_exit(11)
    return recording


REPORTS = (
    ("optime",),
    ("optime", "--by", "comm,cpu"),
    ("opannotate",),
    ("opannotate", "-d"),
    ("opannotate", "pid:11"),
)
"""Together, these read the totals, the summaries and the sample rows."""
