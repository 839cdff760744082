"""The page of many sessions, which are read once and summed."""

import json
import os
import re
import zlib
from base64 import b64decode
from collections import Counter

import numpy as np
import pytest

from opstore.web import page_data, samples, session_sums
from opstore.web.process_map import map_in_processes
from tests.support.commands import run_checked
from tests.web.test_threads_and_time import recording_path  # noqa: F401


def unpack_column(column):
    data = zlib.decompress(b64decode(column["deflated"]))
    if "length" not in column:
        return json.loads(data)
    planes = np.frombuffer(data, np.uint8).reshape(-1, column["length"]).astype(np.int64)
    return (sum(plane << 8 * i for i, plane in enumerate(planes)) * column["factor"]).tolist()


def unpack_table(table):
    return {name: unpack_column(column) for name, column in table.items()}


def sum_costs(data, table_name, keys):
    """Return the samples and period by key, event, bin, thread and exclusion."""
    rows, costs = unpack_table(data[table_name]), Counter()
    for row, key in enumerate(np.cumsum(rows["keyDelta"]).tolist()):
        event, time_bin, context, is_excluded = (
            rows[name][rows["slice"][row]] for name in ("event", "bin", "context", "isExcluded")
        )
        for name in ("samples", "period"):
            thread = tuple(data["contexts"][context].values())
            costs[keys[key], event, time_bin, thread, is_excluded, name] += rows[name][row]
    return costs


def read_page_content(path):
    """Return the data of the page at `path`, with names in the place of its ids."""
    data = json.loads(re.search(r">(\{\"title\".*?)</script>", path.read_text())[1])
    names = unpack_column(data["symbols"]["name"])
    stack, stacks = [], []
    for ascent, symbol in zip(*unpack_table(data["tree"]).values(), strict=True):
        stack[len(stack) - ascent :] = [names[symbol]]
        stacks.append(tuple(stack))
    symbols, addresses = unpack_table(data["addresses"]).values()
    locations = [(names[s], address) for s, address in zip(symbols, addresses, strict=True)]
    return {
        "stacks": sum_costs(data, "nodeRows", stacks),
        "addresses": sum_costs(data, "addressRows", locations),
        "listings": [listing | {"id": names[listing["id"]]} for listing in data["listings"]],
        "lines": {names[int(symbol)]: lines for symbol, lines in data["lines"].items()},
        **{name: data[name] for name in ("time", "events", "notes", "sessionCount")},
    }


@pytest.fixture
def view_epochs(recording_path, project):  # noqa: F811
    run_checked("opstore", "import", recording_path, "--name", "epoch", "--epoch-every", "0.125s")

    def view(*arguments):
        path = project / "page.html"
        run_checked("opstore", "view", "session:*", *arguments, "-o", path, "--force")
        return read_page_content(path)

    return view


@pytest.mark.parametrize(
    "arguments", [(), ("comm:parser",), ("--time", "0.3,3.3"), ("--hide", "read"), ("--inline",)]
)
def test_summed_epochs_give_the_page_of_separate_ones(view_epochs, monkeypatch, arguments):
    summed = view_epochs(*arguments)
    assert summed["sessionCount"] == 32
    monkeypatch.setattr(page_data, "_MIN_SUMMED_SESSIONS", 33)
    assert summed == view_epochs(*arguments)


def test_bins_that_are_merged_in_advance_hold_the_same_samples(view_epochs, monkeypatch):
    monkeypatch.setattr(samples, "_MAX_PACKED_BYTES", 1)
    expected = view_epochs()
    monkeypatch.setattr(samples, "_MIN_SAMPLED_EPOCHS", 32)
    monkeypatch.setattr(session_sums, "_MIN_SESSIONS_PER_PROCESS", 16)
    monkeypatch.setattr(session_sums, "_BATCH_SEGMENTS", 5)
    assert view_epochs() == expected
    assert expected["time"]["isCoarsened"]
    stack_samples = [n for key, n in expected["stacks"].items() if key[-1] == "samples"]
    assert sum(stack_samples) == 200 + 200 + 200


def test_other_processes_return_results_in_order_and_ignore_the_working_directory(project):
    (project / "pickle.py").write_text("raise SystemExit(1)")
    process_ids = map_in_processes(os.readlink, ["/proc/self"] * 3)
    assert process_ids[0] == str(os.getpid())
    assert len(set(process_ids)) == 3


def test_error_in_another_process_is_raised():
    with pytest.raises(ValueError, match="'three'"):
        map_in_processes(int, ["1", "three"])
