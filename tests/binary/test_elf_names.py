"""Names in compiled binaries, against readelf, objdump and perf."""

import lzma
import os
import pwd
import re

import pytest

from tests.support.binaries import (
    SPINNERS,
    compile_source,
    count_binary_symbols,
    filter_spin_functions,
    find_address,
    get_image_info,
    list_functions,
    lookup_names,
    read_spin_source,
    run_objcopy,
    write_recording_at,
)
from tests.support.commands import count_by_image, count_by_symbol, read_rows, run_checked
from tests.support.machine import require_program
from tests.support.perfdata import Recording
from tests.support.programs import (
    capture_output,
    compile_program,
    count_perf_symbols,
    record_with_perf,
    run_perf_report,
)

CALLER = """
#include <stdlib.h>
#include <unistd.h>
void *volatile taken;
int main(int count, char **words) {
    taken = getuid;
    return getuid() + getpid() + getppid() + rand();
}
"""
LIBRARY = """
int one(int), two(int), three(int);
int first(int n) { return one(n) + two(n) * 100003 + three(n); }
__attribute__((noinline)) static int inner(int n) { return n * 1000003 + 123456789; }
int last(int n) { return inner(n) + 1; }
"""
TARGETS = {
    "aarch64": ["--target=aarch64-linux-gnu"],
    "aarch64-big": ["--target=aarch64_be-linux-gnu"],
    "arm": ["--target=armv7a-linux-gnueabihf", "-marm"],
    "thumb": ["--target=armv7a-linux-gnueabihf", "-mthumb"],
    "riscv64": ["--target=riscv64-linux-gnu", "-mno-relax"],
    "ppc64le": ["--target=powerpc64le-linux-gnu"],
    "ppc": ["--target=powerpc-linux-gnu"],
}


def cross_compile_library(target, project):
    require_program("ld.lld")
    flags = ["-fuse-ld=lld", "-shared", "-fPIC", "-nostdlib", *TARGETS[target]]
    return compile_source(LIBRARY, project / "library", *flags, compiler="clang")


def test_stripped_binary_has_exported_names_and_fde_bounds(project):
    binary = compile_program("spin.c", project, "-Wl,--export-dynamic-symbol=hot")
    data = record_with_perf(binary)
    perf_counts, starts = (
        count_perf_symbols(data, binary),
        {name: find_address(binary, name) for name in SPINNERS},
    )
    run_objcopy(binary, "strip", binary)
    run_checked("opstore", "import", data)
    actual = count_binary_symbols(binary)
    assert actual["hot"] == perf_counts["hot"]
    assert [actual[f"sub_{starts[name]:x}"] for name in SPINNERS[1:]] == [
        perf_counts[name] for name in SPINNERS[1:]
    ]
    assert "exported" in get_image_info(binary)["names_from"]
    assert "-dbgsym" in get_image_info(binary)["problem"]


def test_stripped_code_with_no_unwind_table_has_no_name(project):
    binary = compile_source(
        LIBRARY, project / "lib", "-shared", "-fPIC", "-fno-asynchronous-unwind-tables"
    )
    inner, last = find_address(binary, "inner"), find_address(binary, "last")
    capture_output("strip", binary)
    assert lookup_names(binary, [inner, last]) == {inner: "[unknown]", last: "last"}


