"""`opstore.record()` receives the session name and errors as messages from its recorder process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import opstore
from tests.support.commands import list_sessions
from tests.support.recorders import build_pages, require_sampling


def list_child_pids():
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))


def test_recorder_output_does_not_affect_the_session_name(project, monkeypatch):
    binary = build_pages(project)
    script = "import sys\nprint('banner')\nprint('opstore: warning', file=sys.stderr)\n"
    (project / "sitecustomize.py").write_text(script)
    monkeypatch.syspath_prepend(project)
    with opstore.record(events="page-faults:u", period=1) as recorded:
        subprocess.run([binary, "touch", "20"], check=True)
    assert list(list_sessions()) == [recorded.name]


def test_startup_error_is_raised_without_command_line_decoration():
    with pytest.raises(opstore.OpstoreError) as caught, opstore.record(frequency=99, period=1):
        pytest.fail("the block ran")
    assert str(caught.value) == "give a frequency or a count, not both"


def test_recorder_that_exits_without_a_message_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(opstore.OpstoreError, match=r"status 1$"), opstore.record():
        pytest.fail("the block ran")


def test_killed_recorder_is_an_error_after_the_block():
    require_sampling()
    existing_pids = list_child_pids()
    with pytest.raises(opstore.OpstoreError, match=r"status -9$"), opstore.record():
        [recorder_pid] = list_child_pids() - existing_pids
        os.kill(recorder_pid, signal.SIGKILL)
