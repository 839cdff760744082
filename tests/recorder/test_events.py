"""Events are encoded as perf encodes them, with the real sysfs and with simulated ones."""

import ctypes.util
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from opstore.errors import UsageError
from opstore.perf.syscall import list_online_cpus, parse_cpu_list, perf_event_open, read_sysctl
from opstore.recorder.events import get_default_events, parse_events
from opstore.recorder.generic_events import ALIASES, list_generic_names
from tests.support.commands import read_rows, run_checked, run_expecting_error
from tests.support.machine import require_program, skip_or_fail

# Positions in linux/perf_event.h.
BITS = {"exclude_user": 4, "exclude_kernel": 5, "exclude_hv": 6, "exclude_idle": 7}
BITS |= {"exclude_host": 19, "exclude_guest": 20}
FIELDS = ("type", "config", "config1", "config2")
CORE = {
    "format/event": "config:0-7,32-35",
    "format/umask": "config:8-15",
    "format/inv": "config:23",
    "format/cmask": "config:24-31",
    "format/ldlat": "config1:0-15",
    "format/filter": "config2:4-11",
    "events/slow-loads": "event=0xcd,umask=0x1,ldlat=3",
    "events/slow-loads.unit": "loads",
    "events/open-ended": "event=0x2,umask=?",
    "events/walks": "event=0x8,umask=0xe",
}


def make_sysfs(root: Path, monkeypatch, **pmus: dict[str, str]) -> Path:
    files = {"devices/system/cpu/online": ",".join(map(str, sorted(os.sched_getaffinity(0))))}
    (root / "bus/event_source/devices").mkdir(parents=True)
    for pmu, pmu_files in pmus.items():
        files |= {f"devices/{pmu}/{name}": text for name, text in pmu_files.items()}
        (root / "bus/event_source/devices" / pmu).symlink_to(root / "devices" / pmu)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setenv("SYSFS_PATH", str(root))
    monkeypatch.setenv("PERF_CPUID", "GenuineIntel-6-00-0")  # Disables perf's built-in tables.
    return root


@pytest.fixture
def uniform_sysfs(tmp_path, monkeypatch):
    return make_sysfs(tmp_path / "sys", monkeypatch, cpu=CORE | {"type": "4"})


@pytest.fixture
def hybrid_sysfs(tmp_path, monkeypatch):
    core, atom = CORE | {"type": "4", "cpus": "0"}, CORE | {"type": "10", "cpus": "1"}
    return make_sysfs(tmp_path / "sys", monkeypatch, cpu_core=core, cpu_atom=atom)


def encode_with_opstore(event: str) -> dict[str, int]:
    [spec] = parse_events(event)
    fields = {name: getattr(spec.attr, name) for name in FIELDS}
    fields |= {name: spec.attr.flags >> bit & 1 for name, bit in BITS.items()}
    return fields | {"precise_ip": spec.attr.flags >> 15 & 3}


def encode_with_perf(event: str) -> dict[str, int]:
    command = [require_program("perf"), "record", "-vv", "-NB", "--no-bpf-event", "-o", os.devnull]
    log = subprocess.run([*command, "-e", event, "true"], capture_output=True, text=True).stderr
    # perf may first open other attributes to probe kernel features.
    blocks = [block.split("-----")[0] for block in log.split("perf_event_attr:")[1:]]
    block = next((block for block in blocks if "sample_type" in block), None)
    assert block, f"{event}: {log}"
    printed_fields = dict(re.findall(r"(\w+)(?: })? +(0x[0-9a-f]+|\d+)\b", block))
    return {name: int(printed_fields.get(name, "0"), 0) for name in (*FIELDS, *BITS, "precise_ip")}


def assert_encodings_match_perf(events: list[str]) -> None:
    with ThreadPoolExecutor(8) as pool:
        expected = dict(zip(events, pool.map(encode_with_perf, events), strict=True))
    assert {event: encode_with_opstore(event) for event in events} == expected


def test_generic_names_and_their_aliases_match_perf(uniform_sysfs):
    spellings = ["l1d-read-miss", "LLC", "Data-TLB-write", "bpu-misses", "L2-speculative-read-refs"]
    assert_encodings_match_perf([*list_generic_names(), *ALIASES, *spellings])


def test_modifiers_match_perf(uniform_sysfs):
    modifiers = ["u", "k", "h", "uk", "p", "pp", "ppp", "kpp", "G", "H", "GH", "uG", "I"]
    assert_encodings_match_perf([f"cycles:{modifier}" for modifier in modifiers])


