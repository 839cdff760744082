"""A damaged session gives its original answer or an error that names it, never other numbers."""

import random
from collections import Counter
from pathlib import Path

import pytest

from tests.support.children import Child, assert_no_faults, scale_iterations
from tests.support.commands import Result, list_sessions, run_checked, run_command
from tests.support.profiles import REPORTS, build_random_recording

_PAGE_SIZE = 4096


def run_reports() -> list[Result]:
    return [run_command(*command, "session:s", "--format", "csv") for command in REPORTS]


def assert_original_output_or_error(
    actual: list[Result], original: list[Result], path: Path
) -> None:
    for result, expected in zip(actual, original, strict=True):
        if result.status:
            assert (result.status, result.out) == (1, ""), result.err
            [line] = result.err.splitlines()
            assert str(path) in line
        else:
            assert result.out == expected.out


def corrupt_bytes(data: bytes, seed: int, offsets: list[int] | range) -> bytes:
    rng = random.Random(seed)
    if seed % 5 == 0:
        return data[: rng.randrange(len(data))]
    offset = rng.choice(offsets)
    xor_mask = rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return data[:offset] + bytes([data[offset] ^ xor_mask]) + data[offset + 1 :]


@pytest.fixture
def live_path(project, store) -> Path:
    for seed in range(2):
        data = build_random_recording(project, seed=seed).write()
        run_checked("opstore", "import", data, "--name", "s", "--append")
    return store / "s.oplive"


def test_damaged_snapshot_gives_the_original_answer_or_names_the_file(live_path, store):
    run_checked("opstore", "freeze", "s")
    path = store / "s.opsnap"
    data, original = path.read_bytes(), run_reports()
    assert not any(result.status for result in original)

    def check_seed(seed: int) -> None:
        path.write_bytes(corrupt_bytes(data, seed, range(len(data))))
        assert_original_output_or_error(run_reports(), original, path)
        verify_result = run_command("opstore", "verify", path)
        assert verify_result.status == 1, verify_result
        assert "s.opsnap" in verify_result.out + verify_result.err

    assert_no_faults(check_seed, range(scale_iterations(200, 10_000)))


def test_damaged_live_session_never_gives_other_numbers(live_path):
    path = live_path / "data.mdb"
    data, original = path.read_bytes(), Child(run_reports).wait_result()
    assert not any(result.status for result in original)
    # Much of a page is unused, so aim at the bytes in use and at LMDB's own page headers.
    nonzero_offsets = [offset for offset, byte in enumerate(data) if byte]
    header_offsets = [
        offset
        for offset in range(len(data))
        if offset % _PAGE_SIZE < (160 if offset < 2 * _PAGE_SIZE else 48)
    ]
    outcomes = Counter()
    for seed in range(scale_iterations(40, 1000)):
        path.write_bytes(corrupt_bytes(data, seed, header_offsets if seed % 2 else nonzero_offsets))
        (live_path / "lock.mdb").write_bytes(b"")
        actual = Child(run_reports).wait_result()
        assert isinstance(actual, list), (seed, actual)
        assert_original_output_or_error(actual, original, live_path)
        outcome = "error" if any(result.status for result in actual) else "original"
        verify_result = Child(lambda: run_command("opstore", "verify", "s")).wait_result()
        assert isinstance(verify_result, Result), (seed, verify_result)
        if outcome != "original":
            assert verify_result.status == 1, (seed, verify_result)
            assert "s.oplive" in verify_result.out + verify_result.err
        outcomes[outcome] += 1
    print(dict(outcomes))
    assert outcomes["error"]


def test_stray_files_in_the_store_are_ignored(live_path, store):
    before = run_reports()
    for name in ("notes.txt", ".hidden.opsnap", "file.oplive", "tmp/mine", "kept/mine"):
        (store / name).write_text("stray")
    (store / "directory.opsnap").mkdir()
    assert list(list_sessions()) == ["s"]
    assert run_reports() == before
