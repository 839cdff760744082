"""No field of `perf script -F`, and no thread name, changes the counts."""

import shutil
from pathlib import Path

import pytest

from tests.readers.test_stack_text import write_input
from tests.support.commands import (
    count_by_symbol,
    read_info,
    read_rows,
    run_expecting_error,
    sum_by_key,
)
from tests.support.programs import capture_output, compile_program, run_perf_report

# All of perf 6.1's fields but the default ones, and those that need a branch stack.
FIELDS = """pid trace addr srcline iregs uregs brstack brstacksym brstackoff flags data_src weight
bpf-output callindent insn insnlen synth phys_addr metric misc srccode ipc tod data_page_size
code_page_size ins_lat""".split()  # noqa: SIM905
RECORD_OPTIONS = """record -N --no-bpf-event -e page-faults:u -c 1 -d -W --phys-data --data-page-size
--code-page-size -Iax,bx --user-regs=ax,sp -k monotonic --sample-cpu""".split()  # noqa: SIM905
HEADER = "             app    4711 [001]  4002.210918:          7 cycles: "
FRAME = "          401000 ns::run(int, char)+0x7 (/opt/app)"
# The formats are those of tools/perf/builtin-script.c: (before the comm, before the ip, after it).
BUILT_FIELDS = {
    "machine_pid,vcpu": ("VM:  123 VCPU:002 ", "", ""),
    "retire_lat": ("", f"{12:16}{5:16}", ""),
    "cgroup": ("", f"{12:16} /user.slice/a b", ""),
    "flags": ("", "  tr strt jmp            ", ""),
    "trace": ("", "fd: 0x00000003, count: 12 dead beef", ""),
    "brstack": ("", "", " 0x401000/0x401020/P/-/-/3/COND/-  0x401/0x402/M/-/-/0/RET/- "),
    "brstack,dso": ("", "", " 0x401000(/opt/app)/0x401020(/opt/app)/PN/-/-/3/COND/- "),
    "brstacksym": ("", "", " f(int, int)+0x1(/opt/app)/g+0x2(/opt/app)/P/-/-/3/CALL/- "),
    "disasm": ("", "", "\t\tmovq %rax, (%rdi)"),
    "ipc": ("", "", " \t IPC: 0.52 (36/69) "),
    "page sizes": ("", "", f"{0x1234000:16x} 4K 2M"),
    "brstackinsn": (
        "",
        "",
        "\n\tmain+12:\tapp.c:3\n\t0000000000401000\tinsn: 75 f0 \t# PRED 3 cycles [3] 1.00 IPC"
        "\n\tmismatch of LBR data and executable\n\t... not reaching sample ...\n",
    ),
    "brcntr": ("# Branch counter abbr list:\n# branches:ppp = A\n# '-' No event occurs\n", "", ""),
    "bpf-output": ("", "", '\n      BPF output: 0000: 68 69 00  hi.\n      BPF string: "hi"\n'),
    "metric": (
        "",
        "",
        "\n             app    4711 [001]  4002.210918: \tmetric:  0.5 insn per cycle",
    ),
}


def record_page_faults(binary: Path, *options: str) -> Path:
    data = binary.parent / "perf.data"
    capture_output(
        "perf", *RECORD_OPTIONS, *options, "-o", data, "--", binary, "touch", 30, "thread", 20
    )
    return data


def print_script(data: Path, *options: str) -> str:
    return write_input(capture_output("perf", "script", "-i", data, *options))


@pytest.mark.parametrize("options", [(), ("-g",)], ids=["flat", "stacks"])
def test_added_fields_agree_with_perf_report(options, project, recorded):
    data = record_page_faults(compile_program("pages.c", project), *options)
    expected = run_perf_report(data, "comm", "sym")
    assert expected["pages", "touch"] == 50
    expected_images = sum_by_key(read_rows("optime", data), "image")
    for field in [*FIELDS, ",+".join(FIELDS)]:
        script = print_script(data, "-F", f"+{field}", "--no-inline", "--max-stack", "4")
        rows = read_rows("opannotate", script, "--by", "comm,image")
        assert sum_by_key(rows, "comm", "symbol") == expected, field
        assert sum_by_key(rows, "image") == expected_images, field


