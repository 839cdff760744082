"""Folded stacks: a line for each distinct stack of names, outermost first, and its samples."""

from collections.abc import Iterator

import numpy as np

from opstore.export.events import get_single_count_event
from opstore.model.frame import UNKNOWN
from opstore.model.metadata import DURATION_EVENTS
from opstore.profile.arrays import Ints, intern_items, sum_by_id
from opstore.profile.tree import ROOT, Tree, merge_trees
from opstore.reports.calltree import build_call_tree
from opstore.store.files import open_output_file
from opstore.table import escape_control_characters
lazy from opstore.query.execution import QueryExecution

_CHUNKS_PER_WRITE = 128


def write_profile(execution: QueryExecution, path: str, force: bool) -> None:
    """Write one line per distinct stack to `path`. The selection must have one event.

    A line's value is its sample count, or its nanoseconds if the samples are waits.
    """
    event = get_single_count_event(execution, "folded")
    with open_output_file(path, force) as file:
        call_tree = build_call_tree(execution)
        names, labels = intern_items(
            _encode_frame_name(function.name) for function in call_tree.functions
        )
        tree, nodes = call_tree.tree, call_tree.rows.node
        if len(names) < len(labels):  # Functions with equal names share a line.
            tree, (node_map,) = merge_trees([tree], [labels])
            nodes = node_map[nodes]
        values = call_tree.rows.period if event.name in DURATION_EVENTS else call_tree.rows.samples
        file.writelines(_encode_lines(tree, names, sum_by_id(nodes, values, len(tree))))


def _encode_frame_name(name: str) -> bytes:
    # The format has no escapes, and readers trim a line's ends.
    return (escape_control_characters(name).replace(";", ":").strip() or UNKNOWN).encode()


def _encode_lines(tree: Tree, names: list[bytes], samples: Ints) -> Iterator[bytes]:
    """Yield the output in chunks. `samples` has one element per node.

    Nodes are visited in preorder, so each line is a prefix of the previous line followed by a
    contiguous slice of the concatenated frame names.
    """
    tokens = [*names, *(b";" + name for name in names)]
    token_ids = tree.location + len(names) * (tree.parent != ROOT)
    sizes = np.array([len(text) for text in tokens])[token_ids]
    lengths = sizes.copy()
    for level in tree.list_levels()[1:]:
        lengths[level] += lengths[tree.parent[level]]
    nodes = np.empty(len(tree), np.int64)
    nodes[tree.compute_preorder()[0]] = np.arange(len(tree))
    nodes = nodes[(tree.sum_subtrees(samples) > 0)[nodes]]
    text = b"".join(np.array(tokens, object)[token_ids[nodes]].tolist())

    is_sampled = samples[nodes] > 0
    ends, nodes = np.cumsum(sizes[nodes])[is_sampled], nodes[is_sampled]
    suffix_lengths = np.diff(ends, prepend=0)
    columns = (lengths[nodes] - suffix_lengths, ends - suffix_lengths, ends, samples[nodes])
    line, chunks = b"", list[bytes]()
    for prefix_length, start, end, count in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        line = line[:prefix_length] + text[start:end]
        chunks += line, b" %d\n" % count
        if len(chunks) >= _CHUNKS_PER_WRITE:
            yield b"".join(chunks)
            chunks.clear()
    yield b"".join(chunks)
