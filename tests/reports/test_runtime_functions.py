"""Python, JavaScript and Java functions: their names, files, lines and sources, and --hide-native."""

from pathlib import Path

import pytest

import opstore
from opstore.model.runtime_names import normalize_runtime_name
from opstore.render.terminal import shorten_symbol
from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)


def write_stacks(text, path="stacks.txt"):
    Path(path).write_text(text)
    return path


@pytest.mark.parametrize(
    ("raw_name", "expected"),
    [
        ("py::K.spin.<locals>.<genexpr>:/srv/s.py", "K.spin.<locals>.<genexpr> (/srv/s.py)"),
        (
            "py::_find_spec:<frozen importlib._bootstrap>",
            "_find_spec (<frozen importlib._bootstrap>)",
        ),
        *(
            (f"JS:{tier}run /srv/app.js:2:14", "run (/srv/app.js:2)")
            for tier in ("~", "^", "+", "*", "o*", "o+", "*'", "")
        ),
        ("JS:open /srv/app.js:2:14", "open (/srv/app.js:2)"),
        ("LazyCompile:*get size /my app/a.js:1:85", "get size (/my app/a.js:1)"),
        ("JS:~ /srv/app.js:5:82", "(anonymous) (/srv/app.js:5:82)"),
        ("JS:*e /srv/min.js:1:9000", "e (/srv/min.js:1:9000)"),
        ("JS:^load file:///srv/my%20app.mjs:3:1", "load (/srv/my app.mjs:3)"),
        ("JS:~realpathSync node:fs:2701:22", "realpathSync (node:fs:2701)"),
        ("long M.f(java.lang.String, byte[])", "M.f(java.lang.String, byte[])"),
        ("void M$$Lambda$1/0x00007fdd00000a08.run()", "M$$Lambda$1.run()"),
        ("void java.util.HashMap.<init>(java.util.Map)", "java.util.HashMap.<init>(java.util.Map)"),
        ("Ljava/util/HashMap;::put", "java.util.HashMap.put"),
        ("Builtin:MathLog2", "Builtin:MathLog2"),
        ("int sum<int>(int)", "int sum<int>(int)"),
    ],
)
def test_runtime_names_are_made_readable(raw_name, expected):
    assert normalize_runtime_name(raw_name) == expected
    assert normalize_runtime_name(expected) == expected


def test_tiers_add_up_and_namesakes_stay_apart():
    path = write_stacks(
        "m;JS:~run /a.js:1:14 1\nm;JS:*run /a.js:1:14 20\nm;JS:*run /a.js:2:14 300\n"
    )
    assert count_by_symbol(path) == {"run (/a.js:1)": 21, "run (/a.js:2)": 300}
    assert sum(count_by_symbol(path, "-i", "run").values()) == 321


def test_py_spy_functions_have_their_files():
    path = write_stacks(
        "m (m.py:9);run (a.py:3) 50\nm (m.py:9);run (a.py:4) 4\nm (m.py:8);K.run (b.py:3) 14\n"
    )
    assert count_by_symbol(path) == {"run (a.py)": 54, "K.run (b.py)": 14}
    assert count_by_symbol(path, "-i", "K.run") == {"K.run (b.py)": 14}


def test_added_namesakes_in_different_scripts_stay_apart():
    opstore.add(
        "run", {(("run", "a.py", 3),): 5, (("run", "a.py", 4),): 2, (("run", "b.py", 3),): 1}
    )
    assert [(row["symbol"], row["samples"]) for row in read_rows("opannotate")] == [
        ("run", 7),
        ("run", 1),
    ]


def test_collapsed_stacks_of_profiling_sampling():
    path = write_stacks(
        "tid:7;<native>;s.py:<module>:5;s.py:spin:3 20\ntid:8;s.py:<module>:5;s.py:spin:4 10\n"
    )
    assert count_by_symbol(path, "--inclusive") == {
        "spin (s.py)": 30,
        "<module> (s.py)": 0,
        "<native>": 0,
    }
    assert sum_by_key(read_rows("opannotate", path, "--lines"), "line") == {3: 20, 4: 10}
    assert sum_by_key(read_rows("optime", path, "--by", "tid"), "tid") == {7: 20, 8: 10}


def test_sources_are_kept_if_they_fit_the_frames():
    Path("s.py").write_text("def spin():\n    return 1 + 1\n")
    Path("util.py").write_text("unrelated = 1\nprivate = 2\n")
    path = write_stacks("m;spin (s.py:2) 20\nm;parse (util.py:2) 5\n")
    assert "return 1 + 1" in run_checked("opannotate", path, "-s").out
    run_checked("opstore", "import", path)
    Path("s.py").unlink()
    result = run_checked("opannotate", "-s")
    assert "return 1 + 1" in result.out
    assert "private" not in result.out
    assert "may be wrong" not in result.out + result.err


def test_hide_native_charges_the_nearest_runtime_function():
    path = write_stacks(
        "main;py::outer:/a.py;eval;py::inner:/a.py;eval;memcpy 5\n"
        "main;py::outer:/a.py;eval 3\n"
        "start;JS:*parse /a.js:3:15;Builtin:JsonParse 7\n"
        "start;void app.Main.run();Interpreter;jint_arraycopy 11\n"
        "start;app/Main.work_[j];write;ksys_write_[k] 13\n"
        "start;net/http.Serve;gc 17\n"
    )
    rows = read_rows("opannotate", path, "--hide-native", "--inclusive")
    assert {row["symbol"]: (row["samples"], row["total_samples"]) for row in rows} == {
        "inner (/a.py)": (5, 5),
        "outer (/a.py)": (3, 8),
        "parse (/a.js:3)": (7, 7),
        "app.Main.run()": (0, 11),
        "Interpreter": (11, 11),
        "app/Main.work": (13, 13),
        "[hidden]": (17, 17),
    }
    assert len(opstore.open(path, hide_native=True).symbols()) == 6


def test_hide_native_without_runtime_functions_gives_the_remedy():
    path = write_stacks("main;parse 5\n")
    assert "--runtime-symbols" in run_expecting_error("opannotate", path, "--hide-native")


@pytest.mark.parametrize("options", [[], ["--inclusive"]], ids=str)
def test_diff_matches_functions_that_moved(options):
    before = write_stacks(
        "JS:~top /old/a.js:1:1;JS:~run /old/a.js:9:1 1000\nm;JS:*run /old/a.js:20:1 50\n",
        "before.txt",
    )
    after = write_stacks(
        "JS:*top /new/a.js:2:1;JS:*run /new/a.js:12:1 2000\nm;JS:*run /new/a.js:23:1 50\n",
        "after.txt",
    )
    rows = read_rows("opstore", "diff", before, after, "-e", "m", *options)
    changes = {row["symbol"]: row["change_percent"] for row in rows[1:]}
    expected = {"run (/new/a.js:12)": 100, "run (/new/a.js:23)": 0}
    assert changes == expected | ({"top (/new/a.js:2)": 100} if options else {})


def test_terminal_drops_directories_first():
    assert (
        shorten_symbol("K.get (/usr/lib/python3.15/re/_parser.py)", 26) == "K.get (…/re/_parser.py)"
    )


@pytest.mark.parametrize(
    "command", [["annotate", "-s"], ["annotate", "-a"], ["view", "-o", "page.html"]], ids=str
)
def test_hidden_stacks_have_no_listing(command):
    path = write_stacks("main;work (a.py:1) 5\nstart;collect 50\n")
    assert "[hidden]" not in run_checked("opstore", *command, path, "--hide-native").out
