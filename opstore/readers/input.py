"""An input to import: a file, a directory or stdin, decompressed transparently."""

import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any
lazy import gzip
lazy import shutil
lazy import tempfile

lazy import zstandard

from opstore.errors import FormatError, OpstoreError
from opstore.perf.buffers import ReadInto

_PEEK_BYTES = 1 << 16

type Progress = Callable[[int, int | None], None]
"""Called with the number of bytes read and the total size, or None if that is unknown."""


class _PrefixedStream(io.RawIOBase):
    """Reads `prefix`, which was already consumed from `stream`, and then `stream`."""

    def __init__(self, prefix: bytes, stream: Any) -> None:
        self._prefix, self._stream = prefix, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._prefix = self._prefix[: len(buffer)], self._prefix[len(buffer) :]
        with _translate_decompression_errors():
            data = data or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def _translate_decompression_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise FormatError(f"it cannot be decompressed: {error}") from error


class _StrictZstdReader(io.RawIOBase):
    """Raises `EOFError` on a truncated frame, which zstandard's reader treats as EOF."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._decompressor: Any = None
        self._output = memoryview(b"")
        self._input = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            if not (self._input or (compressed := self._source.read(1 << 18))):
                if self._decompressor:
                    raise EOFError("the stream ends inside a zstd frame")
                return 0
            self._input = self._input or memoryview(compressed)
            self._decompressor = self._decompressor or zstandard.ZstdDecompressor().decompressobj()
            # Small input chunks bound the output size of one call.
            chunk, self._input = self._input[:4096], self._input[4096:]
            self._output = memoryview(self._decompressor.decompress(chunk))
            if self._decompressor.eof:
                self._input = memoryview(self._decompressor.unused_data + self._input.tobytes())
                self._decompressor = None
        size = min(len(buffer), len(self._output))
        buffer[:size], self._output = self._output[:size], self._output[size:]
        return size


class Input(ExitStack):
    """Opens `path` (`-` is stdin). `prefix` is the first 64 KiB, which reads still return."""

    def __init__(self, path: str, progress: Progress | None = None) -> None:
        super().__init__()
        self.name = "stdin" if path == "-" else path
        self.directory = path if os.path.isdir(path) else None
        self.local_hostname = os.uname().nodename
        self._progress = progress
        self._bytes_read = 0
        if self.directory and not os.path.isfile(path := os.path.join(path, "data")):
            path = os.devnull
        self._path = path
        try:
            self._open_stream(path)
        except BaseException:
            self.close()
            raise

    def _open_stream(self, path: str) -> None:
        file = self.enter_context(open(0 if path == "-" else path, "rb", closefd=path != "-"))  # noqa: SIM115
        self.descriptor = file.fileno()
        file_stat = os.fstat(self.descriptor)
        is_regular = stat.S_ISREG(file_stat.st_mode)
        self.modified_at = file_stat.st_mtime_ns if is_regular else 0
        self.is_owner_trusted = is_regular and file_stat.st_uid in (0, os.geteuid())
        self._size = file_stat.st_size if is_regular else None
        self.stream: IO[bytes] = file
        self.prefix = self._peek_prefix()
        if self.prefix.startswith(b"\x1f\x8b"):
            self._replace_stream(gzip.GzipFile(fileobj=self.stream))
        elif self.prefix.startswith(b"\x28\xb5\x2f\xfd"):
            self._replace_stream(io.BufferedReader(_StrictZstdReader(self.stream)))

    def _replace_stream(self, decompressed: Any) -> None:
        self.stream, self._size = decompressed, None
        self.prefix = self._peek_prefix()

    def _peek_prefix(self) -> bytes:
        with _translate_decompression_errors():
            prefix = self.stream.read(_PEEK_BYTES)
        if self._size is None:
            self.stream = io.BufferedReader(_PrefixedStream(prefix, self.stream))
        else:
            self.stream.seek(0)
        return prefix

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at EOF, and report progress."""
        data = self.stream.read(size)
        self._report_progress(len(data))
        return data

    def read_all(self) -> bytes:
        """Return the rest of the input, and report progress."""
        return b"".join(iter(partial(self.read, 1 << 22), b""))

    def read_into(self, buffer: memoryview, file: Any = None) -> int:
        """Fill `buffer` from `file` (default: the input), and return the byte count."""
        return self._report_progress((file or self.stream).readinto(buffer))  # type: ignore[union-attr]

    def _report_progress(self, size: int) -> int:
        self._bytes_read += size
        if self._progress:
            self._progress(self._bytes_read, self._size)
        return size

    def ensure_seekable(self) -> tuple[IO[bytes], int]:
        """Return a seekable file and its size, copying a stream to a temporary file."""
        if self._size is None:
            temporary_file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self.stream, temporary_file, 1 << 20)
            self.stream, self._size = temporary_file, temporary_file.tell()
        return self.stream, self._size

    def iter_shards(self) -> Iterator[ReadInto]:
        """Yield a reader for each data.N beside the header of a `perf record --threads`."""
        directory = os.path.dirname(self._path) or "."
        names = [name for name in os.listdir(directory) if name.removeprefix("data.").isdecimal()]
        paths = [
            os.path.join(directory, name) for name in sorted(names) if name.startswith("data.")
        ]
        self._size = (self._size or 0) + sum(map(os.path.getsize, paths))
        for path in paths:
            with open(path, "rb") as file:
                yield partial(self.read_into, file=file)


@contextmanager
def open_input(path: str, progress: Progress | None = None) -> Iterator[Input]:
    """Open an input, and add `path` to the message of any `FormatError`."""
    try:
        with Input(path, progress) as source:
            yield source
    except FormatError as error:
        raise OpstoreError(f"cannot read {'stdin' if path == '-' else path}: {error}") from error
