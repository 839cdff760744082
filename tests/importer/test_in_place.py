"""Reports on a file without a store: the projection, and the cache of conversions."""

import os
import time

import pytest

from opstore.importer import in_place
from tests.support.binaries import filter_spin_functions
from tests.support.commands import count_by_symbol, read_rows, run_checked
from tests.support.programs import (
    capture_output,
    compile_program,
    count_perf_symbols,
    record_with_perf,
)


@pytest.fixture
def recording(project):
    binary = compile_program("spin.c", project, "-g")
    data = record_with_perf(binary, "-g")
    wait_for_clock_tick()
    return binary, data


def wait_for_clock_tick():
    """Files changed within one tick of the kernel's coarse clock are never cached."""
    time.sleep(0.05)


@pytest.fixture
def conversions(monkeypatch):
    """The options of each conversion that ran."""
    calls, convert_file = [], in_place._convert_file

    def record_call(path, options, sources):
        calls.append(options)
        return convert_file(path, options, sources)

    monkeypatch.setattr(in_place, "_convert_file", record_call)
    return calls


def count_spin_symbols(binary, data):
    return filter_spin_functions(count_by_symbol(data, binary))


def test_flat_report_skips_stacks_and_is_converted_once(recording, conversions):
    binary, data = recording
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    assert all(expected.values()) and count_spin_symbols(binary, data) == expected
    assert count_spin_symbols(binary, data) == expected
    assert [call.unused_details for call in conversions] == [
        {"stacks", "sources", "contexts", "times"}
    ]


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--no-idle"],
        ["--by", "pid"],
        ["comm:spin"],
        ["--inclusive"],
        ["--lines"],
        ["--focus", "warm"],
        ["--hide", "hot"],
    ],
)
def test_cached_flat_conversion_does_not_serve_a_report_that_needs_more(recording, options):
    _, data = recording
    run_checked("opstore", "import", data, "--name", "stored")
    run_checked("opannotate", data)
    assert read_rows("opannotate", data, *options) == read_rows("opannotate", "stored", *options)


def test_source_listing_after_a_flat_report_has_the_source(recording):
    _, data = recording
    run_checked("opannotate", data)
    assert "SPIN(hot" in run_checked("opannotate", data, "-s").out


def test_rewritten_input_is_read_again(recording, project):
    binary, data = recording
    first_counts = count_by_symbol(data)
    (project / "second").mkdir()
    other = record_with_perf(binary.copy_into(project / "second", preserve_metadata=True))
    status = data.stat()
    data.write_bytes(other.read_bytes())
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    wait_for_clock_tick()
    assert count_by_symbol(data) == count_by_symbol(other) != first_counts


def test_binary_that_appears_later_is_found(recording, project):
    binary, data = recording
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    binary.rename(project / "moved")
    wait_for_clock_tick()
    assert not any(count_spin_symbols(binary, data).values())
    (project / "moved").rename(binary)
    assert count_spin_symbols(binary, data) == expected


def test_verbose_explains_the_binaries_of_a_cached_file(recording):
    binary, data = recording
    run_checked("opannotate", data)
    assert str(binary) in run_checked("opannotate", data, "--verbose").err


def test_source_that_appears_later_is_listed(project):
    source = project / "sources" / "nested" / "loop.c"
    source.parent.mkdir(parents=True)
    source.write_text(text := "int main(void) { for (volatile int i = 0; i < 50000000; i++); }\n")
    capture_output("gcc", "-g", "-o", project / "loop", source)
    data = record_with_perf(project / "loop")
    source.rename(source.with_suffix(".moved"))
    wait_for_clock_tick()
    assert text.strip() not in run_checked("opannotate", data, "-s").out
    source.with_suffix(".moved").rename(source)
    assert text.strip() in run_checked("opannotate", data, "-s").out
