"""Listings of a small program whose samples lie on known lines."""

import csv
import io
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.commands import (
    count_by_symbol,
    read_rows,
    run_checked,
    run_expecting_error,
    run_on_terminal,
    strip_colour,
    sum_by_key,
)
from tests.support.linked import (
    build_recording_at,
    list_function_ranges,
    parse_inline_chain,
    run_addr2line,
    run_objdump,
)
from tests.support.perfdata import Event, Recording
from tests.support.programs import capture_output

SOURCE = b"""\
volatile int sink;
static inline __attribute__((always_inline)) void inner(int x) {
    sink = x * 3; /* first */
}
static inline __attribute__((always_inline)) void middle(int x) {
    inner(x + sink);
}
int main(int count, char **words) {
    for (int i = 0; i < count; i++)
        middle(i);
    return 0;
}
"""


class SampledProgram:
    """A program compiled from `source`, with one sample on each instruction of main."""

    def __init__(self, source: bytes = SOURCE, *flags: str, name: str = "app.c") -> None:
        self.source, self.binary = Path(name).absolute(), Path("app").absolute()
        self.source.write_bytes(source)
        capture_output("gcc", "-O1", "-g", "-Wl,--build-id", *flags, self.source, "-o", self.binary)
        main = list_function_ranges(self.binary)["main"]
        self.addresses = [address for address in run_objdump(self.binary) if address in main]
        self.data = build_recording_at(self.binary, self.addresses).write()

    def count_lines(self, depth: int = 0) -> dict[int, int]:
        chains = run_addr2line(self.binary, self.addresses, "llvm-addr2line")
        return Counter(chain[depth][2] for chain in chains.values())

    def import_session(self, name: str = "run") -> SampledProgram:
        run_checked("opstore", "import", self.data, "--name", name)
        return self


def run_annotate(*arguments: object) -> str:
    return run_checked("opannotate", *arguments).out


def parse_line_counts(text: str) -> dict[int, int]:
    """Return the sample count by line number in a source listing."""
    matches = re.findall(r"(?m)^ +(\d+) +[\d.]+% +(?:\+\d+ +)?(\d+)(?:  |$)", text)
    return {int(line): int(samples) for samples, line in matches}


def count_by_line(*arguments: object) -> dict[int, int]:
    return {
        line: count
        for line, count in sum_by_key(read_rows("opannotate", *arguments), "line").items()
        if count
    }


def test_inlined_cost_is_attributed_to_its_line_or_call_site(imported):
    program = SampledProgram()
    imported("run", program.data)
    assert count_by_line("--lines") == program.count_lines(0)
    assert count_by_line("--call-lines") == program.count_lines(-1)
    chains = run_addr2line(program.binary, program.addresses).values()
    assert count_by_symbol("--inline") == Counter(chain[0][0] for chain in chains)
    (row,) = read_rows("opannotate", "--lines", "--inline", "-i", "inner")
    path = str(program.source)
    assert parse_inline_chain(row) == [("inner", path, 3), ("middle", path, 6), ("main", path, 10)]
    calls = sum_by_key(read_rows("opannotate", "-s"), "line", of="inlined_samples")
    assert (calls[6], calls[10]) == (
        program.count_lines()[3],
        program.count_lines()[3] + program.count_lines()[6],
    )


def test_every_listing_kind_includes_every_sample(imported):
    program = SampledProgram()
    imported("run", program.data)
    assert (
        parse_line_counts(run_annotate("-s"))
        == count_by_line("-s")
        == count_by_line("-s", "-a")
        == program.count_lines()
    )
    for options in (["-a"], ["-s", "-a"], ["-a", "--syntax", "intel"]):
        sampled_addresses = re.findall(r"(?m)^ +1 +[\d.]+% +([0-9a-f]+): ", run_annotate(*options))
        assert [int(address, 16) for address in sampled_addresses] == program.addresses
    assert re.search(
        r"inner, inlined at app.c:6, inlined at app.c:10\n +3 +sink = x", run_annotate("-s", "-a")
    )


