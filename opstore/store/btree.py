"""Bounds-checked reading of an LMDB 0.9 data file with `pread`.

LMDB follows the offsets in its memory map unchecked, so one changed byte can raise SIGBUS or
SIGSEGV. Here every offset is checked, and only the pages on the path to a key are read.
"""

import os
from struct import Struct
lazy from collections.abc import Iterator

from opstore.errors import CorruptDataError

# Page number, flags, end of the node offsets, start of the nodes.
_PAGE_HEADER = Struct("=Q2xHHH")
# Page number, flags, magic, version, page size; flags, depth and root of the free list and of
# the main tree; last page number, transaction id.
_META_PAGE = Struct("=Q2xH4xII16xIHH32xQ4xHH32xQQQ")
# Value size (in a branch, the child's page number), flags, key size.
_NODE_HEADER = Struct("=IHH")
_PAGE_NUMBER = Struct("=Q")
_BRANCH, _LEAF, _OVERFLOW, _META = 1, 2, 4, 8
_MAGIC, _VERSION, _INTEGER_KEY, _BIG_DATA = 0xBEEFC0DE, 1, 8, 1
_PAGE_SIZES = [1 << shift for shift in range(12, 17)]
_MAX_DEPTH = 32


class BTree:
    """The last committed state of a data file. Raises `CorruptDataError` for an invalid page.

    The constructor reads only the meta pages. While a writer may be active, the other pages are
    stable only under an LMDB read transaction that began before it.
    """

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor, self._path = descriptor, path
        self._free_pages: set[int] | None = None
        self._nodes_by_page: dict[tuple[int, int], list[tuple[bytes, int, int, bytes]]] = {}
        meta_pages = self._read_meta_pages()
        # A concurrent commit can tear a read.
        while meta_pages != (second_read := self._read_meta_pages()):
            meta_pages = second_read
        for page_number, meta_page in enumerate(meta_pages):
            expected = (page_number, _META, _MAGIC, _VERSION, self._page_size, _INTEGER_KEY, 0)
            if (*meta_page[:6], meta_page[8]) != expected or max(
                meta_page[6], meta_page[9]
            ) > _MAX_DEPTH:
                raise CorruptDataError(path, f"meta page {page_number} is invalid")
        even_id, odd_id = (meta_page[-1] for meta_page in meta_pages)
        if even_id % 2 or abs(even_id - odd_id) != 1:
            raise CorruptDataError(
                path, f"its meta pages have transaction ids {even_id} and {odd_id}"
            )
        meta_page = meta_pages[odd_id > even_id]
        self._free_depth, self._free_root, _, self._depth, self._root = meta_page[6:11]
        self._last_page, self.transaction_id = meta_page[11:]
        self.used_size: int = (self._last_page + 1) * self._page_size
        if (size := os.fstat(descriptor).st_size) < self.used_size:
            raise CorruptDataError(path, f"it has {size} bytes, and should have {self.used_size}")

    def get_value(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if there is no such entry."""
        return next((value for _, value in self.scan_range(key, key + b"\0")), None)

    def scan_range(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries with `start <= key < end`, in key order."""
        if self._free_pages is None:
            self._free_pages = self._read_free_pages()
        return self._scan_subtree(self._root, self._depth, start, end)

    def _read_free_pages(self) -> set[int]:
        # A freed page keeps an earlier state with valid checksums, so no pointer may lead to one.
        free_pages: set[int] = set()
        for _, value in self._scan_subtree(self._free_root, self._free_depth, b"", None):
            numbers = memoryview(value)[: len(value) & ~7].cast("Q")
            if not numbers or numbers[0] >= len(numbers):
                raise CorruptDataError(self._path, "its list of free pages is invalid")
            free_pages.update(numbers[1 : numbers[0] + 1])
        return free_pages

    def _scan_subtree(
        self, page_number: int, depth: int, start: bytes, end: bytes | None
    ) -> Iterator[tuple[bytes, bytes]]:
        """With `end` None, yield every entry: the free list's keys are not in byte order."""
        if not depth:
            return
        nodes = self._read_nodes(page_number, _LEAF if depth == 1 else _BRANCH)
        for index, (key, size, flags, data) in enumerate(nodes):
            if depth == 1:
                if end is None or start <= key < end:
                    yield key, self._read_overflow(data, size) if flags else data
            elif end is None or (
                (index == 0 or key < end)
                and (index + 1 == len(nodes) or start < nodes[index + 1][0])
            ):
                yield from self._scan_subtree(flags << 32 | size, depth - 1, start, end)

    def _read_nodes(self, page_number: int, page_type: int) -> list[tuple[bytes, int, int, bytes]]:
        """Return the key, size, flags and inline data of each node of a page."""
        if nodes := self._nodes_by_page.get((page_number, page_type)):
            return nodes
        page = self._read_page(page_number, page_type, self._page_size)
        lower, upper = _PAGE_HEADER.unpack_from(page)[2:]
        if lower % 2 or not _PAGE_HEADER.size < lower <= upper <= len(page):
            raise CorruptDataError(self._path, f"page {page_number} has bounds {lower} and {upper}")
        nodes = []
        for offset in memoryview(page)[_PAGE_HEADER.size : lower].cast("H"):
            if not upper <= offset <= len(page) - _NODE_HEADER.size:
                raise CorruptDataError(
                    self._path, f"page {page_number} has a node at offset {offset}"
                )
            size, flags, key_size = _NODE_HEADER.unpack_from(page, offset)
            key_start = offset + _NODE_HEADER.size
            data_start = data_end = key_start + key_size
            if page_type == _LEAF:
                data_end += _PAGE_NUMBER.size if flags else size
            if data_end > len(page) or flags > _BIG_DATA:
                raise CorruptDataError(
                    self._path, f"page {page_number} has an invalid node at {offset}"
                )
            nodes.append((page[key_start:data_start], size, flags, page[data_start:data_end]))
        self._nodes_by_page[page_number, page_type] = nodes
        return nodes

    def _read_overflow(self, pointer: bytes, size: int) -> bytes:
        (page_number,) = _PAGE_NUMBER.unpack(pointer)
        return self._read_page(page_number, _OVERFLOW, _PAGE_HEADER.size + size)[
            _PAGE_HEADER.size :
        ]

    def _read_page(self, page_number: int, page_type: int, size: int) -> bytes:
        offset = page_number * self._page_size
        if offset + size > self.used_size or page_number in (self._free_pages or ()):
            raise CorruptDataError(
                self._path, f"it refers to page {page_number}, which is not in use"
            )
        page = self._read_bytes(offset, size)
        if _PAGE_HEADER.unpack_from(page)[:2] != (page_number, page_type):
            raise CorruptDataError(self._path, f"page {page_number} has an invalid header")
        return page

    def _read_meta_pages(self) -> list[tuple[int, ...]]:
        first = _META_PAGE.unpack(self._read_bytes(0, _META_PAGE.size))
        self._page_size: int = first[4]
        if self._page_size not in _PAGE_SIZES:
            raise CorruptDataError(self._path, f"its page size is {self._page_size}")
        return [first, _META_PAGE.unpack(self._read_bytes(self._page_size, _META_PAGE.size))]

    def _read_bytes(self, offset: int, size: int) -> bytes:
        if len(data := os.pread(self._descriptor, size, offset)) != size:
            raise CorruptDataError(self._path, f"it is truncated before byte {offset + size}")
        return data
