"""`diff --time`, on recordings whose cost per second is known."""

import pytest

import opstore
from tests.query.test_time import MILLISECOND, write_samples
from tests.support.commands import read_rows, run_checked, run_command


def import_samples(name, samples, *options):
    """Import `samples` of (offset in ms, function), each with a period of 1 ms."""
    rows = [(offset * MILLISECOND, 10, function, MILLISECOND) for offset, function in samples]
    run_checked("opstore", "import", write_samples(rows, f"{name}.data"), "--name", name, *options)


def list_steady_samples(milliseconds):
    return [(offset, "parse") for offset in range(milliseconds)]


def read_total(*arguments):
    return read_rows("opstore", "diff", *arguments)[0]


def test_range_that_is_empty_by_chance_is_no_change():
    import_samples("sparse", [(offset, "parse") for offset in range(0, 4000, 100)])
    total = read_total("sparse", "--time", "1.02,1.05")
    assert (total["after"], total["verdict"]) == (0, "same")


def test_rounding_of_the_range_is_no_change():
    import_samples("fine", list_steady_samples(3000), "--time-resolution", "10ms")
    import_samples("coarse", list_steady_samples(3001), "--time-resolution", "400ms")
    total = read_total("fine", "coarse", "--time", "0,0.62")
    assert (total["before"], total["after"]) == (620 * MILLISECOND, 620 * MILLISECOND)
    assert (
        run_command(
            "opstore", "diff", "fine", "coarse", "--time", "0,0.62", "--fail-above", 20
        ).status
        == 0
    )


def test_run_that_ends_within_the_range_costs_less():
    import_samples("long", list_steady_samples(3000))
    import_samples("short", list_steady_samples(1500))
    total = read_total("long", "short", "--time", "1,2")
    assert (total["before"], total["after"]) == (1000 * MILLISECOND, 500 * MILLISECOND)


def test_api_applies_a_range_to_one_or_both_sides():
    import_samples("steady", list_steady_samples(3000))
    import_samples(
        "spiky",
        sorted(list_steady_samples(3000) + [(offset, "spike") for offset in range(1000, 2000)]),
    )
    steady, spiky = opstore.open("steady"), opstore.open("spiky")
    for table in (steady.diff(spiky, time=(1, 2)), spiky.diff(time="1,2")):
        total = next(iter(table))
        assert (total["before"], total["after"]) == pytest.approx((1e9, 2e9), rel=0.01)
    assert next(iter(steady.diff(spiky, time=(0, 1))))["change_percent"] == 0