def test_raw_events_terms_and_aliases_match_perf(uniform_sysfs):
    assert_encodings_match_perf(
        [
            *("r1a8", "r1a8:u", "cpu/r1a8/", "cpu/config=0x1234,config1=7,config2=9/"),
            *("cpu/event=0x1c2,umask=3,inv,cmask=16/upp", "cpu/event=1,filter=0xff/k"),
            *("cpu/slow-loads/", "cpu/slow-loads,cmask=2/", "cpu/SLOW-LOADS/", "walks:u"),
            "cpu/open-ended,umask=4/",
        ]
    )


def test_each_hybrid_pmu_matches_perf(hybrid_sysfs):
    if len(os.sched_getaffinity(0) & {0, 1}) < 2:
        skip_or_fail("the simulated machine needs CPUs 0 and 1")
    term_lists = ("cycles", "r1a", "slow-loads", "event=0x3c")
    assert_encodings_match_perf(
        [f"{pmu}/{terms}/u" for pmu in ("cpu_core", "cpu_atom") for terms in term_lists]
    )
    # perf takes a cache event only if the kernel opens it. This is what it asks the kernel for.
    assert encode_with_opstore("cpu_core/LLC-load-misses/")["config"] == 0x400010002


@pytest.mark.parametrize("name", ["cycles", "LLC-loads", "r1a", "slow-loads"])
def test_hybrid_cpu_gets_an_event_for_each_pmu(hybrid_sysfs, name):
    specs = {spec.name: spec for spec in parse_events(f"{name}:u")}
    cpus = {event_name: spec.cpus for event_name, spec in specs.items()}
    assert cpus == {f"cpu_core/{name}/u": [0], f"cpu_atom/{name}/u": [1]}
    assert all(parse_events(event_name) == [spec] for event_name, spec in specs.items())
    assert [spec.cpus for spec in parse_events("cpu-clock")] == [None]


def test_offline_hybrid_pmu_is_excluded(hybrid_sysfs):
    (hybrid_sysfs / "devices/cpu_atom/cpus").write_text("\n")
    assert [spec.name for spec in parse_events("cycles")] == ["cpu_core/cycles/"]
    with pytest.raises(UsageError, match="no CPU of cpu_atom is online"):
        parse_events("cpu_atom/cycles/")


def test_list_is_split_outside_slashes_and_terms_set_the_rate(uniform_sysfs):
    specs = parse_events("cycles:pp,cpu/event=1,period=500/u,cs/freq=99/,cpu/event=2,name=mine/")
    assert [(spec.name, spec.attr.period, spec.attr.flags >> 10 & 1) for spec in specs] == [
        *(("cycles", 0, 0), ("cpu/event=1/u", 500, 0), ("cs", 99, 1), ("mine", 0, 0))
    ]


def test_names_are_those_of_the_same_events_imported_from_perf():
    events = "cpu-clock:u,faults/period=1/u,task-clock/name=mine/u"
    command = [
        require_program("perf"),
        "record",
        "-N",
        "--no-bpf-event",
        "-o",
        "perf.data",
        "-e",
        events,
    ]
    subprocess.run([*command, sys.executable, "-c", "sum(range(2000000))"], check=True)
    run_checked("opstore", "import", "perf.data")
    assert {spec.name for spec in parse_events(events)} == {
        row["event"] for row in read_rows("optime")
    }


def test_tracepoints_come_from_tracefs(uniform_sysfs):
    with pytest.raises(UsageError, match="mount -t tracefs"):
        parse_events("sched:sched_switch")
    directory = uniform_sysfs / "kernel/tracing/events/sched/sched_switch"
    directory.mkdir(parents=True)
    (directory / "id").write_text("316\n")
    [spec] = parse_events("sched:sched_switch:k")
    assert (spec.name, spec.attr.type, spec.attr.config) == ("sched:sched_switch:k", 2, 316)
    assert [row["name"] for row in read_rows("opstore", "events", "sched:*")] == [
        "sched:sched_switch"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cylces", "no event cylces. Nearest: cycles"),
        ("branch-stores", "no event branch-stores"),
        ("cycles,", "empty"),
        ("cycles:x", "wrong modifier"),
        ("cycles:pppp", "wrong modifier"),
        ("{cycles,instructions}", "drop the braces"),
        ("cpu/event=1", "lacks a slash"),
        ("gpu/event=1/", "The PMUs here are: cpu"),
        ("cpu/evnt=1/", "no term evnt. Nearest: event"),
        ("cpu/umask=0x100/", "at most 0xff"),
        ("cpu/event=-1/", "is a number"),
        ("cpu/open-ended/", "add umask=VALUE"),
        ("cycles/period=0/", "from 1 up"),
        ("r" + "f" * 17, "no event"),
    ],
)
def test_invalid_event_error_names_the_cause(uniform_sysfs, text, message):
    with pytest.raises(UsageError, match=message):
        parse_events(text)


