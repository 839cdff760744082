"""`Record` behaves as `typing.NamedTuple`, which type checkers take it for."""

import pickle
from typing import NamedTuple

import pytest

from opstore.model.record import Record


class Actual(Record):
    name: str
    count: int = 1
    unit: str = "ns"


class Expected(NamedTuple):
    name: str
    count: int = 1
    unit: str = "ns"


@pytest.mark.parametrize(
    "operation",
    [
        lambda cls: cls("a"),
        lambda cls: cls("a", 2, "s").count,
        lambda cls: cls(unit="s", name="a")._asdict(),
        lambda cls: cls._make(["a", 3, "s"])._replace(count=4),
        lambda cls: hash(cls("a")),
        lambda cls: pickle.loads(pickle.dumps(cls("a", 2))),
        lambda cls: repr(cls("a")).removeprefix(cls.__name__),
    ],
)
def test_results_equal_those_of_a_named_tuple(operation):
    assert operation(Actual) == operation(Expected)


@pytest.mark.parametrize("cls", [Actual, Expected])
@pytest.mark.parametrize(
    "operation",
    [
        lambda cls: cls(),
        lambda cls: cls("a", 1, "s", 4),
        lambda cls: cls("a", name="b"),
        lambda cls: cls("a", size=1),
        lambda cls: cls("a")._replace(size=1),
        lambda cls: setattr(cls("a"), "count", 2),
        lambda cls: setattr(cls("a"), "size", 2),
    ],
)
def test_misuse_is_refused(operation, cls):
    with pytest.raises((TypeError, AttributeError)):
        operation(cls)