def test_mini_debug_info_is_merged_with_exported_names(project):
    binary = compile_program("spin.c", project, "-Wl,--export-dynamic-symbol=hot")
    data = record_with_perf(binary)
    expected = filter_spin_functions(count_perf_symbols(data, binary))
    capture_output("objcopy", "--only-keep-debug", binary, "mini")
    capture_output("objcopy", "-S", "--keep-symbol=warm", "--keep-symbol=cool", "mini")
    (project / "mini.xz").write_bytes(lzma.compress((project / "mini").read_bytes()))
    run_objcopy(binary, "objcopy", "-S", "--add-section", ".gnu_debugdata=mini.xz", binary)
    run_checked("opstore", "import", data)
    assert filter_spin_functions(count_binary_symbols(binary)) == expected
    assert "MiniDebugInfo" in get_image_info(binary)["names_from"]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-no-pie",
        "-Wl,-z,now",
        "-fcf-protection -Wl,-z,ibtplt",
        "-m32",
        "-m32 -fno-pie -no-pie",
        "-m32 -fcf-protection -Wl,-z,ibtplt",
        "-fuse-ld=lld",
        "-fuse-ld=lld -fcf-protection -Wl,-z,force-ibt",
        "-fuse-ld=mold",
    ],
)
def test_plt_stubs_are_named_after_the_calls_that_reach_them(flags, project):
    binary = compile_source(CALLER, project / "app", *flags.split())
    listing = capture_output("objdump", "--disassemble=main", binary)
    calls = re.findall(r"call +(\w+) <(?!__x86)", listing)
    called = ["getuid", "getpid", "getppid", "rand"]
    expected = {
        int(address, 16): f"{name}@plt" for address, name in zip(calls, called, strict=True)
    }
    assert lookup_names(binary, expected) == expected
    capture_output("strip", binary)
    assert lookup_names(binary, expected) == expected


def test_recorded_time_in_a_plt_stub_has_the_stubs_name(project):
    compile_source("void callee(void) {}", project / "libcallee.so", "-shared", "-fPIC")
    text = "void callee(void); int main(void) { for (int i = 0; i < 30000000; i++) callee(); }"
    flags = ["-fcf-protection", "-Wl,-z,ibtplt", project / "libcallee.so"]
    binary = compile_source(text, project / "app", *flags)
    assert count_binary_symbols(binary, record_with_perf(binary))["callee@plt"] > 0


@pytest.mark.parametrize("target", TARGETS)
def test_every_instruction_of_other_architectures_is_in_its_function(target, project):
    binary = cross_compile_library(target, project)
    expected = {
        address: name
        for name, value, size in list_functions(binary)
        for address in range(value & ~1, (value & ~1) + size, 2)
    }
    assert {"first", "inner", "last"} <= set(expected.values())
    assert lookup_names(binary, expected) == expected


@pytest.mark.parametrize("target", ["aarch64", "arm", "riscv64"])
def test_plt_stubs_of_other_architectures(target, project):
    """Lld gives each of these a header of 32 bytes, then 16 for each relocation."""
    binary = cross_compile_library(target, project)
    start = re.search(r" \.plt +PROGBITS +(\w+)", capture_output("readelf", "-SW", binary))[1]
    names = re.findall(r"JUMP_SLOT +\w+ +(\w+)", capture_output("readelf", "-rW", binary))
    expected = {int(start, 16) + 36 + 16 * index: f"{name}@plt" for index, name in enumerate(names)}
    assert len(expected) == 3
    assert lookup_names(binary, expected) == expected


def test_vdso_that_ran_is_named(project):
    text = (
        "#include <time.h>\nint main(void) { long sum = 0;"
        " for (int i = 0; i < 20000000; i++) sum += time(0); return !sum; }"
    )
    data = record_with_perf(compile_source(text, project / "app"))
    actual = count_by_symbol(data, "image:[vdso]")
    assert max(actual, key=actual.get) in ("time", "__vdso_time")
    assert sum(actual.values()) == run_perf_report(data, "dso")["[vdso]",]


def test_vdso_of_another_kernel_has_no_names(project):
    recording = Recording()
    recording.build_ids["[vdso]"] = bytes(range(20))
    recording.add_mmap(10, 0x7F00_0000_0000, 0x2000, "[vdso]")
    for offset in range(0, 0x1000, 16):
        recording.add_sample(10, 0x7F00_0000_0000 + offset)
    run_checked("opstore", "import", recording.write())
    assert count_by_symbol() == {"[unknown]": 256}
    assert "another kernel" in get_image_info("[vdso]")["problem"]


@pytest.mark.parametrize(
    "flags",
    [
        "-Wl,--section-start=.text=0x40100",
        "-no-pie -Wl,--section-start=.text=0x800100",
        "-no-pie -fuse-ld=lld",
        "-no-pie -fuse-ld=mold",
        "-Wl,-z,noseparate-code",
    ],
)
def test_offsets_are_mapped_through_the_load_segments(flags, project):
    binary = compile_program("spin.c", project, *flags.split())
    table = read_rows("opannotate", record_with_perf(binary), "-d", f"image:{binary}")
    for name, start, size in list_functions(binary):
        if name in SPINNERS:
            function_rows = [
                row for row in table if start <= int(row["address"], 16) < start + size
            ]
            assert function_rows
            assert function_rows == [row for row in table if row["symbol"] == name]


