"""Flame graphs against sums taken stack by stack, and as SVG."""

import random
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from opstore.profile.arrays import sum_by_id
from opstore.profile.tree import build_tree_from_stacks
from opstore.reports.flamegraph import PRUNED, layout_flame_graph
from tests.support.commands import run_checked
from tests.support.stacks import add_session


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize(("min_width", "max_frames"), [(0, 9999), (0.01, 9999), (0, 20), (2, 5)])
def test_visible_and_pruned_frames_sum_to_the_total(inverted, min_width, max_frames):
    rng = random.Random(1)
    stacks = [tuple(rng.choices(range(4), k=rng.randint(1, 6))) for _ in range(300)]
    periods = [rng.randint(1, 99) for _ in stacks]
    expected, self_periods = Counter(), Counter()
    for leaf_first, period in zip(stacks, periods, strict=True):
        stack = leaf_first if inverted else leaf_first[::-1]
        self_periods[stack] += period
        expected.update({stack[:depth]: period for depth in range(len(stack) + 1)})

    tree, nodes = build_tree_from_stacks(np.concatenate(stacks), np.array(list(map(len, stacks))))
    self_costs = {"period": sum_by_id(nodes, np.array(periods), len(tree))}
    graph = layout_flame_graph(tree, self_costs, min_width, max_frames, inverted)
    paths, starts, children = {-1: ()}, {-1: 0}, {}
    columns = (graph[name].tolist() for name in ("parent", "function", "start", "period"))
    for frame, (parent, function, start, period) in enumerate(zip(*columns, strict=True)):
        children.setdefault(parent, []).append((start, period))
        if function != PRUNED:
            paths[frame], starts[frame] = (*paths[parent], function), start
            assert period == expected[paths[frame]]
    assert len(paths) - 1 <= max_frames
    if max_frames > len(expected):
        min_period = int(min_width * sum(periods))
        assert {*paths.values()} == {path for path, cost in expected.items() if cost >= min_period}
    for frame, path in paths.items():
        next_start = starts[frame]
        for start, period in sorted(children.get(frame, ())):
            assert start == next_start
            next_start += period
        assert next_start - starts[frame] == expected[path] - self_periods[path]


def test_svg_has_a_frame_as_wide_as_each_share_and_names_stay_text():
    add_session("one", {"main;<script>&\x1b\udcff": 3000, "main;draw": 999, "main;tiny": 1})
    run_checked("opstore", "export", "--to", "svg", "-o", "flame.svg")
    groups = ElementTree.parse("flame.svg").iterfind("{*}g")
    widths = {
        group.findtext("{*}title"): float(group.find("{*}rect").get("width")) for group in groups
    }
    total_width = widths["main (4,000 samples, 100.00%)"]
    assert {title: round(width / total_width, 2) for title, width in widths.items()} == {
        "main (4,000 samples, 100.00%)": 1,
        r"<script>&\x1b\xff (3,000 samples, 75.00%)": 0.75,
        "draw (999 samples, 24.98%)": 0.25,
        "[pruned] (1 sample, 0.03%)": 0,
    }