def test_listing_an_inlined_function_shows_where_it_runs():
    program = SampledProgram().import_session()
    assert (
        parse_line_counts(run_annotate("-s", "--inline", "-i", "inner"))[3]
        == program.count_lines()[3]
    )


def test_listings_of_a_real_recording_match_symbol_counts(recorded):
    run_checked("opstore", "import", recorded("spin.c")[1])
    for options in (["-s"], ["-a"], ["-s", "-a"], ["--lines"]):
        assert count_by_symbol(*options, "--top", 1000) == count_by_symbol()


@pytest.mark.parametrize("view", ["-s", "-a"])
def test_machine_formats_contain_the_listing(view):
    program = SampledProgram().import_session()
    for name, delimiter in (("csv", ","), ("tsv", "\t")):
        table = list(
            csv.DictReader(io.StringIO(run_annotate(view, "--format", name)), delimiter=delimiter)
        )
        assert list(table[0])[:6] == ["samples", "percent", "period", "event", "image", "symbol"]
        assert sum(int(row["samples"]) for row in table) == len(program.addresses)
    tree = ElementTree.fromstring(run_annotate(view, "--format", "xml"))
    assert len(list(tree.iter("row"))) == len(table)


def test_annotated_files_are_written_and_not_overwritten():
    program = SampledProgram().import_session()
    run_checked("opannotate", "-s", "-o", "out")
    text = Path(f"out{program.source}").read_text()
    assert parse_line_counts(text) == program.count_lines()
    assert all(line in text for line in SOURCE.decode().splitlines())
    assert "--force" in run_expecting_error("opannotate", "-s", "-o", "out")
    run_expecting_error("opannotate", "-s", "-o", "/", "--force", status=2)
    assert program.source.read_bytes() == SOURCE


def test_events_and_sessions_get_separate_columns():
    program = SampledProgram().import_session("once")
    run_checked(
        "opstore",
        "import",
        build_recording_at(program.binary, program.addresses * 2).write(),
        "--name",
        "twice",
    )
    recording = build_recording_at(
        program.binary, program.addresses, Recording([Event(), Event("faults", 1, 2)])
    )
    build_recording_at(program.binary, program.addresses * 2, recording, event=1)
    run_checked("opstore", "import", recording.write(), "--name", "events")
    for selection, titles in (("once,twice", "once .*twice"), ("events", "cpu-clock .*faults")):
        count = program.count_lines()[3]
        text = run_annotate(f"session:{selection}", "-s")
        assert re.search(f"(?m)^ +{titles}", text)
        assert re.search(rf" {count} +[\d.]+% +{2 * count} +[\d.]+% +3 +sink", text)
        combined = re.findall(
            r" 1 +[\d.]+% +2 +[\d.]+% ", run_annotate(f"session:{selection}", "-a")
        )
        assert len(combined) == len(program.addresses)


def test_older_session_lists_its_recorded_code():
    old = SampledProgram().import_session("old")
    lines, code = old.count_lines(), run_annotate("-s", "-a")
    new = SampledProgram(b"\n\n" + SOURCE.replace(b"3; /* first", b"77; /* second")).import_session(
        "new"
    )
    assert run_annotate("old", "-s", "-a") == code
    assert parse_line_counts(text := run_annotate("old", "-s")) == lines
    assert ("first" in text, "second" in text, "warning" in text) == (True, False, False)
    assert parse_line_counts(run_annotate("new", "-s")) == new.count_lines()
    combined = run_annotate("session:old,new", "-s", "--allow-duplicates")
    assert ("first" in combined, "second" in combined) == (True, True)
    totals = sum_by_key(
        read_rows("opannotate", "session:old,new", "-a", "--allow-duplicates"), "session"
    )
    assert totals == {"old": len(old.addresses), "new": len(new.addresses)}


