"""The operations that derive from the declaration of the sample columns."""

import numpy as np

from opstore.profile.block import SampleRows


def list_columns(rows):
    return {name: column.tolist() for name, column in rows.get_columns().items()}


def test_rows_are_renumbered_and_merged_and_omitted_keys_are_zero():
    rows = SampleRows(node=np.array([0, 1]), samples=np.array([1, 2]), period=np.array([10, 20]))
    joined = SampleRows.concatenate([rows, rows], nodes=[np.array([5, 3]), np.array([3, 4])])
    assert list_columns(joined.merge_duplicate_rows()) == {
        "event": [0, 0, 0],
        "node": [3, 4, 5],
        "context": [0, 0, 0],
        "is_truncated": [0, 0, 0],
        "samples": [3, 2, 1],
        "period": [30, 20, 10],
    }
