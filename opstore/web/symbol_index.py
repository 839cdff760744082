"""The page's image and symbol tables, which the other page data references by index."""

from typing import Any

import numpy as np

from opstore.profile.arrays import Ints, sum_by_id
from opstore.reports.calltree import CallTree, Function
from opstore.reports.flamegraph import classify_frame
from opstore.table import escape_control_characters
from opstore.web.packing import pack_strings
from opstore.web.weights import compute_weights


class PageSymbolIndex:
    """Assigns symbol ids. The hottest functions get the lowest, which compress best."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, str, str, int], int] = {}
        self._images: dict[tuple[str, str], int] = {}
        self._functions: list[Function] = []

    def add_functions(self, call_tree: CallTree) -> Ints:
        """Return the symbol of each of the tree's functions."""
        rows = call_tree.rows
        row_weights = compute_weights(rows.event, rows.samples, rows.period)
        self_weights = sum_by_id(rows.node, row_weights, len(call_tree.tree))
        weights = sum_by_id(
            call_tree.tree.location,
            call_tree.tree.sum_subtrees(self_weights),
            len(call_tree.functions),
        )
        ids = np.zeros(len(weights), np.int32)
        for index in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)].tolist():
            ids[index] = self.get_symbol_id(call_tree.functions[index])
        return ids

    def get_symbol_id(self, function: Function) -> int:
        """Return the id of `function`, assigning one on first use."""
        if function[:4] not in self._ids:
            self._ids[function[:4]] = len(self._functions)
            self._functions.append(function)
            self._images.setdefault((function.image, function.build), len(self._images))
        return self._ids[function[:4]]

    def get_row_symbol_id(self, name: str, image: str, build: str, address: int) -> int:
        """Return the symbol id of a report row. With --inline, functions have address 0."""
        symbol_id = self._ids.get((name, image, build, address))
        if symbol_id is None:
            symbol_id = self._ids.get((name, image, build, 0))
        return (
            self.get_symbol_id(Function(name, image, build, address, "", False))
            if symbol_id is None
            else symbol_id
        )

    def build_page_data(self) -> dict[str, Any]:
        """Return the `images`, `symbols` and `imageFrames` of the page data."""
        return {
            "images": [escape_control_characters(name) for name, _ in self._images],
            "symbols": {
                "name": pack_strings([escape_control_characters(f.name) for f in self._functions]),
                "image": [
                    self._images[function.image, function.build] for function in self._functions
                ],
                "kind": pack_strings(list(map(classify_frame, self._functions))),
            },
            "imageFrames": [index for index, f in enumerate(self._functions) if f.address == -1],
        }
