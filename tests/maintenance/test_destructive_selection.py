"""No command removes or changes a session because of what only some of its samples have."""

import shutil
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from opstore.proto.pprof import Profile
from opstore.query.selector import SAMPLE_TAGS, SESSION_TAGS
from tests.support.commands import list_sessions, run_checked, run_command

DAY = 86400
# Session label, the label of each sample, and the ages in days of the start and the end.
SESSIONS = {
    "prod": ("prod", ["prod", "staging"], 30, 10),
    "staging": ("staging", ["staging"], 40, 35),
    "unlabelled": (None, ["staging", "prod"], 5, 4),
    "plain": ("prod", [None], 60, 15),
}
# The sessions that each selector matches completely.
MATCHES = {
    "session:*": set(SESSIONS),
    "session:p*": {"prod", "plain"},
    "session-exclude:prod": set(SESSIONS) - {"prod"},
    "archive:prod.pb": set(),
    "label:env=staging": {"staging"},
    "label:env=prod": {"prod", "plain"},
    "label:env=*": {"prod", "staging", "plain"},
    "label:env=absent": set(),
    "since:20d": {"unlabelled"},
    "since:50d": {"prod", "staging", "unlabelled"},
    "until:20d": {"staging"},
    "until:12d": {"staging", "plain"},
} | {f"{tag}:*": set() for tag in SAMPLE_TAGS}
COMMANDS = [
    "gc {} --keep-last 0",
    "gc {} --older-than 1d",
    "gc {} --max-size 1",
    "rm {}",
    "label {} pinned=yes",
    "freeze {}",
    "rename {} renamed",
    "merge {} --name merged",
    "symbolize {}",
]


def import_session(name, session_label, sample_labels, start_age, end_age):
    strings = ["", "samples", "count", "work", "env", "prod", "staging"]
    profile = Profile(string_table=[text.encode() for text in strings])
    profile.time_nanos = time.time_ns() - start_age * DAY * 10**9
    profile.duration_nanos = (start_age - end_age) * DAY * 10**9
    profile.sample_type.add(type=1, unit=2)
    profile.function.add(id=1, name=3)
    profile.location.add(id=1).line.add(function_id=1)
    for value in sample_labels:
        sample = profile.sample.add(location_id=[1], value=[1])
        if value:
            sample.label.add(key=4, str=strings.index(value))
    Path(f"{name}.pb").write_bytes(profile.SerializeToString())
    options = ["--label", f"env={session_label}"] if session_label else []
    run_checked("opstore", "import", f"{name}.pb", "--name", name, *options)


def test_selectors_cover_every_tag():
    assert {selector.partition(":")[0] for selector in MATCHES} == {*SESSION_TAGS, *SAMPLE_TAGS}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_changes_only_fully_matching_sessions(command, store, tmp_path):
    for name, session_spec in SESSIONS.items():
        import_session(name, *session_spec)
    original = shutil.copytree(store, tmp_path / "original")
    before = list_sessions()

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=25 if command.startswith("gc") else 5,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.sampled_from(list(MATCHES)), min_size=1, max_size=3, unique=True))
    def check_selectors(selectors):
        shutil.rmtree(store)
        shutil.copytree(original, store)
        result = run_command("opstore", *command.format(" ".join(selectors)).split())
        after = list_sessions()
        # `symbolize` rewrites a session, which changes its size but nothing else in its row.
        changed = {
            name
            for name, row in before.items()
            if row | {"size": 0} != after.get(name, {}) | {"size": 0}
        }
        # Repeats of `session:` are ORed, and `session:*` includes the other one.
        intersected_selectors = set(selectors) - (
            {"session:p*"} if "session:*" in selectors else set()
        )
        expected = set.intersection(*(MATCHES[selector] for selector in intersected_selectors))
        if not command.startswith("gc"):
            assert changed == set()
        else:
            assert changed == expected
            assert all(name in result.out for name in changed)

    for selector in MATCHES:
        check_selectors = example([selector])(check_selectors)
    check_selectors()
