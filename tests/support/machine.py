"""What the tests need from the machine they run on."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import NoReturn

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
CORPUS = REPOSITORY.parent / "shared" / "corpus"
DEMO = REPOSITORY / "fixtures" / "demo"
SCRIPTS = Path(sysconfig.get_path("scripts"))


def skip_or_fail(reason: str) -> NoReturn:
    """Skip the test, except in CI, where everything has to be there."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(program: str) -> str:
    return shutil.which(program) or skip_or_fail(f"{program} is not installed")


def get_corpus_file(name: str) -> Path:
    path = CORPUS / name
    return path if path.exists() else skip_or_fail(f"../shared/corpus/{name} is absent")
