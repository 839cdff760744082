"""Files of format version 1, which every release must open."""

import shutil

import duckdb
import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    run_checked,
    run_expecting_error,
)
from tests.support.machine import DEMO

V1 = DEMO.parent / "v1"
EXPECTED = {
    symbol: int(samples)
    for symbol, samples in map(str.split, (DEMO / "expected.tsv").read_text().splitlines())
}
EXPECTED_BLOBS = {(DEMO / "root/opt/demo" / name).read_bytes() for name in ("demo", "demo.c")}


def assert_expected_counts(selection: str, multiplier: int = 1) -> None:
    expected = {symbol: multiplier * samples for symbol, samples in EXPECTED.items()}
    assert count_by_image(selection) == {"/opt/demo/demo": sum(expected.values())}
    for options in ([], ["-d"], ["--by", "tid"]):
        assert count_by_symbol(selection, *options) == expected
    run_checked("opstore", "verify", selection)


@pytest.fixture
def old_store(store):
    return shutil.copytree(V1 / "store", store)


@pytest.mark.parametrize("name", ["live", "frozen"])
def test_session_in_a_store_gives_perfs_counts(name, old_store):
    assert (list_sessions()[name]["state"], list_sessions()[name]["labels"]) == (name, "format=1")
    assert_expected_counts(name)


def test_store_can_still_be_changed(old_store):
    run_checked("opstore", "merge", "session:live,frozen", "--name", "both")
    assert_expected_counts("both", multiplier=2)
    import_arguments = [DEMO / "perf.data", "--root", DEMO / "root"]
    run_checked("opstore", "import", *import_arguments, "--name", "live", "--append")
    run_checked("opstore", "freeze", "live")
    assert_expected_counts("live", multiplier=2)


def test_gc_knows_which_files_the_sessions_need(old_store):
    run_checked("opstore", "gc")
    assert set(read_files(old_store / "kept").values()) == EXPECTED_BLOBS


@pytest.mark.parametrize("name", ["demo.opsnap", "demo.tar.zst"])
def test_file_gives_perfs_counts_in_place_and_imported(name, project, store):
    shutil.copy(V1 / name, project)
    assert_expected_counts(name)
    run_checked("opstore", "import", name)
    [imported] = list_sessions()
    assert_expected_counts(imported)
    assert set(read_files(store / "kept").values()) == (EXPECTED_BLOBS if "tar" in name else set())


def test_dataset_is_recognised_by_its_selection(old_store, project):
    dataset = shutil.copytree(V1 / "dataset", project / "dataset")
    export = ("opstore", "export", "frozen", "--to", "parquet", "-o", dataset)
    selection = ("image:/opt/demo/demo", "comm:demo", "--focus", "run", "--hide", "_start")
    files_before = read_files(dataset)
    assert "already holds" in run_checked(*export, *selection).err
    assert "another selection" in run_expecting_error(*export)
    assert read_files(dataset) == files_before

    query = "SELECT symbol, sum(samples) FROM 'dataset/day=*/*/*.parquet' GROUP BY symbol"
    assert dict(duckdb.sql(query).fetchall()) == {
        symbol: EXPECTED[symbol] for symbol in ("is_prime", "count_primes")
    }
    run_checked(*export, "--force")
    assert dict(duckdb.sql(query).fetchall()) == EXPECTED


@pytest.mark.parametrize("options", [[], ["-d"]], ids=["summary", "timeline"])
def test_unsorted_time_parts_give_perfs_counts(options, project):
    shutil.copy(DEMO.parent / "time-axis/demo.opsnap", project)
    assert_expected_counts("demo.opsnap")
    # `perf script` lists 99 samples in the first 100 ms, all in one function.
    assert count_by_symbol("demo.opsnap", "--time", ",0.1", *options) == {"is_prime": 99}
    assert count_by_symbol("demo.opsnap", "--time", "0.1,", *options) == EXPECTED | {
        "is_prime": EXPECTED["is_prime"] - 99
    }
