"""Readable names for C++, Rust and OCaml symbols."""

import os
import re

lazy import pycxxfilt

# Longer names can make a demangler's output, or its recursion, explode.
MAX_MANGLED_LENGTH = 8192
_OCAML_PREFIX = r"caml[A-Z]\w*(__|[.$])"
_OCAML_ESCAPE = rb"__|\$(?!00)([0-9a-fA-F]{2})"
_RUST_HASH = r"::h[0-9a-f]{16}(?=$| \()"
_RUST_ESCAPE = r"\$(?:u([0-9a-f]{2,4})|([A-Z]{1,2}))\$"
_RUST_CODES = dict(zip(["SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"], "@*&<>(),", strict=True))


def demangle_name(name: str) -> str:
    """Return the demangled `name`, or `name` itself if it is not validly mangled."""
    if name.startswith("caml"):
        return _demangle_ocaml(name)
    if not name.startswith(("_Z", "_R")) or len(name) > MAX_MANGLED_LENGTH:
        return name
    try:
        demangled = pycxxfilt.demangle(name) or name
    except ValueError:
        return name
    if "17h" in name and re.search(_RUST_HASH, demangled):
        return _demangle_legacy_rust(demangled)
    return demangled


def demangle_printed_name(name: str) -> str:
    """Demangle a name as a profiler prints it: with `@plt` or a version, or with Mach-O's `_`."""
    if not name.startswith(("_Z", "_R", "__Z", "__R", "caml")):
        return name
    symbol, separator, suffix = name.partition("@")
    symbol = symbol[1:] if symbol.startswith("__") else symbol
    demangled = demangle_name(symbol)
    return name if demangled == symbol else demangled + separator + suffix


def _demangle_ocaml(name: str) -> str:
    """A symbol is `caml`, a capitalized module, a separator and a function, with `$xx` for a byte.

    The separator is `__`, or `.` in OCaml 5. Perf does not require it, and so also renames a C
    function such as `camlFoo`.
    """

    def decode_escape(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else b"."

    if not re.match(_OCAML_PREFIX, name):
        return name
    return os.fsdecode(re.sub(_OCAML_ESCAPE, decode_escape, os.fsencode(name.removeprefix("caml"))))


def _demangle_legacy_rust(name: str) -> str:
    """Rust's older scheme is valid C++ mangling, with escapes and a hash left in the result."""

    def decode_escape(match: re.Match[str]) -> str:
        return chr(int(match[1], 16) or 32) if match[1] else _RUST_CODES.get(match[2], match[0])

    name = re.sub(r"(^|::)_\$", r"\1$", re.sub(_RUST_HASH, "", name))
    return re.sub(_RUST_ESCAPE, decode_escape, name.replace("..", "::"))
