"""The Code view lists one function of one build, and links its source to its assembly."""

# ruff: noqa: F811 (fixtures are imported)

import shlex

import pytest

from tests.support.binaries import compile_source, list_functions, write_recording_at
from tests.support.browser import browser, read_cells, read_counts, view  # noqa: F401
from tests.support.commands import count_by_symbol, run_checked
from tests.support.programs import capture_output
from tests.support.stacks import add_session

INLINING_SOURCE = """volatile int total, other;
static inline void bump(void) {
    total++;
}
__attribute__((noinline)) void second(void) { other = 1; bump(); }
int main(void) { bump(); other = 2; second(); return 0; }
"""


def list_addresses(binary, function: str) -> list[int]:
    """Return the address of each instruction of `function`, from objdump."""
    text = capture_output("objdump", f"--disassemble={function}", "--no-show-raw-insn", binary)
    return [int(line.split(":")[0], 16) for line in text.splitlines() if ":\t" in line]


def find_source_lines(binary, addresses) -> dict[int, str]:
    """Return FILE:LINE for each address, from addr2line."""
    text = capture_output("addr2line", "-s", "-e", binary, *map(hex, addresses))
    return dict(zip(addresses, (line.split()[0] for line in text.splitlines()), strict=True))


def import_samples(binary, counts: dict[int, int], name: str = "one") -> None:
    path = write_recording_at(binary, counts)
    run_checked("opstore", "import", path, "--name", name, "--source-root", binary.parent)


def is_in_view(page, selector: str) -> bool:
    """Return whether the centre of the first match is on screen and not covered."""
    return page.eval_on_selector(
        selector,
        """element => { const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.x + 9, box.y + box.height / 2)); }""",
    )


@pytest.fixture
def inlining_binary(project):
    binary = compile_source(INLINING_SOURCE, project / "app", "-g")
    addresses = list_addresses(binary, "main") + list_addresses(binary, "second")
    import_samples(binary, dict.fromkeys(addresses, 1))
    return binary, find_source_lines(binary, addresses)


def test_an_inlined_function_has_its_source_and_assembly(view, inlining_binary):
    expected = {
        f"{address:x}": 1 for address, line in inlining_binary[1].items() if line == "app.c:3"
    }
    page = view("--inline", fragment="view=code")
    page.click(".listed a:text-is('bump')")
    page.wait_for_selector("text=Inlined into second")
    assert read_counts(page, ".instruction") == expected
    counts = read_counts(page, "table.source .source")
    assert {line: count for line, count in counts.items() if count} == {"3": len(expected)}
    assert count_by_symbol("--inline")["bump"] == len(expected)


def test_the_suggested_command_lists_the_function(view, inlining_binary, monkeypatch):
    monkeypatch.setattr("opstore.web.listings._select_hottest_functions", lambda _: [])
    page = view("--inline", "comm:app", "--ignore", "secon[d]", fragment="view=summary")
    add_session("later", {"unrelated": 1})
    page.click(".symbols a:text-is('bump')")
    page.click("#tab-code")
    command = shlex.split(page.text_content("main.code code"))
    output = run_checked(*command).out
    assert ("total++" in output, "\nsecond " in output) == (True, False)


def test_a_long_function_opens_at_its_hottest_line_with_links(view, project):
    (project / "step.h").write_text(
        "static inline void step(void) {\n" + "total ^= 3;\n" * 150 + "}\n"
    )
    body = "total += 7;\n" * 300
    source = f'volatile int total;\n#include "step.h"\nint main(void) {{\n{body}step();\n{body}}}\n'
    binary = compile_source(source, project / "app", "-g")
    addresses = list_addresses(binary, "main")
    lines, hottest = find_source_lines(binary, addresses), addresses[-100]
    import_samples(binary, dict.fromkeys(addresses[::29], 1) | {hottest: 500})
    page = view(fragment="view=code")
    source_row = f"table.source tr:has(.position :text-is('{lines[hottest].split(':')[1]}'))"
    assert is_in_view(page, source_row)
    assert is_in_view(page, f".instruction:has(:text-is('{hottest:x}'))")
    assert is_in_view(page, "table.assembly th")

    file_name, number, checked_count = "", "", 0
    for row in read_cells(page, "table.assembly tbody tr"):
        if len(row) == 1:
            file_name = row[0].split(":")[0].rpartition("/")[2]
        elif "lines pruned" in row[-1]:
            file_name, number = "", ""
        elif row[-1].startswith(("total", "}", "int main")):
            number = row[2]
        else:
            assert f"{file_name}:{number}" == lines[int(row[2], 16)]
            checked_count += 1
    assert 0 < checked_count < len(addresses)

    first_line = lines[addresses[29]]
    page.click(f"table.source .position button:text-is('{first_line.split(':')[1]}') >> nth=0")
    assert is_in_view(page, ".instruction.chosen")
    assert {lines[int(key, 16)] for key in read_counts(page, ".instruction.chosen")} == {first_line}


def test_static_functions_of_one_name_are_told_apart(view, project):
    helper = "static __attribute__((noinline)) int work(volatile int *p) {{ return *p {}; }}\n"
    (project / "other.c").write_text(helper.format("* 77") + "int run(int *p) { return work(p); }")
    source = helper.format("+ 55") + "int main(int count) { return work(&count); }"
    binary = compile_source(source, project / "app", "-g", "other.c")
    starts = [start for name, start, _ in list_functions(binary) if name == "work"]
    import_samples(binary, dict(zip(starts, (30, 10), strict=True)))
    page = view(fragment="view=code")
    for index, (start, count) in enumerate(zip(starts, (30, 10), strict=True)):
        page.click(f".listed a >> nth={index}")
        page.wait_for_selector(f".listed .chosen:has-text('at {start:#x}')")
        assert ("* 77" in page.text_content("#pane-source")) != (
            "+ 55" in page.text_content("#pane-source")
        )
        assert sum(read_counts(page, ".instruction").values()) == count
    output = run_checked("opannotate", "-s").out
    assert (
        "app.c\ncpu-clock: 30 samples" in output,
        "other.c\ncpu-clock: 10 samples" in output,
    ) == (True, True)
    assert f"at {starts[1]:#x}" in run_checked("opannotate", "-a").out


def test_two_builds_are_told_apart(view, project):
    for name, count in (("old", 30), ("new", 10)):
        binary = compile_source(f"int main(void) {{ return {count}; }}", project / "app", "-g")
        import_samples(binary, {list_addresses(binary, "main")[0]: count}, name)
    page = view("old", "new", fragment="view=code")
    assert len({row[1] for row in read_cells(page, ".listed tbody tr")}) == 2
    for index, count in enumerate((30, 10)):
        page.click(f".listed a >> nth={index}")
        page.wait_for_selector(f"#pane-source :text('return {count};')")
        assert sum(read_counts(page, ".instruction").values()) == count
        assert read_counts(page, "table.source .source") == {"1": count}


def test_code_with_no_line_is_not_shown_under_the_previous_line(project):
    source = 'int main(void) { __asm__("nop; .loc 1 0; cltq; .loc 1 1"); return 0; }'
    binary = compile_source(source, project / "app", "-gdwarf-4", compiler="clang")
    import_samples(binary, dict.fromkeys(list_addresses(binary, "main"), 1))
    lines = run_checked("opannotate", "-s", "-a").out.splitlines()
    assert (
        "(no line)"
        in lines[next(index for index, line in enumerate(lines) if line.endswith("cltq")) - 1]
    )
