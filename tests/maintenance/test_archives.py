"""Archives: their members, their portability, and the handling of untrusted ones."""

import hashlib
import io
import json
import random
import shutil
import struct
import tarfile
import zlib
from pathlib import Path

import pytest
import zstandard

from tests.encoding.test_format import read_snapshot
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    list_sessions,
    read_files,
    read_rows,
    run_checked,
    run_command,
    run_expecting_error,
)
from tests.support.elf import Binary
from tests.support.machine import DEMO, require_program
from tests.support.perfdata import build_binary_recording, build_process_recording
from tests.support.programs import capture_output

BINARY, SOURCE = ((DEMO / "root/opt/demo" / name).read_bytes() for name in ("demo", "demo.c"))
REPORTS = [
    ("optime",),
    ("optime", "--by", "comm,pid,tid"),
    ("opannotate",),
    ("opannotate", "-d"),
    ("opannotate", "--by", "tid,image"),
]
SECRET = b"int the_users_own_secret;\n"


def get_member_name(content: bytes) -> str:
    return f"files/{hashlib.sha256(content).hexdigest()}"


def read_members(path: str = "out.tar.zst") -> dict[str, bytes]:
    with zstandard.ZstdDecompressor().stream_reader(
        Path(path).read_bytes(), read_across_frames=True
    ) as stream:
        data = stream.read()
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def read_archived_blobs(path: str = "out.tar.zst") -> set[bytes]:
    return {content for name, content in read_members(path).items() if name.startswith("files/")}


