"""The failures that users are told about in a sentence, with no traceback."""

lazy from collections.abc import Iterable, Sequence
lazy from difflib import get_close_matches
lazy from types import TracebackType


class OpstoreError(Exception):
    """The message gives the thing, the cause and, where there is one, the next step."""

    exit_status = 1


class UsageError(OpstoreError):
    """The request itself is wrong, whatever the data."""

    exit_status = 2


class NoMatchError(OpstoreError):
    """A selection names something that is not there."""

    @classmethod
    def from_candidates(cls, kind: str, requested: str, candidates: Iterable[str]) -> NoMatchError:
        """Return an error that names the `candidates` nearest to `requested`."""
        names = sorted(set(candidates))
        if not names:
            return cls(f"no {kind} matches {requested!r}: there are none")
        label = "There is" if len(names) == 1 else "Nearest"
        message = f"no {kind} matches {requested!r}. {label}: {', '.join(find_nearest_names(requested, names))}"
        if "session" in kind and sum(name.startswith(f"{requested}-") for name in names) > 1:
            message += f". For the whole series, give '{requested}-*'"
        return cls(message)


class CorruptDataError(OpstoreError):
    """A file cannot be what it claims to be."""

    def __init__(self, path: str, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")


class FormatError(ValueError):
    """Raised by parsers, which do not know the file's name; the caller adds it."""


def format_suggestion(requested: str, candidates: Iterable[str]) -> str:
    """Return a question that offers the one likely word, or nothing if none is close."""
    return "".join(
        f"Did you mean {match}?" for match in get_close_matches(requested, list(candidates), 1)
    )


def find_nearest_names(requested: str, names: Sequence[str], count: int = 5) -> list[str]:
    """Return the names most like the wanted one, or failing that the first few."""
    fragment = requested.strip("*").lower()
    containing = sorted((name for name in names if fragment in name.lower()), key=len)
    # People leave out a path's directories and a function's parameters.
    by_short_name = {
        name.rpartition("/")[2].partition("(")[0] or name: name for name in names[:200_000]
    }
    similar = [by_short_name[short] for short in get_close_matches(requested, by_short_name, count)]
    return list(dict.fromkeys(containing + similar))[:count] or list(names[:count])


class translate_decode_errors:
    """Turns a `FormatError` in a `with` block into a `CorruptDataError` that names `path`.

    Other exceptions are bugs, and propagate. Decoders convert zstd errors to `FormatError`.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, FormatError):
            raise CorruptDataError(self.path, error) from error
