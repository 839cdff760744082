"""Binaries that are rebuilt, replaced or moved after they ran."""

import pytest

from tests.support.binaries import (
    RENAMED,
    backdate_file,
    compile_source,
    copy_to,
    count_binary_symbols,
    filter_spin_functions,
    get_image_info,
    join_root,
    read_spin_source,
)
from tests.support.commands import read_rows, run_checked
from tests.support.programs import (
    capture_output,
    compile_program,
    count_perf_symbols,
    record_with_perf,
)

BUILD_IDS = {"new": "sha1", "none": "none", "same": "0x1234abcd", "same-long": "0x" + "5a" * 20}


def rebuild_binary(binary, *flags):
    return compile_source(
        "\n\n\n" + read_spin_source().replace("* 3", "* 1234567"), binary, "-g", *RENAMED, *flags
    )


@pytest.mark.parametrize("kind", BUILD_IDS)
def test_rebuild_after_import_keeps_names_lines_source_and_assembly(kind, project):
    flag = f"-Wl,--build-id={BUILD_IDS[kind]}"
    (project / ".git").mkdir()
    binary = compile_program("spin.c", project, flag)
    data = record_with_perf(binary)
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    run_checked("opstore", "import", data, "--name", "old")
    run_checked(
        "opstore", "import", record_with_perf(rebuild_binary(binary, flag)), "--name", "new"
    )
    run_checked("opstore", "symbolize", "old")

    assert "new_hot" in count_binary_symbols(binary, "new")
    assert filter_spin_functions(count_binary_symbols(binary, "old")) == expected
    line = read_spin_source().splitlines().index("SPIN(hot, 16000000)") + 1
    assert {row["line"] for row in read_rows("opannotate", "old", "--lines", "-i", "hot")} == {line}
    source = run_checked("opannotate", "old", "-s", "-i", "hot", "--context", "9").out
    assert "sink * 3" in source
    assert "imul" in run_checked("opannotate", "new", "-a", "-i", "new_hot").out
    assert "imul" not in run_checked("opannotate", "old", "-a", "-i", "hot").out


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["new", "none", "same"])
def test_rebuild_before_import_never_gives_the_new_names(kind, in_place, project):
    flag = f"-Wl,--build-id={BUILD_IDS[kind]}"
    binary = compile_program("spin.c", project, flag)
    data = record_with_perf(binary)
    total = sum(count_perf_symbols(data, binary).values())
    if in_place:
        binary.write_bytes(rebuild_binary(project / "next", flag).read_bytes())
    else:
        rebuild_binary(binary, flag)
    run_checked("opstore", "import", data)
    assert count_binary_symbols(binary) == {"[unknown]": total}
    assert "changed after it was recorded" in get_image_info(binary)["problem"]
    assert len(read_rows("opannotate", "-d", f"image:{binary}")) > 1


@pytest.mark.parametrize("kind", ["new", "same-long"])
def test_perfs_cache_supplies_the_binary_that_ran(kind, project):
    flag = f"-Wl,--build-id={BUILD_IDS[kind]}"
    binary = compile_program("spin.c", project, flag)
    data = record_with_perf(binary)
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    (project / "cache").mkdir()
    capture_output("perf", "--buildid-dir", project / "cache", "buildid-cache", "--add", binary)
    rebuild_binary(binary, flag)
    run_checked("opstore", "import", data, "--buildid-dir", project / "cache")
    assert filter_spin_functions(count_binary_symbols(binary)) == expected


def test_binary_replaced_during_the_recording_is_not_named_from_its_successor(project):
    binary = compile_program("spin.c", project)
    rebuild_binary(project / "next")
    script = project / "run"
    script.write_text("#!/bin/sh\n./spin\nmv next spin\nsleep 0.05\n")
    script.chmod(0o755)
    run_checked("opstore", "import", record_with_perf(script))
    assert set(count_binary_symbols(binary)) == {"[unknown]"}


@pytest.mark.parametrize("kind", ["new", "none"])
def test_root_supplies_a_binary_that_was_replaced(kind, project):
    flag = f"-Wl,--build-id={BUILD_IDS[kind]}"
    binary = compile_program("spin.c", project, flag)
    data = record_with_perf(binary)
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    backdate_file(copy_to(binary, join_root(project / "container", binary)), 60)
    rebuild_binary(binary, flag)
    run_checked("opstore", "import", data, "--root", project / "container")
    assert filter_spin_functions(count_binary_symbols(binary)) == expected


def test_binary_deleted_before_it_was_mapped_is_found_beneath_the_root(project):
    binary = compile_program("spin.c", project)
    backdate_file(copy_to(binary, join_root(project / "container", binary)), 60)
    script = project / "run"
    script.write_text("#!/bin/sh\nexec 3<spin\nrm spin\nexec /proc/self/fd/3\n")
    script.chmod(0o755)
    run_checked("opstore", "import", record_with_perf(script), "--root", project / "container")
    assert all(filter_spin_functions(count_binary_symbols(f"{binary} (deleted)")).values())