@pytest.mark.parametrize("options", [(), ("-g",), ("--call-graph", "dwarf")])
def test_srcline_gives_the_lines_of_the_recording(options, recorded):
    binary, data = recorded("spin.c", options=options)
    script = print_script(data, "-F", "+srcline", "--full-source-path")
    actual, expected = (
        sum_by_key(read_rows("opannotate", path, f"image:{binary}", "--lines"), "file", "line")
        for path in (script, data)
    )
    assert actual == expected
    assert len(expected) >= 3


def test_inlined_frames_with_source_lines_count_toward_their_function():
    frames = [
        "10 a+0x1\n  a.h:1 (inlined)",
        "10 b+0x1\n  b.h:2 (inlined)",
        "10 c+0x1 (/app)\n  c.c:3",
    ]
    path = write_input("".join([HEADER, *(f"\n\t{frame}" for frame in frames), "\n\n"]))
    assert count_by_symbol(path) == {"c": 1}
    assert count_by_symbol(path, "--inline") == {"a": 1}
    assert sum_by_key(read_rows("opannotate", path, "--lines"), "file", "line") == {("a.h", 1): 1}


@pytest.mark.parametrize("separator", [" ", "\n\t"], ids=["flat", "stacks"])
@pytest.mark.parametrize("field", BUILT_FIELDS)
def test_built_fields_do_not_change_the_sample(field, separator):
    before_comm, before_ip, after_ip = BUILT_FIELDS[field]
    frame = separator + FRAME + ("\n" if "\n" in separator else "")
    path = write_input(f"{before_comm}{HEADER}{before_ip}{frame}{after_ip}\n" * 2)
    rows = read_rows("opannotate", path, "--by", "comm,image")
    assert sum_by_key(rows, "comm", "image", "symbol", of="period") == {
        ("app", "/opt/app", "ns::run(int, char)"): 14
    }


def test_dsoff_is_not_part_of_the_image():
    path = write_input(f"{HEADER} {FRAME[:-1]}+0x1000)\n")
    assert sum_by_key(read_rows("optime", path), "image") == {"/opt/app": 1}


@pytest.mark.parametrize("options", [(), ("-g",)])
def test_a_thread_can_have_any_name(options, project, recorded):
    binary = compile_program("pages.c", project)
    for name in ("a 1 2.0: x:", "worker 1", "12345", "PERF_RECORD_", "a;b [001]", "add 1", "@[x"):
        data = record_page_faults(Path(shutil.copy(binary, project / name)), *options)
        # Without the time, a name that holds an id and a time is ambiguous.
        untimed_fields = () if ":" in name else ("-time,-cpu", "-time,-cpu,-period")
        for fields in ("+pid", "-cpu", *untimed_fields):
            rows = read_rows(
                "opannotate", print_script(data, "-F", fields), "-i", "touch", "--by", "comm"
            )
            assert sum_by_key(rows, "comm") == {name: 50}, fields


def test_a_thread_named_like_a_comment_is_a_sample():
    path = write_input(f"app 1 1.0: 1 cycles:\n\t{FRAME}\n\n# x 2 2.0: 1 cycles:\n\t{FRAME}\n\n")
    assert sum_by_key(read_rows("optime", path, "--by", "comm"), "comm") == {"app": 1, "# x": 1}


@pytest.mark.parametrize("line", ["  add 12 more", "Processed 12 events", "took 1.5: seconds"])
def test_lines_outside_the_dialect_are_rejected(line):
    path = write_input(f"{HEADER}\n\t{FRAME}\n\n" * 2 + f"{line}\n")
    assert "line 7 " in run_expecting_error("optime", path)


@pytest.mark.parametrize("separator", [" ", "\n\t"], ids=["flat", "stacks"])
def test_truncation_at_any_character_gives_no_wrong_name(separator, imported):
    sample = f"{HEADER}{separator}{FRAME}\n"
    for length in range(len(HEADER) + 14, len(sample) - 1):
        assert count_by_symbol(write_input(sample + sample[:length])) == {"ns::run(int, char)": 1}
    imported("s", write_input(sample + sample[:30]))
    assert sum(count_by_symbol("s").values()) == 1
    assert "is truncated" in read_info("s")["incomplete"]


def test_lost_records_are_counted(imported):
    lost_record = "app 4711 [001] 4002.3: PERF_RECORD_LOST lost 12\n"
    imported("s", write_input(f"{lost_record}{HEADER} {FRAME}\n{lost_record}"))
    assert int(read_info("s")["lost"]) == 24
