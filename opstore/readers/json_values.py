"""Typed access to the values of a JSON document. A wrong type raises `FormatError`."""

from array import array
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from opstore.errors import FormatError
from opstore.profile.arrays import Ints
from opstore.readers.weights import Floats

_MAX_MAGNITUDE = 2**62


def get_member[Value](
    parent: Any, key: str, value_type: type[Value], default: Value | None = None
) -> Value:
    """Return `parent[key]`, or `default` if it is absent or null. 1 and 1.0 are the same number."""
    if not isinstance(parent, dict):
        raise FormatError(f"it has {parent!r:.40} in place of an object with `{key}`")
    value: Any = default if parent.get(key) is None else parent[key]
    is_number = isinstance(value, int | float)
    if is_number and not abs(value) < _MAX_MAGNITUDE:
        raise FormatError(f"`{key}` is {value!r:.40}, which is out of range")
    if is_number and (value_type is float or (value_type is int and value.is_integer())):
        value = float(value) if value_type is float else int(value)
    if not isinstance(value, value_type):
        raise FormatError(f"`{key}` is {value!r:.40}, not a value of type {value_type.__name__}")
    return value


def get_column(objects: Sequence[Any], key: str) -> list[Any]:
    """Return the member `key` of each of `objects`."""
    try:
        return list(map(itemgetter(key), objects))
    except (KeyError, TypeError) as error:
        raise FormatError(f"an entry lacks the member `{key}`") from error


def convert_integers(values: Iterable[Any], key: str) -> Ints:
    """Return `values`, which are those of the member `key`, as an array."""
    try:
        return np.asarray(array("q", values))
    except (TypeError, OverflowError) as error:
        raise FormatError(f"`{key}` has a value that is not an integer: {error}") from error


def convert_floats(values: Iterable[Any], key: str) -> Floats:
    """Return `values`, which are those of the member `key`, as an array of finite numbers."""
    try:
        floats = np.asarray(array("d", values))
    except (TypeError, OverflowError) as error:
        raise FormatError(f"`{key}` has a value that is not a number: {error}") from error
    if not np.abs(floats).max(initial=0) < _MAX_MAGNITUDE:
        raise FormatError(f"`{key}` has a value that is out of range")
    return floats


def check_lengths(**columns: Sequence[Any] | Ints | Floats) -> None:
    """Raise `FormatError` unless the named `columns` have equal lengths."""
    if len(set(map(len, columns.values()))) > 1:
        lengths = " and ".join(f"{len(column)} `{key}`" for key, column in columns.items())
        raise FormatError(f"a profile has {lengths}, which must be equally many")
