"""The terminal browser, driven by keys. Its numbers are checked against the command that it shows."""

import asyncio
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

import opstore
from opstore.cli.commands.browse import COMMAND, create_browser
from tests.query.test_time import MILLISECOND, write_samples
from tests.support.binaries import compile_source, find_address, write_recording_at
from tests.support.commands import (
    build_command_line,
    read_rows,
    run_checked,
    run_expecting_error,
    run_on_terminal,
    strip_colour,
)
from tests.support.machine import require_program

STACKS = {
    ("main", "parse", "read"): 50,
    ("main", "render", "read"): 10,
    ("main", "render"): 30,
    ("main", "[bold red]x[/] \x1b[2J"): 10,
}


class Session:
    """A running browser, whose methods take keys and read the screen."""

    def __init__(self, browser, pilot):
        self.browser, self.pilot = browser, pilot

    async def press_keys(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.wait_until(lambda: not self.browser.is_loading)

    async def wait_until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)
        await self.pilot.pause()

    def read_lines(self):
        lines = self.browser.lines
        return [lines.render_line(y).text.rstrip() for y in range(lines.size.height)]

    def read_cursor_line(self):
        return next(line for line in self.read_lines() if line.startswith(">"))

    def read_text(self, widget_id):
        return str(self.browser.query_one(f"#{widget_id}").render())

    def check_command(self, expected):
        """The shown command is `expected`, and running it gives the rows on the page."""
        assert self.read_text("command") == f"$ {expected}", self.read_text("status")
        rows = list(self.browser.lines.page.rows.values())
        expected_rows = read_rows(*shlex.split(expected))
        assert sorted(rows, key=repr) == sorted(expected_rows, key=repr)


def run_browser(script, *arguments):
    async def run_script():
        browser = create_browser(COMMAND.parse_arguments(arguments), 80)
        async with browser.run_test(size=(80, 24)) as pilot:
            await pilot.pause()
            await script(Session(browser, pilot))

    asyncio.run(run_script())


def test_calls_tree_zoom_and_back():
    opstore.add("run", {stack: count for stack, count in STACKS.items() if "[" not in stack[-1]})

    async def script(session):
        session.check_command("opannotate session:run")
        await session.press_keys("enter")
        session.check_command("opannotate -c session:run -i read")
        await session.press_keys("up", "up", "enter")
        session.check_command("opannotate -c session:run -i render")
        await session.press_keys("z")
        session.check_command("opannotate session:run --focus render")
        await session.press_keys("v")
        session.check_command("opannotate --inverted session:run --focus render")
        await session.press_keys(*["escape"] * 4, "t", "down", "enter")
        session.check_command("opannotate --tree session:run")
        names = [line.split()[-1] for line in session.read_lines() if line]
        assert names == ["main", "parse", "render", "read"]
        await session.press_keys("question_mark")
        assert any("inverted call tree" in line for line in session.read_lines())
        await session.press_keys("escape")
        assert session.read_cursor_line().startswith(">+")

    run_browser(script)


def test_names_stay_text_and_errors_keep_the_view():
    opstore.add("run", STACKS)

    async def script(session):
        await session.press_keys("slash", *"[bold", "enter")
        assert session.read_cursor_line().endswith("[bold red]x[/] \\x1b[2J")
        await session.press_keys("enter")
        assert "[bold red]x[/] \\x1b[2J" in session.read_text("command")
        await session.press_keys("y", "slash", *"[/x]", "enter")
        assert "/x]" in session.read_text("status")
        assert session.read_text("command") == "$ opannotate session:run"
        await session.press_keys("w")
        assert "no time axis" in session.read_text("status")

    run_browser(script)


def test_rows_past_the_first_page_are_loaded_and_searched():
    opstore.add("run", {(f"function_{index}",): 1000 - index for index in range(900)})

    async def script(session):
        await session.press_keys("end", "end", "up")
        assert session.read_cursor_line().endswith("function_898")
        await session.press_keys("slash", *"_777", "enter")
        session.check_command("opannotate session:run -i '*_777*'")

    run_browser(script)


