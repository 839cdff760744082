"""The project installs, and runs away from its checkout."""

import json
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.machine import DEMO, REPOSITORY
from tests.support.programs import capture_output

# Pip's settings, which say where the build tools come from, lie in the real home.
REAL_HOME = os.path.expanduser("~")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the working tree, so that building leaves nothing in the checkout."""
    monkeypatch.setenv("HOME", REAL_HOME)
    copy = tmp_path / "source"
    for name in ("opstore", "tools"):
        shutil.copytree(
            REPOSITORY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def install_package(requirement: object, directory: Path) -> Path:
    """Install into a new environment that borrows this one's libraries, and return its bin."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    capture_output(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement
    )
    [packages] = directory.glob("lib/python*/site-packages")
    # Python skips the .pth files of a directory added this way, so the checkout stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


def check_commands(scripts: Path) -> None:
    location = capture_output(
        str(scripts / "python"), "-c", "import opstore; print(opstore.__file__)"
    )
    assert Path(location).is_relative_to(scripts.parent)
    capture_output(str(scripts / "opstore"), "import", DEMO / "perf.data", "--root", DEMO / "root")
    assert "/opt/demo/demo" in capture_output(str(scripts / "optime"))
    table = json.loads(capture_output(str(scripts / "opannotate"), "--format", "json"))["rows"]
    assert table[0]["symbol"] == "is_prime"
    page = scripts.parent / "page.html"
    capture_output(str(scripts / "opstore"), "view", "-o", page)
    assert "<script" in page.read_text()


def test_wheel_installs_and_runs(source, tmp_path):
    capture_output(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path / "dist", source
    )
    [wheel] = (tmp_path / "dist").iterdir()
    shutil.rmtree(source)
    check_commands(install_package(wheel, tmp_path / "environment"))


def test_git_url_installs_and_runs(source, tmp_path):
    settings = ["user.name=Test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    options = [token for setting in settings for token in ("-c", setting)]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Start"]):
        capture_output("git", *options, *command, cwd=source)
    scripts = install_package(f"git+{source.as_uri()}", tmp_path / "environment")
    shutil.rmtree(source)
    check_commands(scripts)