def test_source_edited_after_the_build_is_marked_at_the_head():
    program = SampledProgram()
    program.source.write_bytes(b"\n" + SOURCE)
    os.utime(program.source, (program.binary.stat().st_mtime + 5,) * 2)
    program.import_session()
    run_checked("opannotate", "-s", "-o", "out")
    for text in (
        run_annotate("-s"),
        run_annotate("-s", "-a"),
        Path(f"out{program.source}").read_text(),
    ):
        assert "changed after the binary was built" in "".join(text.splitlines()[:4])


def test_moved_source_is_found_by_a_map_and_marked(project):
    program = SampledProgram()
    (moved := project.parent / "moved").mkdir()
    shutil.move(program.source, moved)
    program.import_session()
    assert "--source-map" in run_annotate("-s")
    assert parse_line_counts(run_annotate("-s")) == program.count_lines()
    text = run_annotate("-s", "--source-map", f"{project}={moved}")
    assert "/* first */" in text
    assert "may not be the source that was compiled" in text.splitlines()[3]


def test_an_archive_is_listed_in_place(store):
    program = SampledProgram().import_session()
    expected = [run_annotate("-s"), run_annotate("-s", "-a")]
    assert "/* first */" in expected[0]
    run_checked("opstore", "archive", "run", "-o", "run.tar.zst")
    shutil.rmtree(store), program.source.unlink(), program.binary.unlink()
    assert [run_annotate("run.tar.zst", "-s"), run_annotate("run.tar.zst", "-s", "-a")] == expected
    assert not store.exists()


@pytest.mark.parametrize("path", ["../home/notes.c", ".env", "passwords", ".git/x.c", "link.c"])
def test_debug_path_does_not_expose_a_private_file(project, path):
    (project / ".git").mkdir()
    (project / "link.c").symlink_to("../home/target.c")
    (project / path).write_text("private\n" * 20)
    program = SampledProgram(f'#line 1 "{project / path}"\n'.encode() + SOURCE).import_session()
    for arguments in (["-s"], ["-s", "-a"], [program.data, "-s"]):
        text = run_annotate(*arguments)
        assert os.path.basename(path) in text
        assert "private\n" not in text


def test_foreign_archive_does_not_read_local_sources(store, project):
    SampledProgram(f'#line 1 "{project}/mine.c"\n'.encode() + SOURCE).import_session()
    run_checked("opstore", "archive", "run", "-o", "theirs.tar.zst")
    Path("mine.c").write_text("private\n" * 20)
    text = run_annotate("theirs.tar.zst", "-s")
    assert "mine.c was not kept" in text
    assert "private" not in text


def test_names_and_source_with_escape_codes_stay_text():
    source = SOURCE.replace(b"first", b"\x1b[2J\x1b]0;x\x07 \xc2\x9b [bold]<script>")
    SampledProgram(source, name='=a, "b" \x1b[31m\udcff.c').import_session()
    run_checked("opannotate", "-s", "-o", "out")
    (written,) = Path("out").rglob("*.c")
    terminal = run_on_terminal("opannotate", "-s", lines=100)
    assert "\x1b[2J" not in terminal
    for text in (
        run_annotate("-s"),
        run_annotate("-s", "-a"),
        written.read_text(),
        strip_colour(terminal),
    ):
        assert r"\x1b[2J\x1b]0;x\x07 \x9b [bold]<script>" in text
        assert r'=a, "b" \x1b[31m\xff.c' in text
        assert text.replace("\n", "").isprintable()
    for name in ("csv", "tsv", "json", "xml", "markdown"):
        assert "\x1b" not in run_annotate("-s", "--format", name), name


