"""What a newcomer meets: help, completion, manual pages, colour, and the answers to mistakes."""

import os
import re
import shlex
import subprocess
from collections import defaultdict

import pytest

from opstore.cli.registry import COMMANDS, SHORTCUTS, load_command_module
from opstore.errors import find_nearest_names
from tests.support.commands import run_checked, run_expecting_error, run_on_terminal, strip_colour
from tests.support.machine import DEMO, SCRIPTS, require_program
from tests.support.recorders import FAULTS, run_recorder


def import_demo(name, *options):
    run_checked(
        "opstore", "import", DEMO / "perf.data", "--root", DEMO / "root", "--name", name, *options
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_its_command_accepts(name, project):
    (project / "build").mkdir()
    lines = run_checked("opstore", name, "--help").out.partition("\nexample:\n")[2].splitlines()
    assert lines
    shortcuts = [program for program, command in SHORTCUTS.items() if command == name]
    for line in lines:
        actual = re.search(rf"(?:{'|'.join([f'opstore {name}', *shortcuts])})\b([^|)]*)", line)
        assert actual, line
        assert not load_command_module(name).COMMAND.parse_arguments(shlex.split(actual[1])).help


def test_an_option_is_spelled_alike_in_every_command():
    forms = defaultdict(set)
    for name in COMMANDS:
        for option in load_command_module(name).COMMAND.options:
            forms[option.name].add((tuple(option.spellings), bool(option.value)))
    # This one is OProfile's in reports, and perf's in record.
    assert [name for name, seen in forms.items() if len(seen) > 1] == ["call-graph"]


@pytest.mark.parametrize("argv", ["help help", "help --help", "-h -h"])
def test_help_on_help_is_the_overview(argv):
    assert run_checked("opstore", *argv.split()).out == run_checked("opstore", "--help").out


def test_bash_completes_commands_options_values_and_sessions(project):
    import_demo("before")
    import_demo("beyond", "--store", project / "other")
    (project / "script").write_text(run_checked("opstore", "completion", "bash").out)
    expected = {
        "opstore rec": "record",
        "opstore diff --fail": "--fail-above",
        "optime --format j": "json",
        "optime --by com": "comm",
        "opannotate -s be": "before",
        "opstore view --against be": "before",
        "optime --store other be": "beyond",
        "optime --store = other be": "beyond",
        "opstore import scr": "script",
        "opstore completion b": "bash",
        "opstore epoch be": "",
    }
    program = """source ./script
    for line; do
      COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
      [[ $(complete -p "$COMP_WORDS") =~ -F\\ ([^ ]+) ]] && "${BASH_REMATCH[1]}"
      echo "${COMPREPLY[*]}"
    done"""
    out = subprocess.check_output(
        [require_program("bash"), "-c", program, "bash", *expected],
        env={**os.environ, "PATH": f"{SCRIPTS}:{os.environ['PATH']}"},
        text=True,
    )
    assert dict(zip(expected, out.splitlines(), strict=True)) == expected


def test_man_shows_each_option_and_examples_that_can_be_pasted(project):
    run_checked("opstore", "manual", project / "man1")
    pages = {"opstore", *SHORTCUTS, *(f"opstore-{name}" for name in COMMANDS)}
    assert {path.stem for path in (project / "man1").iterdir()} == pages
    output_text = subprocess.run(
        [require_program("man"), "--warnings", "-M", project, "opstore-diff"],
        env={**os.environ, "MANWIDTH": "80", "LC_ALL": "C.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert (output_text.returncode, output_text.stderr) == (0, "")
    options, _, examples = output_text.stdout.partition("\nEXAMPLE\n")
    for option in load_command_module("diff").COMMAND.options[:-1]:
        assert f"--{option.name}" in options
    assert "opstore diff 'main-*' 'branch-*' --fail-above 5 --format markdown\n" in examples


@pytest.mark.parametrize("options", [(), ("-a", "--top", "1")])
def test_no_color_takes_away_the_colour_and_nothing_else(options, monkeypatch):
    import_demo("demo")
    monkeypatch.setenv("PAGER", "cat")
    colour = re.compile(r"\x1b\[(\d+;)*[349]\d[;m]")
    coloured = run_on_terminal("opannotate", *options, lines=200)
    monkeypatch.setenv("NO_COLOR", "1")
    plain = run_on_terminal("opannotate", *options, lines=200)
    assert colour.search(coloured)
    assert not colour.search(plain)
    assert strip_colour(plain) == strip_colour(coloured)


def test_a_narrow_terminal_keeps_the_time_of_day_that_tells_epochs_apart():
    import_demo("demo")
    assert re.search(r"…\S*\d\d:\d\d:\d\d", run_on_terminal("opstore", "ls", columns=55))


def test_sessions_fit_eighty_columns_with_their_whole_times():
    import_demo("web-0001")
    import_demo("web-0002")
    lines = strip_colour(run_on_terminal("opstore", "ls", columns=80)).splitlines()
    assert max(map(len, lines)) <= 80
    assert re.search(r" \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d ", lines[1])
    assert "host" in run_on_terminal("opstore", "ls", columns=160)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("opstore recrod", "Did you mean record?"),
        ("opstore report", "Did you mean annotate?"),
        ("opstore --verison", "Did you mean --version?"),
        ("opstore --store x ls", "Options go after the command."),
        ("optime --fromat csv", "Did you mean --format?"),
        ("opannotate -inclusive", "Did you mean --inclusive?"),
        ("optime --format jsno", "Did you mean json?"),
        ("optime --top x", "'x' is not a valid value for --top N."),
        ("opstore completion bsh", "Did you mean bash?"),
        ("optime sesion:a", "Did you mean session:?"),
        ("optime quux:a", "quux: is not a selection tag. See"),
        ("opannotate std::sort", "Give a symbol with -i."),
    ],
)
def test_wrong_usage_gets_one_line_with_a_hint(line, hint):
    (message,) = run_expecting_error(*line.split(), status=2).splitlines()
    assert hint in message


def test_a_mistyped_name_gets_the_nearest():
    import_demo("before")
    assert run_expecting_error("opstore", "info", "befor").endswith(": before\n")
    assert "Nearest: is_prime" in run_expecting_error("opannotate", "-i", "is_prmie")


def test_a_function_is_suggested_whatever_its_parameters():
    unique = "uniq(std::vector<int, std::allocator<int>>&)"
    assert find_nearest_names("unqi", ["main", unique]) == [unique]


def test_the_name_of_a_series_points_to_its_glob():
    import_demo("web-0001")
    import_demo("web-0002")
    assert "give 'web-*'" in run_expecting_error("opstore", "trend", "web")
    assert "series" not in run_expecting_error("opstore", "trend", "wbe")


def test_a_recording_in_epochs_points_to_their_trend():
    stderr_text = run_recorder(
        *FAULTS, "--name", "web", "--epoch-every", "1m", "--", require_program("true")
    )
    assert "next: opstore trend 'web-*'" in stderr_text


def test_one_of_a_thing_is_singular(project):
    (project / "one.folded").write_text("main;work 1\n")
    assert "has 1 sample." in run_checked("opstore", "import", "one.folded", "--name", "one").err
    assert (
        "1 session into all: 1 sample\n"
        in run_checked("opstore", "merge", "one", "--name", "all").err
    )
    assert ": 1 sample," in run_checked("optime").out
    assert ": 1 sample," in run_checked("opstore", "info", "one").out
    assert "1 more row: 1 sample," in run_checked("opannotate", "--top", "0").out


def test_too_few_sessions_are_explained(store):
    assert f"no sessions in {store}" in run_checked("opstore", "ls").err
    import_demo("demo")
    assert "only one session, and diff needs two" in run_expecting_error("opstore", "diff")


def test_freezing_twice_does_not_claim_to_have_done_it():
    import_demo("demo")
    assert "froze demo" in run_checked("opstore", "freeze").err
    assert "demo is already frozen" in run_checked("opstore", "freeze").err