def write_archive(path: str, member_data: dict[str, bytes | Path]) -> None:
    """A Path stands for a symbolic link to it."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content in member_data.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    Path(path).write_bytes(zstandard.compress(data.getvalue()))


def run_reports(*selection: str) -> list[list[dict]]:
    return [read_rows(*command, *selection) for command in REPORTS]


@pytest.fixture
def demo(imported, project):
    """The session `demo`, imported from a copy of the files that is then deleted."""
    root = shutil.copytree(DEMO / "root", project / "root")
    imported("demo", DEMO / "perf.data", "--root", root, "--source-root", root, "--label", "a=b")
    shutil.rmtree(root)


def test_plain_tar_lists_an_archive(demo):
    require_program("zstd")
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    first, second, *files = capture_output("tar", "-tf", "out.tar.zst").splitlines()
    assert (first, second) == ("manifest.json", "sessions/demo.opsnap")
    assert sorted(files) == sorted([get_member_name(BINARY), get_member_name(SOURCE)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [BINARY, SOURCE]),
        (["--no-sources"], [BINARY]),
        (["--no-binaries"], [SOURCE]),
        (["--no-sources", "--no-binaries"], []),
    ],
)
def test_archive_contains_the_requested_files(options, expected, demo, store):
    before = run_reports("demo")
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst", *options)
    assert read_archived_blobs() == set(expected)
    shutil.rmtree(store)
    run_checked("opstore", "import", "out.tar.zst")
    assert run_reports("demo") == before


def test_archive_lists_its_files_and_does_not_modify_the_session(demo):
    before = list_sessions()
    result = run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    assert "/opt/demo/demo.c" in result.out + result.err
    assert list_sessions() == before


def test_archive_gives_the_same_reports_without_a_store(demo, store):
    before = run_reports("demo")
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    shutil.rmtree(store)
    assert run_reports("out.tar.zst") == run_reports("archive:out.tar.zst") == before
    assert not store.exists()


def test_import_restores_the_session_and_its_files(demo, store):
    before = run_reports("demo")
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    shutil.rmtree(store)
    run_checked("opstore", "import", "out.tar.zst")
    assert run_reports("demo") == before
    assert list_sessions()["demo"]["labels"] == "a=b"
    assert set(read_files(store / "kept").values()) == {BINARY, SOURCE}


def test_snapshot_can_be_imported(demo, store):
    before = run_reports("demo")
    run_checked("opstore", "freeze", "demo", "-o", "sent.opsnap")
    shutil.rmtree(store)
    run_checked("opstore", "import", "sent.opsnap", "--name", "received")
    assert run_reports("received") == before


def test_sessions_of_one_archive_stay_separate(imported, project, store):
    binary = Binary(project / "app", ["parse", "emit"]).write()
    imported("one", build_binary_recording(binary, {"parse": 3}).write())
    imported("two", build_binary_recording(binary, {"emit": 5}).write())
    run_checked("opstore", "archive", "one", "two", "-o", "out.tar.zst")
    assert read_archived_blobs() == {binary.path.read_bytes()}
    shutil.rmtree(store)
    assert count_by_symbol("out.tar.zst") == {"parse": 3, "emit": 5}
    assert count_by_symbol("archive:out.tar.zst", "session:two") == {"emit": 5}
    run_checked("opstore", "import", "out.tar.zst")
    assert (count_by_symbol("one"), count_by_symbol("two")) == ({"parse": 3}, {"emit": 5})


def test_totals_need_only_the_start_of_an_archive(project, store):
    binary = Binary(project / "app", ["parse"]).write()
    with binary.path.open("ab") as file:
        file.write(random.Random(1).randbytes(2 << 20))
    run_checked(
        "opstore", "import", build_binary_recording(binary, {"parse": 3}).write(), "--name", "big"
    )
    run_checked("opstore", "archive", "big", "-o", "out.tar.zst")
    Path("cut.tar.zst").write_bytes(Path("out.tar.zst").read_bytes()[: 256 << 10])
    shutil.rmtree(store)
    assert count_by_image("cut.tar.zst") == {str(binary.path): 3}
    assert run_command("opstore", "verify", "cut.tar.zst").status == 1
    assert "cut.tar.zst" in run_expecting_error("opstore", "import", "cut.tar.zst")
    assert not list(store.glob("*.opsnap"))


def test_archive_after_a_rebuild_contains_the_executed_binary(imported, project):
    binary = Binary(project / "app", ["parse", "emit"]).write()
    executed_bytes = binary.path.read_bytes()
    imported("old", build_binary_recording(binary, {"emit": 4}).write())
    Binary(binary.path, ["other", "names"]).write()
    run_checked("opstore", "archive", "old", "-o", "out.tar.zst")
    assert read_archived_blobs() == {executed_bytes}
    assert count_by_symbol("out.tar.zst") == {"emit": 4}


def test_existing_file_is_replaced_only_by_force(demo):
    Path("out.tar.zst").write_text("mine")
    assert "out.tar.zst" in run_expecting_error("opstore", "archive", "demo", "-o", "out.tar.zst")
    assert Path("out.tar.zst").read_text() == "mine"
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst", "--force")
    assert "sessions/demo.opsnap" in read_members()


def test_import_does_not_replace_a_session_of_the_same_name(demo, store):
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    shutil.rmtree(store)
    run_checked("opstore", "import", build_process_recording(5).write(), "--name", "demo")
    assert "demo" in run_expecting_error("opstore", "import", "out.tar.zst")
    assert count_by_image("demo") == {"/opt/app": 5}


def test_blob_with_a_wrong_hash_is_rejected(demo, store):
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    write_archive("bad.tar.zst", read_members() | {get_member_name(SOURCE): SOURCE.swapcase()})
    shutil.rmtree(store)
    assert run_command("opstore", "verify", "bad.tar.zst").status == 1
    assert "bad.tar.zst" in run_expecting_error("opstore", "import", "bad.tar.zst")
    assert SOURCE.swapcase() not in read_files(store).values()


def read_files_outside(store: Path) -> dict[Path, bytes]:
    files = read_files(store.parent)
    return {path: data for path, data in files.items() if not path.is_relative_to(store)}


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped"])
def test_session_name_in_an_archive_cannot_leave_the_store(name, demo, store):
    name = name.format(tmp=store.parent)
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    member_data = read_members()
    assert b'"demo"' in member_data["manifest.json"]
    manifest = member_data["manifest.json"].replace(b'"demo"', f'"{name}"'.encode())
    snapshot = member_data["sessions/demo.opsnap"]
    write_archive("bad.tar.zst", {"manifest.json": manifest, f"sessions/{name}.opsnap": snapshot})
    shutil.rmtree(store)
    before = read_files_outside(store)
    assert run_command("opstore", "import", "bad.tar.zst").status != 0
    assert read_files_outside(store) == before


@pytest.mark.parametrize("name", ["../escaped", "files/../../escaped", "{tmp}/escaped", "link/x"])
def test_member_of_an_archive_cannot_leave_the_store(name, demo, store):
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    extra_members = {"link": store.parent, name.format(tmp=store.parent): b"text"}
    write_archive("bad.tar.zst", read_members() | extra_members)
    shutil.rmtree(store)
    before = read_files_outside(store)
    assert run_command("opstore", "import", "bad.tar.zst").status in (0, 1)
    assert read_files_outside(store) == before


def test_symlink_in_an_archive_imports_no_local_file(demo, store, project):
    (project / "mine.c").write_bytes(SOURCE)
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    write_archive("bad.tar.zst", read_members() | {get_member_name(SOURCE): project / "mine.c"})
    shutil.rmtree(store)
    assert run_command("opstore", "import", "bad.tar.zst").status in (0, 1)
    assert SOURCE not in read_files(store).values()


def test_local_files_mapped_by_a_foreign_recording_are_not_archived(imported, project):
    (project / "notes.c").write_bytes(SECRET)
    private = Binary(project / "private", ["secret"]).write()
    recording = build_process_recording(3, str(project / "notes.c"), host="elsewhere")
    recording.add_mmap(10, 0x50000, 0x1000, private.path, 0x1000)
    recording.add_sample(10, 0x50004)
    imported("theirs", recording.write())
    run_checked("opstore", "archive", "theirs", "-o", "out.tar.zst")
    assert read_archived_blobs() == set()
    assert count_by_symbol("out.tar.zst") == {"[unknown]": 4}


def replace_catalog_text(snapshot: bytes, old: str, new: str) -> bytes:
    """Replace text in the list of images, and recompute the checksums."""
    lengths = struct.unpack_from("<3I", snapshot, 16)
    index_offset, body_offset = 36 + sum(lengths[:2]), 36 + sum(lengths)
    index, body = json.loads(snapshot[index_offset:body_offset]), snapshot[body_offset:]
    catalog = read_snapshot(snapshot)[2][0]["catalog"]
    assert old in json.dumps(catalog)
    frames = {
        name: zstandard.compress(json.dumps(value).replace(old, new).encode())
        for name, value in catalog.items()
    }
    directory = json.dumps(
        [[name, "json", 1, [len(frame)]] for name, frame in frames.items()]
    ).encode()
    part = struct.pack("<I", len(directory)) + directory + b"".join(frames.values())
    index[0]["parts"]["catalog"] = [len(body), len(part), zlib.crc32(part)]
    index_json = json.dumps(index).encode()
    header = struct.pack("<4IQ", 1, *lengths[:2], len(index_json), len(body + part))
    header += snapshot[36:index_offset] + index_json
    return snapshot[:8] + struct.pack("<I", zlib.crc32(header)) + header + body + part


@pytest.mark.parametrize("blob_reference", ["{project}/mine.c", "../../project/mine.c", "{hash}"])
def test_local_file_referenced_by_a_snapshot_is_not_archived(blob_reference, demo, store, project):
    (project / "mine.c").write_bytes(SECRET)
    run_checked("opstore", "freeze", "demo")
    blob_reference = blob_reference.format(project=project, hash=hashlib.sha256(SECRET).hexdigest())
    snapshot = (store / "demo.opsnap").read_bytes()
    snapshot = replace_catalog_text(snapshot, hashlib.sha256(SOURCE).hexdigest(), blob_reference)
    snapshot = replace_catalog_text(snapshot, "/opt/demo/demo.c", str(project / "mine.c"))
    (store / "demo.opsnap").write_bytes(snapshot)
    run_checked("opstore", "archive", "demo", "-o", "out.tar.zst")
    assert read_archived_blobs() == {BINARY}
