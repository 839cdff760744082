"""V8 and speedscope profiles, and the formats that are refused by name."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.browser import browser  # noqa: F401
from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_command,
    run_expecting_error,
    sum_by_key,
)
from tests.support.programs import capture_output

SPIN = "function spin() {\n  let s = 0;\n  for (let i = 0; i < 5e7; i++) s += i;\n  return s\n}\nspin()"
FRAMES = [{"name": "main"}, {"name": "work", "file": "app.py", "line": 7}, {"name": "read"}]


def write_json(document, encoding="utf-8", **options) -> Path:
    (path := Path("in.json")).write_text(json.dumps(document, **options), encoding)
    return path


def build_node(node_id, name, children=(), **members):
    frame = {"functionName": name, "url": "file:///a.js", "lineNumber": node_id, "columnNumber": 0}
    if name.startswith("("):
        frame |= {"url": "", "lineNumber": -1}
    return {"id": node_id, "callFrame": frame, "children": list(children), **members}


def build_cpuprofile():
    ticks = [{"line": 11, "ticks": 2}, {"line": 12, "ticks": 1}]
    nodes = [
        build_node(9, "work", positionTicks=ticks),
        build_node(1, "(root)", [4, 2]),
        build_node(4, "main", [9]),
        build_node(2, "(idle)"),
    ]
    # V8 may write samples out of order: these are at 0, 10, 30, 20 and 60 ms.
    deltas = [500, 10_000, 20_000, -10_000, 40_000]
    return {"nodes": nodes, "startTime": 7, "samples": [9, 9, 2, 9, 4], "timeDeltas": deltas}


def build_speedscope(*profiles):
    return {"shared": {"frames": FRAMES}, "profiles": list(profiles)}


def build_sampled(name="", unit="milliseconds", weights=(10, 30, 20)):
    return {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "samples": [[0, 1], [], [0]],
        "weights": list(weights),
    }


def build_evented(text="O0:0 O1:10 C1:20 O2:20 O1:25 C1:45 C2:50 C0:50 O2:70 C2:80"):
    events = [
        {"type": word[0], "frame": int(word[1]), "at": int(word[3:])} for word in text.split()
    ]
    return {"type": "evented", "unit": "milliseconds", "events": events}


def sum_milliseconds(*arguments, column="period"):
    sums = sum_by_key(read_rows("opannotate", *arguments), "symbol", of=column)
    return {name.split()[0]: value / 1e6 for name, value in sums.items()}


def test_node_profile_has_the_counts_of_its_samples():
    Path("app.js").write_text(SPIN)
    capture_output("node", "--cpu-prof", "--cpu-prof-name=app.cpuprofile", "app.js")
    profile = json.loads(Path("app.cpuprofile").read_text())
    names = {node["id"]: node["callFrame"]["functionName"] for node in profile["nodes"]}
    expected = Counter(names[node_id] for node_id in profile["samples"])
    counts = count_by_symbol("app.cpuprofile")
    assert counts[f"spin ({Path.cwd()}/app.js:1)"] == expected["spin"] > 0
    assert sum(counts.values()) == expected.total()


def test_chrome_trace_has_the_samples_of_the_page_thread(browser):  # noqa: F811
    page = browser.new_page()
    categories = ["disabled-by-default-v8.cpu_profiler"]
    browser.start_tracing(page=page, path="trace.json", categories=categories)
    page.add_script_tag(content=SPIN)
    browser.stop_tracing()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    chunks = [event["args"]["data"] for event in events if event["name"] == "ProfileChunk"]
    expected_total = sum(len(chunk.get("timeDeltas", ())) for chunk in chunks)
    threads = sum_by_key(read_rows("optime", "trace.json", "--by", "comm"), "comm")
    assert threads == {"CrRendererMain": expected_total}
    assert count_by_symbol("trace.json")["spin (<anonymous>:1)"] > 0


@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 2), ("utf-16", 2)])
def test_cpuprofile_samples_last_until_the_next(encoding, indent):
    path = write_json(build_cpuprofile(), encoding, indent=indent)
    assert sum_milliseconds(path) == {"work": 30, "(idle)": 30, "main": 10}
    assert sum_milliseconds(path, "--inclusive", column="total_period")["main"] == 40
    assert sum_milliseconds(path, "--time", "30ms,60ms") == {"(idle)": 30}
    assert sum_by_key(read_rows("opannotate", path, "--lines"), "line") == {11: 2, 12: 1, 0: 2}


def test_sampled_profiles_are_threads_and_empty_stacks_are_gaps():
    path = write_json(build_speedscope(build_sampled('Process 5 Thread 6 "a"'), build_sampled("b")))
    assert count_by_symbol(path, "tid:6") == {"work (app.py)": 1, "main": 1}
    assert sum_milliseconds(path, "comm:b", "--time", "10ms,50ms") == {"main": 10}
    assert sum_by_key(read_rows("opannotate", path, "--lines"), "line") == {7: 2, 0: 2}


@pytest.mark.parametrize(("weights", "samples"), [((3, 0, 1), 3), ((0.75, 0, 0.25), 1)])
def test_weights_with_no_unit_keep_their_shares(weights, samples):
    row = read_rows("opannotate", write_json(build_speedscope(build_sampled("", "none", weights))))[
        0
    ]
    assert (row["samples"], row["percent"]) == (samples, 75)


def test_evented_profile_charges_the_innermost_open_frame():
    path = write_json(build_speedscope(build_evented()))
    assert sum_milliseconds(path) == {"main": 10, "work": 30, "read": 20}
    totals = sum_milliseconds(path, "--inclusive", column="total_period")
    assert totals == {"main": 50, "work": 30, "read": 40}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_speedscope(build_evented("O0:0 O1:1 C0:2 C1:3")), "event 2 closes a frame"),
        (build_speedscope(build_evented("O0:0 O1:1 C1:2")), "do not close"),
        (build_speedscope(build_evented("O0:5 C0:2")), "event 1 is earlier"),
        (build_speedscope(build_evented("O7:0 C7:2")), "lacks the frame 7"),
        (build_speedscope(build_sampled(weights=[1])), "3 `samples` and 1 `weights`"),
        (build_speedscope(build_sampled(weights=[1, -1, 1])), "negative"),
        (build_cpuprofile() | {"samples": [9, 9, 9, 9, 8]}, "lacks the node 8"),
        (build_cpuprofile() | {"nodes": [build_node(9, "a", [9])], "samples": [9] * 5}, "cycle"),
        ({"name": "package"}, "JSON, but not a profile"),
    ],
)
def test_invalid_document_is_refused_with_the_cause(document, message):
    assert message in run_expecting_error("optime", write_json(document))


@settings(max_examples=150)
@given(st.data())
def test_a_replaced_value_is_never_an_internal_error(data):
    documents = [build_cpuprofile(), build_speedscope(build_sampled(), build_evented())]
    parent = document = json.loads(json.dumps(data.draw(st.sampled_from(documents))))
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
        if not (
            isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5))
        ):
            break
        parent = parent[key]
    values = [None, -1, 0, 1.5, 2**61, 2**70, float("nan"), "x", "\ud800", [], {}, [[]], True]
    parent[key] = data.draw(st.sampled_from(values))
    assert run_command("opannotate", write_json(document)).status in (0, 1)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ((sys.executable, "-m", "cProfile", "-o", "out", "app.py"), "pstats"),
        (("valgrind", "--tool=callgrind", "--callgrind-out-file=out", "true"), "callgrind"),
        (("java", "-XX:StartFlightRecording=filename=out", "-version"), "JFR"),
    ],
)
def test_unsupported_file_is_refused_by_name(command, name):
    Path("app.py").write_text("pass")
    capture_output(*command)
    assert name in run_expecting_error("opstore", "import", "out")


def test_firefox_profile_is_refused_by_name():
    path = write_json({"meta": {"version": 32}, "threads": []})
    assert "Firefox Profiler" in run_expecting_error("optime", path)
