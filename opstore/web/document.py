"""Bundling of the page's sources and data into one HTML file."""

import json
import math
import re
from base64 import b64encode
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

_SOURCE_DIRECTORY = Path(__file__).with_name("page")
# Each comes after those that it imports, since they are joined into one module.
_SCRIPTS = (
    "dom",
    "unpack",
    "data",
    "stacks",
    "threads",
    "scope",
    "state",
    "search",
    "format",
    "frames",
    "summary",
    "tree",
    "map",
    "calls",
    "labels",
    "canvas",
    "flame",
    "code",
    "diff",
    "strip",
    "timeline",
    "main",
)
_IMPORT_EXPORT_PATTERN = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


def _read_source(name: str) -> str:
    return (_SOURCE_DIRECTORY / name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def _encode_column(column: np.ndarray) -> object:
    """Return `column` as JSON data, with its common factor extracted to shorten periods."""
    values = column.tolist()
    factor = math.gcd(*values)
    return {"factor": factor, "multiples": (column // factor).tolist()} if factor > 1 else values


def render_html(data: dict[str, Any]) -> bytes:
    """Return the UTF-8 page, with `data`, scripts and styles inlined."""
    script = "\n".join(
        _IMPORT_EXPORT_PATTERN.sub("", _read_source(f"{name}.js")) for name in _SCRIPTS
    )
    style = _read_source("style.css")
    substitutions = {
        "policy": f"default-src 'none'; script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'",
        "title": escape(data["title"]),
        "style": style,
        "script": script,
        # With no "<", no name can end the element that holds it.
        "data": json.dumps(data, separators=(",", ":"), default=_encode_column).replace(
            "<", "\\u003c"
        ),
    }
    return re.sub(
        r"@(\w+)@", lambda match: substitutions[match[1]], _read_source("page.html")
    ).encode()
