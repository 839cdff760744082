"""Which frames `--hide-native` removes."""

import numpy as np

from opstore.model.frame import UNKNOWN
from opstore.model.image import Image
from opstore.model.runtime_names import (
    is_java_name,
    is_script_path,
    normalize_runtime_name,
    split_script_name,
)
from opstore.profile.arrays import Mask
from opstore.profile.block import Block

_INTERPRETER_FRAMES = (
    "Interpreter",
    "Builtins_InterpreterEntryTrampoline",
    "Builtin:InterpreterEntryTrampoline",
)


def mark_native_locations(block: Block) -> tuple[Mask, bool]:
    """Mark the locations in native code. Also return whether any is in a runtime's function.

    An interpreter's frame and unnamed JIT code stand for a function that is not known. They are not
    marked, so that their cost is not charged to a caller.
    """
    symbols, symbol_ids = block.symbols.columns, block.symbols.symbol_id_by_location
    pairs = [
        (block.images[image], name) for image, name in zip(symbols.image, symbols.name, strict=True)
    ]
    script_functions = _list_script_functions(block)
    is_runtime = np.array(
        [name in script_functions or _is_runtime_function(image, name) for image, name in pairs],
        bool,
    )
    is_placeholder = [
        name in _INTERPRETER_FRAMES or (name == UNKNOWN and image.kind in ("anon", "jit"))
        for image, name in pairs
    ]
    return ~(is_runtime | np.array(is_placeholder, bool))[symbol_ids], bool(is_runtime.any())


def _is_runtime_function(image: Image, name: str) -> bool:
    if image.kind in ("kernel", "module", "vdso") or (image.kind == "file" and name[-1:] != ")"):
        return False
    name = normalize_runtime_name(name)  # An older release stored the runtime's own spelling.
    return bool(split_script_name(name)) or is_java_name(name)


def _list_script_functions(block: Block) -> set[str]:
    """Return the functions that a presymbolized profile places in Python or JavaScript files."""
    frames = (frame for image in block.images for _, chain in image.records for frame in chain)
    return {name for name, path, _ in frames if is_script_path(path)}
