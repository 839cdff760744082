"""Prints a session's distinct addresses, stacks and threads.

It runs as a separate process, so that its memory does not count toward the benchmark's.
"""

import sys

import numpy as np

from opstore.profile.merge import merge_blocks
from opstore.store.directory import Store

block = merge_blocks(
    [segment.read_block() for segment in Store().open_session(sys.argv[1]).open_segments()]
)
address_count = len(np.unique(block.get_leaf_locations()))
stack_count = len(np.unique(block.rows.node)) if block.tree.depth > 1 else 0
process_count, thread_count = (
    len({context[field] for context in block.contexts}) for field in (1, 2)
)
print(f"{address_count:,} {stack_count:,} {process_count:,} {thread_count:,}")
