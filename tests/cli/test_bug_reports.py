"""A bug is reported as one, and --verbose adds its traceback."""

import pytest

from opstore.cli.main import main
from tests.support.machine import DEMO

SNAPSHOT = str(DEMO.parent / "v1/demo.opsnap")


@pytest.mark.parametrize("is_verbose", [False, True])
def test_a_type_error_in_a_query_is_not_called_damage(is_verbose, monkeypatch, capsys):
    def raise_type_error(*_arguments):
        raise TypeError("planted")

    monkeypatch.setattr("opstore.query.aggregate.take_values", raise_type_error)
    assert main("opannotate", [SNAPSHOT, *["--verbose"] * is_verbose]) == 1
    stderr_text = capsys.readouterr().err
    assert "internal error, TypeError: planted" in stderr_text
    assert "damaged" not in stderr_text
    assert ("Traceback" in stderr_text) == is_verbose
