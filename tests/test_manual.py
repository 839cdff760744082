"""The manual's examples run, and what it points at exists."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import pytest

from opstore.cli.registry import COMMANDS, SHORTCUTS, load_command_module
from tests.support.binaries import compile_source
from tests.support.commands import run_checked
from tests.support.machine import DEMO, REPOSITORY, SCRIPTS, require_program, skip_or_fail
from tests.support.programs import record_with_perf
from tests.support.recorders import require_sampling

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
GATE = "# Gate"  # test_diff.py runs the recipe that starts so.
FORBIDDEN_COMMANDS = re.compile(
    r"\b(sudo|ssh|pip|npx)\b|tools[/.]|\brecord\b.* (-[apCG]|--(all-cpus|pid|cpu|cgroup))\b"
)
TOOLS = ("perf", "gprof", "callgrind_annotate")
SESSIONS = {
    "call-graphs.md": "web",
    "comparing.md": "web-1 web-2 main-1 main-2 branch-1 branch-2 before after",
    "exporting.md": "web",
    "fleets.md": "web",
    "view.md": "before after web",
}
"""The sessions that a page takes for granted. The other pages start with no store."""
APP = """
static volatile unsigned long sink;

__attribute__((noinline)) void parse_row(void) {
    for (long i = 0; i < 100000; i++) sink = sink * 3 + i;
}

long clock(void);

int main(void) {
    while (clock() < 60000) parse_row();
}
"""


def parametrize_pages(pages: list[Path]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def list_fences(page: Path, *languages: str) -> list[str]:
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def strip_fences(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def build_script(page: Path) -> str:
    return "".join(text for text in list_fences(page, "sh") if not text.startswith(GATE))


def list_opstore_commands(text: str) -> Iterator[list[str]]:
    """Yield the arguments of each opstore command, with a shortcut spelled out."""
    for line in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"^(\w*\$ |ExecStart=\S*/)", "", line.strip())
        if not re.search(r"\bop(store|time|annotate)\b", line):
            continue
        argv = shlex.shlex(line, posix=True, punctuation_chars=True)
        argv.whitespace_split = True
        command: list[str] = []
        for token in [*argv, ";"]:
            if token.strip("();<>|&"):
                command += [token] if command or token != "sudo" else []
                continue
            program, *arguments = command or [""]
            if program == "opstore":
                yield arguments
            elif program in SHORTCUTS:
                yield [SHORTCUTS[program], *arguments]
            command = []


def list_anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", strip_fences(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def app(tmp_path_factory) -> Path:
    """A directory with a program, its source and a perf.data of it."""
    require_sampling()
    directory = tmp_path_factory.mktemp("manual")
    record_with_perf(
        compile_source(APP, directory / "app", "-O0", "-g", "-fno-omit-frame-pointer"), "-g"
    )
    (directory / "input.txt").touch()
    shutil.copytree(DEMO, directory / "fixtures" / "demo")
    return directory


@parametrize_pages([page for page in PAGES if build_script(page)])
def test_the_examples_run(page, app, project, monkeypatch):
    script = build_script(page)
    assert not FORBIDDEN_COMMANDS.search(script), "a test cannot run this: use a text fence"
    for tool in set(TOOLS) & set(script.split()):
        require_program(tool)
    if "parquet" in script and not find_spec("pyarrow"):
        skip_or_fail("pyarrow is not installed")
    shutil.copytree(app, project, dirs_exist_ok=True)
    # perf otherwise spends a second on BPF events, and copies binaries into its cache.
    perf = (
        'perf() { if [ "$1" = record ]; then shift; set -- record -N --no-bpf-event "$@"; fi;'
        ' command perf "$@"; }\n'
    )
    for name in SESSIONS.get(page.name, "").split():
        run_checked("opstore", "import", "perf.data", "--name", name)
        if name == "after":
            run_checked("opstore", "freeze", name, "-o", "after.opsnap")
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(project))
    monkeypatch.setenv("BROWSER", require_program("true"))
    completed = subprocess.run(
        [require_program("bash"), "-exo", "pipefail", "-c", perf + script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # Given a pipe, perf would record into it.
        stderr=subprocess.PIPE,
        errors="replace",
        timeout=120,
    )
    assert completed.returncode == 0, completed.stderr[-2000:]


@parametrize_pages(PAGES)
def test_the_commands_parse(page, project):
    for directory in ("build", "fixtures/demo/root"):  # The parsers check that these exist.
        (project / directory).mkdir(parents=True)
    (project / "server.kallsyms").touch()
    for name, *arguments in list_opstore_commands(
        "".join(list_fences(page, "sh", "text", "ini", ""))
    ):
        assert name in COMMANDS
        load_command_module(name).COMMAND.parse_arguments(arguments)


def test_commands_are_found_wherever_a_shell_would_run_them():
    text = "host$ opstore ls && sudo optime \\\n --by comm > out  # opstore rm\ncat opstore\n"
    assert list(list_opstore_commands(text)) == [["ls"], ["time", "--by", "comm"]]


@parametrize_pages(PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", strip_fences(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


@parametrize_pages(PAGES)
def test_cited_source_files_exist(page):
    for path in re.findall(r"`([a-z]+/[a-z0-9_/]+\.py)`", strip_fences(page)):
        assert (REPOSITORY / path).exists() or (REPOSITORY / "opstore" / path).exists(), path


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", strip_fences(PAGES[0]), re.MULTILINE)
    assert sorted(REPOSITORY / path for path in listed) == PAGES[1:]