def test_source_and_assembly_open_at_the_hottest_line():
    statements = "".join(f"    sink += {index};\n" for index in range(80))
    source = f"volatile int sink;\nint main(void) {{\n{statements}}}\n"
    binary = compile_source(source, Path("app").absolute(), "-g", "-O0", "-no-pie")
    table = subprocess.check_output(["objdump", "--dwarf=decodedline", binary], text=True)
    fields = (line.split() for line in table.splitlines())
    addresses = {int(f[1]): int(f[2], 16) for f in fields if len(f) > 2 and f[1].isdecimal()}
    recording = write_recording_at(
        binary, dict.fromkeys(addresses.values(), 1) | {addresses[70]: 500}
    )
    assert addresses[70] > find_address(binary, "main")

    async def script(session):
        await session.press_keys("s")
        assert session.read_cursor_line().split()[1::2][:2] == ["500", "70"]
        await session.press_keys("a")
        assert f"{addresses[70]:x}:" in session.read_cursor_line()

    run_browser(script, str(recording))


def test_timeline_threads_and_diffs():
    background = [(ms * MILLISECOND, 10, "parse", MILLISECOND) for ms in range(0, 4000, 10)]
    spike = [(ms * MILLISECOND, 11, "spike", MILLISECOND) for ms in range(180, 360)]
    run_checked("opstore", "import", write_samples(sorted(background)), "--name", "old")
    run_checked("opstore", "import", write_samples(sorted(background + spike)), "--name", "new")

    async def script(session):
        await session.press_keys("w", "right", "right", "space", "right", "enter")
        session.check_command("opannotate session:new --time 0.18,0.36")
        await session.press_keys("r")
        session.check_command("opstore diff session:new --time 0.18,0.36")
        await session.press_keys(*["escape"] * 3, "h", "down", "enter")
        session.check_command("opannotate session:new tid:11")
        await session.press_keys(*["escape"] * 2, "d")
        [line] = [i for i, row in session.browser.lines.page.rows.items() if row["name"] == "old"]
        await session.press_keys(*["down"] * line, "enter")
        session.check_command("opstore diff session:old session:new")

    run_browser(script)


def test_events_and_following():
    opstore.add("run", STACKS, event="first")
    opstore.add("run", {("main", "other"): 5}, event="second")

    async def script(session):
        await session.press_keys("e")
        session.check_command("opannotate session:run event:second")
        await session.press_keys("f")
        opstore.add("run", {("main", "later"): 500}, event="second")
        await session.wait_until(lambda: session.read_lines()[0].endswith("later"))
        assert session.read_cursor_line().endswith("other")

    run_browser(script)


def test_browse_needs_a_terminal():
    assert "needs a terminal" in run_expecting_error("opstore", "browse", status=2)


@pytest.mark.parametrize("no_color", ["", "1"], ids=["colour", "no-colour"])
def test_in_tmux(no_color):
    opstore.add("run", STACKS)
    tmux = [require_program("tmux"), "-u", "-S", "tmux.socket", "-f", os.devnull]

    def wait_for_text(text):
        deadline = time.monotonic() + 30
        while text not in strip_colour(
            screen := subprocess.check_output([*tmux, "capture-pane", "-ep"], text=True)
        ):
            assert time.monotonic() < deadline, screen
            time.sleep(0.05)
        return screen

    command = ["env", *["NO_COLOR=1"] * bool(no_color), *build_command_line("opstore", "browse")]
    subprocess.run([*tmux, "new-session", "-d", "-x", "80", "-y", "24", *command], check=True)
    try:
        wait_for_text("60.00%")
        # Over a slow link, keys arrive together.
        subprocess.run([*tmux, "send-keys", "/rea", "Enter"], check=True)
        wait_for_text("-i '*rea*'")
        subprocess.run([*tmux, "send-keys", "Enter"], check=True)
        screen = wait_for_text("<- parse")
        assert ("\x1b[31m" in screen or "\x1b[33m" in screen) != bool(no_color)
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)


def test_long_tree_is_paged_and_its_names_get_the_width(monkeypatch):
    stack = tuple(f"a_function_with_a_name_of_forty_chars_{index:02}" for index in range(60))
    opstore.add("run", {stack: 1})
    monkeypatch.setenv("PAGER", "sed s/^/paged:/")
    monkeypatch.delenv("MANPAGER", raising=False)
    lines = strip_colour(run_on_terminal("opannotate", "--tree", columns=80)).splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("paged:")][3:] == list(stack)
