from collections.abc import Callable
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import run_checked  # noqa: E402
from tests.support.programs import Recorder  # noqa: E402

settings.register_profile(
    "opstore",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("opstore")

_SETTINGS = (
    "DEBUGINFOD_URLS",
    "DEBUGINFOD_CACHE_PATH",
    "DEBUGINFOD_TIMEOUT",
    "PERF_BUILDID_DIR",
    "NO_COLOR",
    "FORCE_COLOR",
    "COLUMNS",
    "LINES",
)


@pytest.fixture(autouse=True)
def store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Give each test its own store, home and working directory."""
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    for name in _SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("OPSTORE_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    # Without bytecode, each subprocess would compile the package again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "store"


@pytest.fixture
def project(store: Path) -> Path:
    """The working directory."""
    return Path.cwd()


@pytest.fixture(params=["live", "frozen"])
def imported(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Import a file. The test runs twice, and the second time the session is frozen as well."""

    def import_as(name: str, *arguments: object) -> None:
        run_checked("opstore", "import", *arguments, "--name", name)
        if request.param == "frozen":
            run_checked("opstore", "freeze", name)

    return import_as


@pytest.fixture(scope="session")
def recorded(tmp_path_factory: pytest.TempPathFactory) -> Recorder:
    return Recorder(tmp_path_factory.mktemp("recordings"))
