"""`Record`: an immutable tuple with named fields, and the interface of `typing.NamedTuple`.

Importing `typing`, and compiling a constructor for each class as `collections.namedtuple` does,
would add a third to the run time of a stored report. Field annotations are evaluated when a class is
created, so they may name only built-in types, other records and `type` aliases.
`record.pyi` tells type checkers that `Record` is `NamedTuple`.
"""

from operator import itemgetter


class Record(tuple):
    """Subclass it with annotated fields, which may have defaults."""

    _fields = ()

    def __init_subclass__(cls):
        cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
        cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
        for index, name in enumerate(cls._fields):
            setattr(cls, name, property(itemgetter(index)))

    def __new__(cls, *values, **named_values):
        if len(values) != len(cls._fields) or named_values:
            remaining_fields = cls._fields[len(values) :]
            known = cls._field_defaults | named_values
            if (
                len(values) > len(cls._fields)
                or named_values.keys() - remaining_fields
                or remaining_fields - known.keys()
            ):
                raise TypeError(f"{cls.__name__} takes the fields {', '.join(cls._fields)}")
            values += tuple([known[name] for name in remaining_fields])
        return tuple.__new__(cls, values)

    _make = classmethod(tuple.__new__)

    def _asdict(self):
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes):
        values = list(map(changes.pop, self._fields, self, strict=True))
        if changes:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(changes)}")
        return self._make(values)

    __replace__ = _replace

    def __setattr__(self, name, value):
        raise AttributeError(f"cannot set {name}: {type(self).__name__} is immutable")

    def __getnewargs__(self):
        return tuple(self)

    def __repr__(self):
        fields = ", ".join([f"{name}={value!r}" for name, value in self._asdict().items()])
        return f"{type(self).__name__}({fields})"
