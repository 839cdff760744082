"""Compares imports of OProfile sample directories with opreport's output."""

import csv
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.children import assert_no_faults
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    sum_by_key,
)
from tests.support.machine import get_corpus_file
from tests.test_fuzz import SEEDS, check_import, mutate_bytes

SESSIONS = ["plain", "separate", "anon", "callgraph"]


@pytest.fixture(scope="module")
def ledger(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("ledger")
    subprocess.run(
        ["tar", "xzf", get_corpus_file("oprofile/ledger.tar.gz")], cwd=directory, check=True
    )
    return directory


def read_expected_counts(name: str, *keys: str) -> dict:
    with get_corpus_file(f"oprofile/expected/{name}.tsv").open() as file:
        table = list(csv.DictReader(file, delimiter="\t"))
    return sum_by_key([{**row, "samples": int(row["samples"])} for row in table], *keys)


def read_demo_rows(*arguments: object) -> list[dict]:
    """Return the demo program's rows without PLT entries, which opreport omits."""
    return [
        row
        for row in read_rows("opannotate", *arguments, "image:/opt/demo/*")
        if "plt" not in row["symbol"]
    ]


@pytest.mark.parametrize("session", SESSIONS)
def test_image_and_symbol_counts_match_opreport(session, ledger, imported):
    imported("s", ledger / "sessions" / session, "--root", ledger / "root")
    image_aliases = {"/proc/kallsyms": "[kernel]", "anon": "[anon]"}
    images = read_expected_counts(f"{session}.images", "image")
    assert count_by_image("s") == {
        image_aliases.get(name.split()[0], name): count for name, count in images.items()
    }
    assert sum_by_key(read_demo_rows("s"), "image", "symbol") == read_expected_counts(
        f"{session}.symbols", "image", "symbol"
    )
    period = 750_000 if session == "callgraph" else 200_000
    assert all(row["period"] == row["samples"] * period for row in read_rows("optime", "s"))


def test_address_counts_match_opreport(ledger, imported):
    imported("s", ledger / "sessions/plain", "--root", ledger / "root")
    actual = {
        (row["image"], int(row["address"], 16)): row["samples"] for row in read_demo_rows("s", "-d")
    }
    expected = read_expected_counts("plain.offsets", "image", "address")
    assert actual == {
        (image, int(address, 16)): count for (image, address), count in expected.items()
    }


def test_arcs_are_used_only_by_the_call_graph(ledger, imported):
    imported("s", ledger / "sessions/callgraph", "--root", ledger / "root")
    table = [row for row in read_rows("opannotate", "s", "-c") if row["relation"] == "callee"]
    demo_rows = [
        row for row in table if "/opt/demo" in row["image"] and "/opt/demo" in row["other_image"]
    ]
    arcs = sum_by_key(
        [row for row in demo_rows if "plt" not in row["other_symbol"]], "symbol", "other_symbol"
    )
    assert arcs == read_expected_counts("callgraph.arcs", "caller", "callee")
    assert "has no stacks" in run_expecting_error("opannotate", "s", "--inclusive")


def test_thread_and_cpu_counts_match_the_sample_files(ledger, imported):
    expected = Counter()
    for path in (ledger / "sessions/separate").rglob("CPU_CLK*"):
        u32_values = memoryview(path.read_bytes()).cast("I")
        expected[tuple(path.name.split(".")[3:])] += sum(
            u32_values[32 : 26 + 4 * u32_values[19] : 4]
        )
    imported("s", ledger / "sessions/separate")
    actual = sum_by_key(read_rows("optime", "s", "--by", "pid,tid,cpu"), "pid", "tid", "cpu")
    assert len(expected) > 1
    assert {tuple(map(str, key)): count for key, count in actual.items()} == expected


@pytest.mark.parametrize("session_path", ["var/lib/oprofile", "home/user/project/oprofile_data"])
def test_oparchive_is_symbolized_from_archived_binaries(session_path, ledger, project):
    shutil.copytree(ledger / "root", "kept")
    shutil.copytree(ledger / "sessions/plain", project / "kept" / session_path)
    run_checked("opstore", "import", "kept", "--name", "s")
    assert sum_by_key(read_demo_rows("s"), "symbol") == read_expected_counts(
        "plain.symbols", "symbol"
    )

    os.utime("kept/opt/demo/lib/libmoney.so", (1, 1))
    run_checked("opstore", "import", "kept", "--name", "rebuilt")
    assert count_by_symbol("rebuilt", "image:libmoney.so").keys() == {"[unknown]"}


def test_invalid_sessions_and_options_are_rejected(ledger):
    assert "several OProfile sessions" in run_expecting_error("opstore", "import", ledger)
    assert "--time" in run_expecting_error(
        "opstore", "import", ledger / "sessions/plain", "--time", "0,1"
    )
    sample_file = next(Path(shutil.copytree(ledger / "sessions/plain", "s")).rglob("CPU_CLK*"))
    sample_file.write_bytes(sample_file.read_bytes()[:200])
    assert f"{sample_file.name} is damaged" in run_expecting_error("opstore", "import", "s")


def test_fuzzed_sample_files_do_not_crash(ledger, store):
    session_copy = Path(shutil.copytree(ledger / "sessions/callgraph", "copy"))
    files = sorted(session_copy.rglob("CPU_CLK*"))

    def check_seed(seed: int) -> None:
        data = (path := files[seed % len(files)]).read_bytes()
        path.write_bytes(mutate_bytes(data, seed, [range(80), range(120, 200)]))
        check_import(store, session_copy)
        path.write_bytes(data)

    assert_no_faults(check_seed, SEEDS)
