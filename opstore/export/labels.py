"""Shortening names to a width. web/page/labels.js does the same for the page; a test compares them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from rich.cells import cell_len

_SCRIPT_NAME = re.compile(r"(.+?) \(((?:[^()]*/)?([^/()]*[^/().][.:][^/()]+|<[^/]+>))\)")
_NAME_TOKEN = re.compile(
    r"\boperator(?:\(\)|\[\]|<=>|<<=?|<=?|[-+*/%^&|~!=>,]+| \w+(?:\[\])?)"
    r"|\(\*[^()]+\)(?=\.)|(?<=\.)<\w+>|->|::"
    r"|\.(?:constprop|isra|part|cold|llvm|lto_priv|so\b|(?:func|gowrap|deferwrap)?\d)"
    r"|\w+|.",
    re.ASCII | re.DOTALL,
)
_NAME_NOISE = re.compile(r"\(anonymous namespace\)::|::h[0-9a-f]{16}$|(?<=\)) const\b")
_RUST_IMPL = re.compile(r"^<(?:&|mut |dyn )*([\w:]+).*? as .*>(?=::)")
_OPENING_BRACKETS, _CLOSING_BRACKETS = ("<", "(", "["), (">", ")", "]")
_MIN_LABEL_CHARACTERS = 3


class Labeler:
    """Abbreviates `names`. One that several of them share gets a word that tells them apart."""

    def __init__(self, names: Iterable[str]) -> None:
        self._abbreviations = {name: _list_abbreviations(name) for name in set(names)}
        self._name_counts: Counter[str] = Counter()
        self._word_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for name, labels in self._abbreviations.items():
            self._name_counts.update(labels)
            words = _list_words(name)
            for label in labels:
                self._word_counts[label].update(words)

    def fit_label(self, name: str, max_cells: int) -> str:
        """Return a label for `name` of at most `max_cells` monospace cells, which may be empty."""
        labels = self._abbreviations[name]
        candidates = [*(self._qualify_label(label, name) for label in labels), *labels]
        return next(
            (label for label in candidates if cell_len(label) <= max_cells), None
        ) or _elide_middle(labels[-1], max_cells)

    def _qualify_label(self, label: str, name: str) -> str:
        counts = self._word_counts[label]
        word = min(_list_words(name), key=counts.__getitem__, default="")
        is_distinctive = label != name and word and counts[word] < self._name_counts[label]
        return f"{label} …{word}" if is_distinctive else label


def _list_words(name: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", name)))


def _list_abbreviations(name: str) -> list[str]:
    """Return `name` and its abbreviations, from the most to the least informative."""
    if match := _SCRIPT_NAME.fullmatch(name):
        function, _, file_name = match.groups()
        is_anonymous = function.startswith(("(", "<"))
        labels = [f"{function} ({file_name})"]
        labels += [file_name] if is_anonymous else _list_suffixes(re.split(r"(?=\.)", function))
    elif name.startswith(("/", "[")):
        labels = [name.rpartition("/")[2]] if name[0] == "/" else []
    else:
        scopes, parameters = _split_scopes(name)
        suffixes = _list_suffixes(scopes)
        labels = [suffixes[0] + parameters, *suffixes]
    return list(dict.fromkeys([name, *filter(None, labels)]))


def _split_scopes(name: str) -> tuple[list[str], str]:
    """Split `name` before each scope, without return type, template arguments and parameters."""
    tokens = _NAME_TOKEN.findall(_RUST_IMPL.sub(r"\1", _NAME_NOISE.sub("", name)))
    scopes, depth, parameters, is_in_parameters = [""], 0, "", False
    for index, token in enumerate(tokens):
        if depth or (index and token in _OPENING_BRACKETS):
            if not depth:
                is_in_parameters = token == "("
            if is_in_parameters:
                parameters = parameters + token if depth else token
            depth += (token in _OPENING_BRACKETS) - (token in _CLOSING_BRACKETS)
        elif token in ("::", ".", "/"):
            scopes.append(token)
        elif token != " " or "(" not in name:
            scopes[-1] += token
        elif parameters:
            break
        elif tokens[index + 1 : index + 2] != ["<"]:
            scopes = [""]
    return scopes, parameters


def _list_suffixes(scopes: list[str]) -> list[str]:
    return [re.sub(r"^(::|[./])", "", "".join(scopes[index:])) for index in range(len(scopes))]


def _elide_middle(text: str, max_cells: int) -> str:
    """Cut the middle of `text`, since names that share a prefix differ at the end."""
    text = text.lstrip("_")
    if text and cell_len(text) < max_cells:
        return f"…{text}"
    for count in range(min(len(text), max_cells) - 1, _MIN_LABEL_CHARACTERS - 1, -1):
        label = f"{text[: count - count // 2]}…{text[-(count // 2) :]}"
        if cell_len(label) <= max_cells:
            return label
    return ""