@pytest.mark.parametrize(
    "source_bytes",
    [
        SOURCE.replace(b"\n", b"\r\n"),
        SOURCE.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + SOURCE,
        SOURCE.replace(b"sink;\n", b"sink;/* caf\xe9 \x85 \x0c \xe2\x80\xa8 */\n", 1),
        SOURCE.rstrip(),
    ],
    ids=["CRLF", "CR", "BOM", "Latin-1", "no last newline"],
)
def test_encoding_and_line_endings_do_not_change_the_listing(source_bytes):
    program = SampledProgram(source_bytes).import_session()
    texts = [row["source"].partition("/* caf")[0] for row in read_rows("opannotate", "-s")]
    assert texts == SOURCE.decode().splitlines()
    assert parse_line_counts(run_annotate("-s")) == program.count_lines()


def test_a_terminal_gets_colour_and_a_pager_when_the_listing_is_long(monkeypatch):
    SampledProgram().import_session()
    monkeypatch.delenv("MANPAGER", raising=False)
    monkeypatch.setenv("PAGER", "sed s/^/paged:/")
    unpaged_output = run_on_terminal("opannotate", "-s", lines=100)
    assert re.search(r"\x1b\[35mreturn\x1b", unpaged_output)
    assert "paged:" not in unpaged_output
    assert re.search(r"paged:.*\x1b\[35mreturn\x1b", run_on_terminal("opannotate", "-s", lines=8))


def test_corrupt_cache_entry_is_recomputed(store):
    program = SampledProgram().import_session()
    expected = program.count_lines()
    assert count_by_line("--lines") == expected
    (cache_file,) = store.glob("cache/memo-*")
    original = cache_file.read_bytes()
    for offset in range(0, len(original), len(original) // 12):
        for corrupted in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :],
        ):
            cache_file.write_bytes(corrupted)
            assert count_by_line("--lines") == expected
            assert cache_file.read_bytes() == original


def test_cache_key_distinguishes_queries_and_sessions():
    program = SampledProgram().import_session()
    for _ in range(2):
        assert (
            count_by_line("--lines")
            == count_by_line("--lines", "--by", "cgroup,pid")
            == program.count_lines()
        )
        assert count_by_line("--call-lines") == program.count_lines(-1)
        assert count_by_symbol("--lines", "--inline", "-i", "inner") == {
            "inner": program.count_lines()[3]
        }
        assert count_by_symbol("--lines", "--inline", "-i", "middle") == {
            "middle": program.count_lines()[6]
        }
        assert count_by_line("-s") == program.count_lines()
    run_checked(
        "opstore",
        "import",
        build_recording_at(program.binary, program.addresses * 2).write(),
        "--name",
        "run",
        "--append",
    )
    assert (
        count_by_line("--lines")
        == count_by_line("-s")
        == {line: 3 * count for line, count in program.count_lines().items()}
    )
    run_checked("opstore", "rm", "run")
    assert SampledProgram(b"\n" + SOURCE).import_session().count_lines() == count_by_line("--lines")


@pytest.mark.parametrize("symbolize", [False, True])
def test_cache_is_invalidated_when_a_debug_file_appears(symbolize):
    program = SampledProgram()
    expected = program.count_lines()
    capture_output("objcopy", "--only-keep-debug", "app", "app.debug")
    capture_output("objcopy", "--strip-debug", "--add-gnu-debuglink=app.debug", "app")
    Path("app.debug").rename("away")
    program.import_session()
    assert count_by_line("--lines") == {0: len(program.addresses)}
    Path("away").rename("app.debug")
    if symbolize:
        run_checked("opstore", "symbolize", "run")
    assert count_by_line("--lines") == expected


def test_cache_is_invalidated_when_a_split_unit_appears():
    SampledProgram(SOURCE, "-gsplit-dwarf")
    (dwo,) = Path().glob("*.dwo")
    dwo.rename("away")
    run_checked("opstore", "import", "perf.data")
    assert set(count_by_symbol("--lines", "--inline")) == {"main"}
    Path("away").rename(dwo)
    assert set(count_by_symbol("--lines", "--inline")) == {"main", "middle", "inner"}
