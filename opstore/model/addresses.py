"""A type for each kind of address, so that one is not passed for another."""


class RuntimeAddress(int):
    """An address in a running process or kernel. Sessions never store one for a binary."""

    __slots__ = ()


class FileOffset(int):
    """A position in an image: in its file, or from the start of the kernel's or a module's text."""

    __slots__ = ()


class LinkAddress(int):
    """An address as the binary's symbol table, its DWARF and objdump give it."""

    __slots__ = ()
