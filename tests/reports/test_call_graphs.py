import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.children import scale_iterations
from tests.support.commands import (
    read_report,
    read_rows,
    run_checked,
    run_expecting_error,
    run_on_terminal,
    strip_colour,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.perfdata import CALLCHAIN, CONTEXT_USER, KERNEL_TEXT, PERIOD, Event, Recording
from tests.support.programs import capture_output
from tests.support.stacks import START, add_session, build_stack_recording

EVENTS = ("cpu-clock", "faults")
IMAGES = {"app": list("abcd"), "lib": list("wxy")}
SMALL_STACKS = {
    "main;parse;read": 50,
    "main;parse": 20,
    "main;draw;read": 25,
    "main;draw;draw;fill": 5,
}


def import_random_sessions(rng: random.Random) -> list[tuple]:
    """Import two sessions, one in three parts. Return each sample's event, pid, stack and period."""
    binaries = [Binary(Path(name).absolute(), names).write() for name, names in IMAGES.items()]
    starts = {binary.path: START + (index << 20) for index, binary in enumerate(binaries)}
    addresses = {
        function: starts[binary.path] + binary.get_function_offset(function)
        for binary in binaries
        for function in binary.functions
    }
    samples = []
    for recording_index, name in enumerate(["s1", "s1", "s1", "s2"]):
        events = rng.sample(EVENTS, 2)
        recording = Recording(
            [Event(event, 1, 2 * (event == "faults"), PERIOD | CALLCHAIN) for event in events]
        )
        for pid in (10, 11):
            recording.add_exec(pid, "app")
            for binary in binaries:
                recording.map_binary(pid, binary, starts[binary.path])
        for _ in range(rng.choice([3, 40, 40]) if recording_index else 60):
            stack = tuple(rng.choices(list(addresses), k=rng.randint(1, 7)))
            event, pid, period = rng.randrange(2), rng.choice([10, 11]), rng.randint(1, 99)
            leaf, *callers = (addresses[name] + rng.randint(1, 3) for name in stack[::-1])
            recording.add_sample(pid, leaf, callers=callers, event=event, period=period)
            samples.append((events[event], pid, stack, period))
        append = ["--append"] * (recording_index in (1, 2))
        run_checked(
            "opstore", "import", recording.write(f"{recording_index}.data"), "--name", name, *append
        )
    if rng.random() < 0.5:
        run_checked("opstore", "freeze", rng.choice(["s1", "s2"]))
    return samples


def build_random_filter(rng: random.Random, samples: list[tuple]) -> tuple[list[str], list[tuple]]:
    arguments = []
    if rng.random() < 0.3:
        arguments, samples = ["pid:11"], [sample for sample in samples if sample[1] == 11]
    names_by_option = {"--focus": set(), "--ignore": set(), "--hide": set()}
    for option, names in names_by_option.items():
        for pattern in rng.sample([*"abcwx", "lib"], rng.choice([0, 0, 1, 2])):
            arguments += [option, pattern]
            names.update(IMAGES.get(pattern, pattern))
    focus, ignore, hide = names_by_option.values()
    return arguments, [
        (event, pid, tuple(name for name in stack if name not in hide) or ("[hidden]",), period)
        for event, pid, stack, period in samples
        if (not focus or focus & set(stack)) and not ignore & set(stack)
    ]


def compute_expected_costs(samples: list[tuple], get_keys) -> dict:
    """Count each sample once under each of its stack's keys."""
    counts, periods = Counter(), Counter()
    for event, _, stack, period in samples:
        for key in set(get_keys(stack)):
            counts[event, key] += 1
            periods[event, key] += period
    return {key: (counts[key], periods[key]) for key in counts}


def index_costs(table: list[dict], get_key, prefix: str = "") -> dict:
    costs = {
        (row["event"], get_key(row)): (row[f"{prefix}samples"], row[f"{prefix}period"])
        for row in table
    }
    assert len(costs) == len(table), "a row is repeated"
    return {key: cost for key, cost in costs.items() if cost[0]}


def add_paths(table: list[dict]) -> list[dict]:
    path = ()
    for row in table:
        path = row["path"] = (*path[: row["depth"]], row["symbol"])
    return table


def list_prefixes(stack: tuple) -> list[tuple]:
    return [stack[: index + 1] for index in range(len(stack))]


def slice_from_frame(stack: tuple, name: str) -> tuple:
    return stack[stack.index(name) :] if name in stack else ()


@pytest.mark.parametrize("seed", range(scale_iterations(5, 200)))
def test_every_view_matches_a_reference_model(seed):
    rng = random.Random(seed)
    all_samples = import_random_sessions(rng)
    for arguments, samples in [
        ([], all_samples),
        *(build_random_filter(rng, all_samples) for _ in range(4)),
    ]:
        arguments = ["session:s1,s2", *arguments]
        if not samples:
            for view in ("--inclusive", "-c", "--tree"):
                assert "no samples match" in run_expecting_error("opannotate", *arguments, view)
            continue
        get_symbol, get_path = (lambda row: row["symbol"]), (lambda row: row["path"])
        self_costs = compute_expected_costs(samples, lambda stack: stack[-1:])
        assert index_costs(read_rows("opannotate", *arguments), get_symbol) == self_costs
        assert sum(row["samples"] for row in read_rows("optime", *arguments)) == len(samples)
        table = read_rows("opannotate", *arguments, "--inclusive")
        assert index_costs(table, get_symbol) == self_costs
        assert index_costs(table, get_symbol, "total_") == compute_expected_costs(samples, set)

        graph = read_rows("opannotate", *arguments, "-c")
        edges = compute_expected_costs(samples, pairwise)
        callers = [row for row in graph if row["relation"] == "caller"]
        callees = [row for row in graph if row["relation"] == "callee"]
        assert index_costs(callers, lambda row: (row["other_symbol"], row["symbol"])) == edges
        assert index_costs(callees, lambda row: (row["symbol"], row["other_symbol"])) == edges

        root = rng.choice(samples[0][2])
        for options, transform_stack, get_self_paths in [
            (["--tree"], lambda stack: stack, lambda stack: [stack]),
            (["--inverted"], lambda stack: stack[::-1], lambda stack: [stack[-1:]]),
            (
                ["--tree", "-i", root],
                lambda stack, root_name=root: slice_from_frame(stack, root_name),
                lambda stack, root_name=root: filter(None, [slice_from_frame(stack, root_name)]),
            ),
            (
                ["--inverted", "-i", root],
                lambda stack, root_name=root: slice_from_frame(stack[::-1], root_name),
                lambda stack, root_name=root: [(root_name,)] * (stack[-1] == root_name),
            ),
        ]:
            tree = add_paths(read_rows("opannotate", *arguments, *options, "-t", "0"))
            assert index_costs(tree, get_path, "total_") == compute_expected_costs(
                samples, lambda stack, transform=transform_stack: list_prefixes(transform(stack))
            )
            assert index_costs(tree, get_path) == compute_expected_costs(samples, get_self_paths)


@pytest.mark.parametrize("limit_options", [("-t", "26"), ("--top", "3")])
def test_row_limit_keeps_the_costliest_nodes_and_sums_omitted_ones(limit_options):
    add_session("one", {"main;a;b;c": 20, "main;a;d": 21, "main;a": 19, "main;e": 40})
    tree = read_report("opannotate", "--tree", *limit_options)
    assert [(row["depth"], row["symbol"]) for row in tree["rows"]] == [
        (0, "main"),
        (1, "a"),
        (1, "e"),
    ]
    assert [(omitted["rows"], omitted["samples"]) for omitted in tree["omitted"]] == [(3, 41)]


def test_a_return_address_belongs_to_the_call_before_it():
    recording = build_stack_recording({"ends_in_a_call;next;leaf": 0})
    recording.add_sample(10, START + 0x80, callers=[START + 0x40])
    add_session("one", recording)
    assert [row["symbol"] for row in read_rows("opannotate", "--tree")] == [
        "ends_in_a_call",
        "leaf",
    ]


def test_kernel_and_user_frames_are_one_stack():
    recording = build_stack_recording({"main;before;read": 0})
    recording.map_kernel()
    # The first user frame is where the thread was stopped, and no return address.
    recording.add_sample(10, KERNEL_TEXT + 0x110, callers=[CONTEXT_USER, START + 0x80, START + 4])
    add_session("one", recording)
    tree = read_rows("opannotate", "--tree")
    assert [row["symbol"] for row in tree[:2]] == ["main", "read"]
    assert [(row["depth"], row["image"]) for row in tree[2:]] == [(2, "[kernel]")]


@pytest.mark.parametrize("view", ["--inclusive", "-c", "--tree"])
def test_warning_reports_the_share_of_truncated_and_invalid_stacks(view):
    add_session("good", SMALL_STACKS)
    assert run_checked("opannotate", view).err == ""
    recording = build_stack_recording({"main;work": 50})
    recording.add_sample(10, START + 0x44, callers=[0x1234], count=30)
    recording.add_sample(10, START + 4, callers=[START + 8] * 126, count=20)
    add_session("bad", recording)
    [line] = [line for line in run_checked("opannotate", view).err.splitlines() if "stacks" in line]
    assert "20% of stacks are cut short" in line
    assert "30% of stacks end in nonsense: record with --call-graph dwarf" in line


def test_invalid_options_are_explained():
    add_session("flat", {"work": 5})
    assert "Record it with -g" in run_expecting_error("opannotate", "--tree")
    add_session("deep", SMALL_STACKS)
    assert "parse" in run_expecting_error("opannotate", "--focus", "prase")
    assert "do not go together" in run_expecting_error("opannotate", "-c", "--tree", status=2)


def test_a_terminal_shows_callers_above_and_callees_below():
    add_session("one", SMALL_STACKS)
    lines = strip_colour(
        run_on_terminal("opannotate", "-c", "-i", "parse", columns=80)
    ).splitlines()
    assert [line.partition(" app ")[2].strip() for line in lines[-3:]] == [
        "<- main",
        "parse",
        "-> read",
    ]
    assert max(map(len, lines)) <= 80


def test_self_and_total_equal_those_of_perf(recorded):
    binary, recording_path = recorded("calls.c", options=("-g",))
    options = ["--stdio", "--children", "-g", "none", "-n", "-q", "--sort", "dso,sym"]
    lines = map(
        str.split, capture_output("perf", "report", "-i", recording_path, *options).splitlines()
    )
    expected = {
        fields[-1]: (float(fields[0][:-1]), int(fields[2]))
        for fields in lines
        if binary.name in fields
    }
    actual = {
        row["symbol"]: row
        for row in read_rows("opannotate", recording_path, f"image:{binary}", "--inclusive")
    }
    for name in ("main", "outer", "descend", "spin"):
        assert actual[name]["total_percent"] == pytest.approx(expected[name][0], abs=0.011)
        assert actual[name]["samples"] == expected[name][1]


def test_inlined_calls_become_frames_on_request(recorded):
    _, recording_path = recorded("calls.c", options=("-g",))

    def count_arcs(*options: str) -> dict:
        table = [
            row
            for row in read_rows("opannotate", recording_path, "image:calls", "-c", *options)
            if row["relation"] == "callee"
        ]
        return sum_by_key(table, "symbol", "other_symbol")

    plain, expanded = count_arcs(), count_arcs("--inline")
    assert expanded["wrapper", "spin"] == plain["outer", "spin"] <= expanded["outer", "wrapper"]
    assert ("outer", "spin") not in expanded
    assert count_arcs("--inline", "--hide", "wrapper") == plain
    assert (
        count_arcs("--inline", "--focus", "wrapper")["main", "outer"]
        == expanded["outer", "wrapper"]
    )
    assert ("wrapper", "spin") not in count_arcs("--inline", "--ignore", "wrapper")


@pytest.mark.parametrize("threshold", [0, 3, 10])
def test_an_inverted_tree_counts_the_nodes_that_it_omits(threshold):
    samples = import_random_sessions(random.Random(1))
    samples = [sample for sample in samples if sample[0] == "faults"]
    costs = compute_expected_costs(samples, lambda stack: list_prefixes(stack[::-1]))
    min_period = threshold * sum(sample[3] for sample in samples) / 100
    expected = {key: cost for key, cost in costs.items() if cost[1] >= min_period}
    report = read_report("opannotate", "session:*", "event:faults", "--inverted", "-t", threshold)
    assert index_costs(add_paths(report["rows"]), lambda row: row["path"], "total_") == expected
    assert sum(row["rows"] for row in report["omitted"]) == len(costs) - len(expected)


@pytest.mark.parametrize("options", [[], ["-d"], ["-s"], ["--lines"]], ids=str)
def test_selecting_a_symbol_that_only_calls_suggests_inclusive_costs(options):
    add_session("run", SMALL_STACKS)
    assert "Use --inclusive" in run_expecting_error("opannotate", "-i", "main", *options)
    message = run_expecting_error("opannotate", "-i", "mane", *options)
    assert "no symbol matches 'mane'. Nearest: main" in message