def test_libpfm_names_have_the_codes_in_intels_manual(uniform_sysfs, monkeypatch):
    if not ctypes.util.find_library("pfm"):
        skip_or_fail("libpfm4 is not installed")
    if os.uname().machine != "x86_64":
        pytest.skip("libpfm4 knows Skylake only on x86")
    monkeypatch.setenv("LIBPFM_FORCE_PMU", "skl")
    script = """
import json
from opstore.recorder.event_list import list_events
from opstore.recorder.events import parse_events
specs = parse_events("INST_RETIRED:ANY_P:upp,skl::L2_RQSTS:MISS:c=2,br_misp_retired.all_branches")
print(json.dumps([(s.name, s.attr.type, s.attr.config, s.attr.flags & 0x18030) for s in specs]))
print(*list_events("l2_rqsts:m*").columns["name"])
parse_events("L2_RQSTS:NONSENSE")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    encoded, listed = result.stdout.splitlines()
    assert json.loads(encoded) == [
        ["INST_RETIRED:ANY_P:u", 4, 0x00C0, 1 << 5 | 2 << 15],
        ["skl::L2_RQSTS:MISS:c=2", 4, 0x02003F24, 0],
        ["br_misp_retired.all_branches", 4, 0x00C5, 0],
    ]
    assert listed == "L2_RQSTS:MISS"
    assert "UsageError: libpfm4 cannot encode L2_RQSTS:NONSENSE" in result.stderr


def test_events_command_filters_by_glob_substring_and_kind(uniform_sysfs):
    clocks = {row["name"]: row["available"] for row in read_rows("opstore", "events", "???-clock")}
    assert clocks == {"cpu-clock": "yes"}
    [alias] = read_rows("opstore", "events", "slow-loads")
    assert (alias["name"], alias["description"]) == ("cpu/slow-loads/", CORE["events/slow-loads"])
    assert "page-faults" in {row["name"] for row in read_rows("opstore", "events", "software")}
    assert "Nearest: cycles" in run_expecting_error("opstore", "events", "cylces")


def test_default_event_matches_perf():
    command = [require_program("perf"), "record", "-N", "--no-bpf-event", "-o", "perf.data", "true"]
    subprocess.run(command, check=True, capture_output=True)
    perf_events = subprocess.check_output(["perf", "evlist", "-i", "perf.data"], text=True)
    assert ("cycles" in get_default_events()[0].name) == ("cycles" in perf_events)


def test_descriptor_is_closed_on_exec_and_failure_raises():
    [spec] = parse_events("task-clock:u")
    with open(perf_event_open(spec.attr, 0, -1), "rb", buffering=0) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "anon_inode:[perf_event]"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(ProcessLookupError):
        perf_event_open(spec.attr, (1 << 32) + os.getpid(), -1)


def test_cpu_lists_and_settings():
    assert parse_cpu_list("8,0-2,1\n") == [0, 1, 2, 8]
    assert len(list_online_cpus()) == os.sysconf("SC_NPROCESSORS_ONLN")
    assert read_sysctl("pid_max") == int(Path("/proc/sys/kernel/pid_max").read_text())
    assert read_sysctl("ostype") is read_sysctl("no_such_setting") is None


@pytest.mark.parametrize("text", ["", "a", "3-1", "-1", "1,", "1-2-3", "0-99999999999"])
def test_invalid_cpu_list_is_rejected(text):
    with pytest.raises(ValueError, match="not a list of CPUs"):
        parse_cpu_list(text)


def test_term_replaces_the_value_that_an_alias_gives_it(uniform_sysfs):
    # perf 6.1 ORs the two, and so asks for 31.
    assert encode_with_opstore("cpu/slow-loads,ldlat=30/")["config1"] == 30
