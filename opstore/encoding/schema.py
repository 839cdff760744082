"""Stored JSON and columns: parsing, serialization and validation."""

import json
from itertools import chain
lazy import reprlib
lazy from collections.abc import Collection, Mapping, Sized
lazy from typing import Any

from opstore.errors import FormatError


def load_json(data: bytes) -> Any:
    """Parse UTF-8 JSON. Raises `FormatError`."""
    try:
        value = json.loads(data.decode())
        if b"\\ud" in data or b"\\uD" in data:
            # JSON can spell surrogates that encode no byte, and so cannot be printed.
            json.dumps(value, ensure_ascii=False).encode(errors="surrogateescape")
        return value
    except (ValueError, RecursionError) as error:
        raise FormatError(f"a value of {len(data)} bytes is not valid JSON: {error}") from error


def dump_json(value: object) -> bytes:
    """Return `value` as compact ASCII JSON."""
    return json.dumps(value, separators=(",", ":")).encode()


def matches_schema(value: Any, schema: Any) -> bool:
    """Check decoded JSON, whose checksum does not show that it is valid.

    A schema is a type; a range of integers; a slice of real numbers; [schema] for a list; a tuple
    for a list of fixed length; {str: schema} for a table; or {name: schema} for a record, in which
    a name that ends in ? may be missing.
    """
    schema_type, value_type = type(schema), type(value)
    if schema_type is type:
        return value_type is schema
    if schema_type is range:
        return value_type is int and value in schema
    if schema_type is slice:
        return value_type in (int, float) and schema.start <= value < schema.stop
    if value_type is not (dict if schema_type is dict else list):
        return False
    if schema_type is tuple:
        return len(value) == len(schema) and all(map(matches_schema, value, schema, strict=True))
    if schema_type is list:
        return _all_match_schema(value, schema[0])
    if str in schema:
        return _all_match_schema(value.values(), schema[str])
    for name, field_schema in schema.items():
        if (item := value.get(name, schema)) is schema:
            if name[-1] != "?" or (
                name[:-1] in value and not matches_schema(value[name[:-1]], field_schema)
            ):
                return False
        elif name[-1] == "?" or not (
            type(item) is field_schema or matches_schema(item, field_schema)
        ):
            return False
    return True


def _all_match_schema(values: Collection[Any], schema: Any) -> bool:
    """Validate scalar columns in bulk: a query may read the totals of thousands of sessions."""
    if not values:
        return True
    if type(schema) is type:
        return set(map(type, values)) == {schema}
    if type(schema) is range:
        return set(map(type, values)) == {int} and min(values) in schema and max(values) in schema
    if type(schema) is list:
        items = chain.from_iterable(values)
        return _all_match_schema(values, list) and _all_match_schema([*items], schema[0])
    if type(schema) is tuple:
        return (
            _all_match_schema(values, list)
            and set(map(len, values)) == {len(schema)}
            and all(map(_all_match_schema, zip(*values, strict=True), schema, strict=True))
        )
    return all(matches_schema(value, schema) for value in values)


def validate_json(value: Any, schema: Any, name: str) -> Any:
    """Return `value`, or raise `FormatError` with the path of the field that violates `schema`."""
    if not matches_schema(value, schema):
        raise FormatError(_describe_violation(value, schema, name))
    return value


def _describe_violation(value: Any, schema: Any, path: str) -> str:
    children: list[tuple[Any, Any]] = []
    match schema, value:
        case list(), list():
            children = [(index, schema[0]) for index in range(len(value))]
        case tuple(), list() if len(schema) == len(value):
            children = list(enumerate(schema))
        case dict(), dict() if str in schema:
            children = [(key, schema[str]) for key in value]
        case dict(), dict():
            for key, child_schema in schema.items():
                if (name := key.removesuffix("?")) in value:
                    children.append((name, child_schema))
                elif name == key:
                    return f"`{path}` has no field `{name}`"
    for key, child_schema in children:
        if not matches_schema(value[key], child_schema):
            return _describe_violation(value[key], child_schema, f"{path}[{key!r}]")
    return f"`{path}` has the invalid value {reprlib.repr(value)}"


def check_lengths(columns: Mapping[str, Sized]) -> None:
    """Raise `FormatError` unless all `columns` have the same number of rows."""
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"`{name}` has {len(column)}" for name, column in columns.items())
        raise FormatError(f"columns differ in row count: {lengths}")


def check_row_count(name: str, actual: float, expected: float) -> None:
    """Raise `FormatError` unless column `name` has the `expected` number of rows."""
    if actual != expected:
        raise FormatError(f"column `{name}` has {actual:.0f} rows, but {expected:.0f} are expected")


def check_value_range(
    name: str, min_value: int, max_value: int, limit: int, table: str = ""
) -> None:
    """Raise `FormatError` unless the extremes of column `name` are in `range(limit)`.

    With `table`, the values are ids in the segment's table of that name, which has `limit` rows.
    """
    if min_value < 0 or max_value >= limit:
        value = min_value if min_value < 0 else max_value
        if table:
            raise FormatError(
                f"column `{name}` has id {value}, but the segment has {limit} {table}"
            )
        raise FormatError(f"column `{name}` has value {value}, outside the range 0 to {limit - 1}")


COUNT = range(1 << 96)
SQUARES = slice(0, 1e60)
