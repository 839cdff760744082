"""Finding separate debug files, at import and later with `opstore symbolize`."""

import hashlib
import os
import shutil
import socket
import subprocess
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.binaries import (
    RENAMED,
    SPINNERS,
    compile_source,
    copy_to,
    count_binary_symbols,
    filter_spin_functions,
    find_address,
    get_build_id_path,
    get_image_info,
    join_root,
    lookup_names,
    read_build_id,
    read_spin_source,
    run_objcopy,
    split_debug_file,
    write_recording_at,
)
from tests.support.commands import (
    count_by_symbol,
    list_sessions,
    read_rows,
    run_checked,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.programs import (
    capture_output,
    compile_program,
    count_perf_symbols,
    record_with_perf,
)

LINES = {
    name: number
    for number, line in enumerate(read_spin_source().splitlines(), 1)
    for name in SPINNERS
    if line.startswith(f"SPIN({name},")
}


class App:
    """A binary, its recording, and perf's sample counts from before it was stripped."""

    def __init__(self, directory, *flags):
        directory.mkdir()
        self.binary = compile_program("spin.c", directory, *flags)
        self.data = record_with_perf(self.binary)
        self.counts = filter_spin_functions(count_perf_symbols(self.data, self.binary))

    def assert_symbols_and_lines(self, *arguments):
        assert filter_spin_functions(count_binary_symbols(self.binary)) == self.counts
        table = read_rows("opannotate", "--lines", *(f"-i{name}" for name in SPINNERS), *arguments)
        assert sum_by_key(table, "symbol", "line") == {
            (name, LINES[name]): count for name, count in self.counts.items()
        }


@pytest.fixture
def app(project):
    return App(project / "server")


@pytest.fixture
def debug_directory(project):
    (project / "symbols").mkdir()
    return project / "symbols"


@pytest.mark.parametrize("compression", ["none", "zlib", "zlib-gnu", "zstd"])
def test_debug_file_in_a_build_id_directory(compression, app, debug_directory):
    split_debug_file(
        app.binary,
        get_build_id_path(debug_directory, app.binary),
        f"--compress-debug-sections={compression}",
    )
    run_checked("opstore", "import", app.data, "--debug-dir", debug_directory)
    shutil.rmtree(debug_directory)
    app.assert_symbols_and_lines()
    assert get_image_info(app.binary)["names_from"] == "its debug file"
    assert not get_image_info(app.binary)["problem"]


@pytest.mark.parametrize(("path", "kind"), [("x.dbg", "sha1"), (".debug/x.dbg", "none")])
def test_debuglink(path, kind, project):
    binary = compile_program("spin.c", project, f"-Wl,--build-id={kind}")
    capture_output(
        "objcopy", f"--add-gnu-debuglink={split_debug_file(binary, project / path)}", binary
    )
    data = record_with_perf(binary)
    assert all(filter_spin_functions(count_binary_symbols(binary, data)).values())
    split_debug_file(compile_program("spin.c", project / "..", *RENAMED), project / path)
    assert not [name for name in count_binary_symbols(binary, data) if name.endswith(SPINNERS)]


@pytest.mark.parametrize("name", ["spin", "spin.debug", "anything.sym"])
def test_debug_file_of_any_name_in_a_debug_dir(name, app, debug_directory):
    (debug_directory / "notes.txt").write_text("not ELF")
    compile_program("spin.c", debug_directory, *RENAMED).rename(debug_directory / "another")
    split_debug_file(app.binary, debug_directory / name)
    run_checked("opstore", "import", app.data, "--debug-dir", debug_directory)
    app.assert_symbols_and_lines()


def test_debug_file_is_not_used_as_the_binary(app, debug_directory, project):
    split_debug_file(app.binary, debug_directory / "spin")
    app.binary.rename(project / "elsewhere")
    run_checked("opstore", "import", app.data, "--debug-dir", debug_directory)
    assert "binary was not found" in get_image_info(app.binary)["problem"]
    (project / "elsewhere").rename(debug_directory / "renamed")
    run_checked("opstore", "symbolize", "--debug-dir", debug_directory)
    app.assert_symbols_and_lines()


def test_dwz_files(app, debug_directory):
    other = copy_to(app.binary, debug_directory / "other")
    run_objcopy(
        app.binary,
        "dwz",
        "-m",
        debug_directory / "common",
        "-M",
        "/usr/lib/debug/.dwz/x",
        app.binary,
        other,
    )
    other.unlink()
    split_debug_file(app.binary, get_build_id_path(debug_directory, app.binary))
    run_checked("opstore", "import", app.data, "--debug-dir", debug_directory)
    shutil.rmtree(debug_directory)
    app.assert_symbols_and_lines("--inline")


@pytest.mark.parametrize("version", ["-gdwarf-4", "-gdwarf-5"])
def test_split_dwarf(version, project):
    app = App(project / "server", "-gsplit-dwarf", version)
    run_checked("opstore", "import", app.data)
    shutil.rmtree(project / "server")
    app.assert_symbols_and_lines("--inline")


def test_debug_files_are_tried_in_order(project, debug_directory):
    binary = compile_program("spin.c", project)
    hot, root, cache = find_address(binary, "hot"), project / "root", project / "cache"
    debug = split_debug_file(binary, project / "link.dbg")
    capture_output("objcopy", f"--add-gnu-debuglink={debug}", binary)
    original = debug.rename(project / "original")
    paths = {
        "debug_dir": debug_directory / "anything",
        "debug_dir_by_id": get_build_id_path(debug_directory, binary),
        "system_by_id": get_build_id_path(root / "usr/lib/debug", binary),
        "debuglink": debug,
        "perf_cache": get_build_id_path(cache, binary, "/debug"),
    }
    for name, path in paths.items():
        capture_output("objcopy", f"--redefine-sym=hot={name}", copy_to(original, path))
    options = ["--debug-dir", debug_directory, "--root", root, "--buildid-dir", cache]
    for name, path in paths.items():
        assert lookup_names(binary, [hot], *options) == {hot: name}
        path.unlink()
    assert lookup_names(binary, [hot], *options) == {hot: f"sub_{hot:x}"}


@pytest.fixture
def debuginfod(debug_directory):
    """Start a server on the `symbols` directory, and return its address once it has that id."""
    servers = []

    def start_server(build_id):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [
            require_program("debuginfod"),
            "-F",
            "-p",
            str(port),
            "-d",
            ":memory:",
            debug_directory,
        ]
        if "--listen-address" in capture_output("debuginfod", "--help"):
            command.append("--listen-address=127.0.0.1")
        servers.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        url = f"http://127.0.0.1:{port}"
        for _ in range(600):
            try:
                for kind in ("debuginfo", "executable"):
                    build_opener(ProxyHandler({})).open(f"{url}/buildid/{build_id}/{kind}").close()
                return url
            except OSError as error:
                if isinstance(error, HTTPError):
                    error.close()
                time.sleep(0.05)
        pytest.fail("debuginfod did not index the files")

    yield start_server
    for server in servers:
        server.kill()
        server.wait()


def test_debuginfod_is_queried_only_when_its_variable_is_set(
    app, debug_directory, debuginfod, monkeypatch
):
    split_debug_file(app.binary, debug_directory / "spin.debug")
    url = debuginfod(read_build_id(app.binary.rename(debug_directory / "spin")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run_checked("opstore", "import", app.data)
    assert set(count_binary_symbols(app.binary)) == {"[unknown]"}
    monkeypatch.setenv("DEBUGINFOD_URLS", f"{url}/nothing-here {url}/")
    run_checked("opstore", "symbolize")
    monkeypatch.delenv("DEBUGINFOD_URLS")
    app.assert_symbols_and_lines()


@pytest.mark.parametrize("search_method", ["debug-dir", "root", "recorded path"])
def test_stripped_binary_is_symbolized_after_import(
    search_method, app, debug_directory, imported, project
):
    unstripped = copy_to(app.binary, project / "unstripped")
    debug = split_debug_file(app.binary, project / "debug")
    imported("s", app.data)
    before, state = read_rows("optime", "--by", "image,tid"), list_sessions()["s"]["state"]
    assert not any(filter_spin_functions(count_binary_symbols(app.binary)).values())
    if search_method == "recorded path":
        unstripped.replace(app.binary)
        options = []
    else:
        paths = {"debug-dir": debug_directory / "x", "root": join_root(debug_directory, app.binary)}
        copy_to(debug if search_method == "debug-dir" else unstripped, paths[search_method])
        shutil.rmtree(project / "server")
        options = [f"--{search_method}", debug_directory]
    assert "named 0 " not in run_checked("opstore", "symbolize", "s", *options).err
    app.assert_symbols_and_lines()
    assert (read_rows("optime", "--by", "image,tid"), list_sessions()["s"]["state"]) == (
        before,
        state,
    )
    run_checked("opstore", "verify", "s")


def test_snapshot_alone_is_named_from_a_debug_file_and_never_loses_names(
    app, debug_directory, project, monkeypatch
):
    split_debug_file(app.binary, debug_directory / "spin.debug")
    run_checked("opstore", "import", app.data, "--name", "s")
    run_checked("opstore", "freeze", "s", "-o", "s.opsnap")
    shutil.rmtree(project / "server")
    second_store = project / "laptop"
    monkeypatch.setenv("OPSTORE_DIR", str(second_store))
    run_checked("opstore", "import", "s.opsnap", "--name", "s")
    run_checked("opstore", "symbolize", "s", "--debug-dir", debug_directory)
    app.assert_symbols_and_lines()
    symbol_counts = count_by_symbol()
    shutil.rmtree(second_store / "kept")
    assert "named 0 " in run_checked("opstore", "symbolize", "s").err
    assert count_by_symbol() == symbol_counts
    assert get_image_info(app.binary)["names_from"] == "its debug file"


@pytest.mark.parametrize("change", ["* 5", "* 1234567"])
def test_other_code_with_the_same_build_id_is_not_a_debug_file(change, project, store):
    flag = "-Wl,--build-id=0x" + "5a" * 20
    binary = compile_program("spin.c", project, flag)
    hot = find_address(binary, "hot")
    capture_output("strip", binary)
    run_checked("opstore", "import", write_recording_at(binary, {hot: 1}))
    compile_source(read_spin_source().replace("* 3", change), binary, "-g", flag, *RENAMED)
    run_checked("opstore", "symbolize")
    assert count_by_symbol() == {f"sub_{hot:x}": 1}
    assert not (store / "kept" / hashlib.sha256(binary.read_bytes()).hexdigest()).exists()


def test_rebuild_with_a_forced_build_id_before_import_gives_no_names(project):
    flag = "-Wl,--build-id=0x" + "5a" * 20
    app = App(project / "server", flag)
    shutil.rmtree(os.path.expanduser("~/.debug"), ignore_errors=True)
    compile_source(read_spin_source(), app.binary, "-g", flag, *RENAMED)
    run_checked("opstore", "import", app.data)
    assert set(count_binary_symbols(app.binary)) == {"[unknown]"}
    assert "changed after it was recorded" in get_image_info(app.binary)["problem"]


def test_file_with_dwarf_replaces_one_with_symbols_only(app, debug_directory, project):
    debug = split_debug_file(app.binary, project / "debug")
    capture_output("objcopy", "--strip-debug", debug, debug_directory / "a")
    run_checked("opstore", "import", app.data, "--debug-dir", debug_directory)
    assert filter_spin_functions(count_binary_symbols(app.binary)) == app.counts
    debug.rename(debug_directory / "b")
    run_checked("opstore", "symbolize", "--debug-dir", debug_directory)
    app.assert_symbols_and_lines()
