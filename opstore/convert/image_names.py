"""Normalizes the image paths that the kernel and other profilers report."""

import os
lazy import re

from opstore.model.frame import UNKNOWN
from opstore.model.image import ANON, KERNEL

KERNEL_MAP = "[kernel.kallsyms]"
_ANONYMOUS_PREFIXES = (
    "//anon",
    "/dev/zero",
    "/anon_hugepage",
    "[heap]",
    "[stack",
    "[anon",
    "/SYSV",
)
_ZIP_SUFFIXES = (".zip", ".apk", ".apex", ".aar", ".jar", ".war", ".whl", ".pyz", ".pex", ".par")
_MODULE_SUFFIX = r"(?<=.)\.ko(\.\w+)?$"
_PERF_MAP = r"/perf-\d+\.map$"


def is_anonymous(path: str) -> bool:
    """Return whether a mapping's `path` denotes memory with no backing file."""
    return path.startswith(_ANONYMOUS_PREFIXES)


def is_zip_path(path: str) -> bool:
    """Return whether `path` names a zip file, from which several libraries may be mapped."""
    return path.removesuffix(" (deleted)").lower().endswith(_ZIP_SUFFIXES)


def get_module_name(path: str) -> str:
    """Return the kernel's name for a module, given its file path or `[name]`."""
    return re.sub(_MODULE_SUFFIX, "", os.path.basename(path)).strip("[]").replace("-", "_")


def get_image_name(path: str) -> str:
    """Return `path`, or the bracketed name of the kernel, a module or anonymous memory."""
    name = os.path.basename(path)
    if path.startswith(KERNEL_MAP) or name.startswith("vmlinux"):
        return KERNEL
    if re.search(_MODULE_SUFFIX, name):
        return f"[{get_module_name(name)}]"
    return ANON if is_anonymous(path) or re.search(_PERF_MAP, path) else path or UNKNOWN