def test_static_functions_with_the_same_name_are_distinct(project):
    duplicate_source = (
        "__attribute__((noinline)) static void twin(void)"
        " { for (volatile int i = 0; i < 9000000; i++); }\n"
    )
    (project / "other.c").write_text(duplicate_source + "void other(void) { twin(); }")
    text = duplicate_source + "void other(void); int main(void) { twin(); other(); }"
    data = record_with_perf(compile_source(text, project / "app", "other.c"))
    assert len(read_rows("opannotate", data, "-i", "twin")) == 2


@pytest.mark.parametrize("linker", ["bfd", "lld", "mold"])
def test_aliases_have_one_name_whatever_their_order(linker, project):
    aliases = ["__work_longest", "work", "work_a", "_work_too"]
    text = "static int body(void) { return 1; }\nint main(void) {}\n" + "".join(
        f'int {name}(void) __attribute__((alias("body")));\n' for name in aliases
    )
    binary = compile_source(text, project / "app", f"-fuse-ld={linker}")
    assert set(lookup_names(binary, [find_address(binary, "work_a")]).values()) == {"work_a"}


def test_cold_and_specialised_clones_are_separate_functions(project):
    text = """
    #include <stdlib.h>
    __attribute__((noinline)) static int scale(int n, int by) { return n * by + rand(); }
    int main(int n, char **words) { if (n > 5) abort(); return scale(n, 7) + scale(n + 1, 7); }
    """
    binary = compile_source(text, project / "app", "-O3")
    expected = {
        address: name
        for name, address, _ in list_functions(binary)
        if name.startswith(("main", "scale"))
    }
    assert {"main", "main.cold", "scale.constprop.0"} <= set(expected.values())
    assert lookup_names(binary, expected) == expected


@pytest.mark.parametrize("scheme", [[], ["-C", "symbol-mangling-version=v0"]])
def test_rust_functions_have_their_paths(scheme, project, monkeypatch):
    if "RUSTUP_HOME" not in os.environ:  # Rustup would look in the test's empty home.
        monkeypatch.setenv("RUSTUP_HOME", f"{pwd.getpwuid(os.getuid()).pw_dir}/.rustup")
    (project / "app.rs").write_text(
        "mod inner { #[inline(never)] pub fn work() {} }\nfn main() { inner::work() }"
    )
    capture_output(
        "rustc", *scheme, "-C", "prefer-dynamic", "-C", "link-arg=-Wl,--build-id", "app.rs"
    )
    [address] = [
        address for name, address, _ in list_functions(project / "app") if "5inner4work" in name
    ]
    assert count_by_symbol(write_recording_at(project / "app", {address: 2})) == {
        "app::inner::work": 2
    }


def test_paths_and_names_with_special_characters_can_be_selected(project, imported):
    names = ['=a, "b" <script>', "red\x1b[31m", os.fsdecode(b"caf\xe9")]
    directory = project / os.fsdecode(b"=a b,'c' <script>\x1b[31m\xff")
    directory.mkdir()
    binary = compile_source(read_spin_source(), directory / "app")
    data = record_with_perf(binary)
    perf_counts = filter_spin_functions(count_perf_symbols(data, binary))
    renames = (f"--redefine-sym={old}={new}" for old, new in zip(SPINNERS, names, strict=True))
    run_objcopy(binary, "objcopy", *renames, binary)
    imported("s", data)
    assert sum(count_by_image(f"image:{binary}").values()) >= sum(perf_counts.values())
    for name, count in zip(names, perf_counts.values(), strict=True):
        assert list(count_binary_symbols(binary, "-i", name).values()) == [count]
    for command in (["opannotate"], ["opstore", "info"], ["opannotate", "-a", "-i", names[1]]):
        assert "\x1b" not in run_checked(*command).out
