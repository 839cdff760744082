"""Synthetic recordings with registers, stack dumps and branch records, and stack readers."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from opstore.readers.base import ReadOptions
from opstore.readers.input import open_input
from opstore.readers.perfdata.reader import PerfReader
from opstore.symbolize.symbolizer import Symbolizer
from tests.support import perfdata
from tests.support.binaries import list_functions, read_build_id
from tests.support.perfdata import CALLCHAIN, CONTEXT_KERNEL, CONTEXT_USER, PERIOD, Event, Recording
from tests.support.programs import capture_output

LOAD_BIAS, STACK_ADDRESS = 0x1000_0000, 0x7FFF_0000_0000
_BRANCH_STACK, _REGS_USER, _STACK_USER = 1 << 11, 1 << 12, 1 << 13
_USER_CALL_STACK = 1 | 1 << 11
_SIGRETURN = bytes.fromhex("48c7c00f0000000f05")  # mov $15, %rax; syscall
# The registers that perf samples, in the order of asm/perf_regs.h.
_X86_NAMES = ["ax", "bx", "cx", "dx", "si", "di", "bp", "sp", "pc", "flags", "cs", "ss"]
_REGISTERS = {
    "x86_64": (0xFF0FFF, [*_X86_NAMES, *(f"r{n}" for n in range(8, 16))]),
    "aarch64": (2**33 - 1, [*(f"x{n}" for n in range(31)), "sp", "pc"]),
}


class Frame(NamedTuple):
    """A symbolized stack frame."""

    image: str
    offset: int
    symbol: str


class Stack(NamedTuple):
    """A call stack, and whether it is truncated."""

    frames: tuple[Frame, ...]
    """Leaf first."""
    is_truncated: bool

    @property
    def names(self) -> list[str]:
        return [frame.symbol for frame in self.frames]


def read_stacks(path: Path) -> Counter[Stack]:
    """Return the sample count of each stack that opstore reads from `path`."""
    stack_counts, options = Counter(), ReadOptions()
    with open_input(str(path)) as source:
        reader = PerfReader(source, options)
        with closing(Symbolizer(reader.host, options.search_paths, None)) as symbolizer:
            reader.open_image_files = symbolizer.open_image_files
            for _, unsymbolized in reader.read_blocks():
                block = symbolizer.symbolize_block(unsymbolized)
                names, rows = block.symbols.columns.name, block.rows
                columns = (
                    block.location_image,
                    block.location_offset,
                    block.symbols.symbol_id_by_location,
                )
                frames = [
                    Frame(block.images[image].name, offset, names[symbol])
                    for image, offset, symbol in zip(
                        *(column.tolist() for column in columns), strict=True
                    )
                ]
                paths = []
                for parent, location in zip(block.tree.parent, block.tree.location, strict=True):
                    paths.append((frames[location], *(paths[parent] if parent >= 0 else ())))
                for node, is_truncated, samples in zip(
                    rows.node, rows.is_truncated, rows.samples, strict=True
                ):
                    stack_counts[Stack(paths[node], bool(is_truncated))] += int(samples)
    return stack_counts


def read_perf_stacks(path: Path) -> list[tuple[Frame, ...]]:
    """Return each sample's frames according to `perf script`, leaf first."""
    text = capture_output("perf", "script", "--no-inline", "-i", path, "-F", "ip,sym,dso")
    frame_pattern = re.compile(r"^\s+([0-9a-f]+) (.*) \((.*)\)$", re.MULTILINE)
    samples = (frame_pattern.findall(sample) for sample in text.split("\n\n"))
    return [
        tuple(Frame(image, int(address, 16), name) for address, name, image in frames)
        for frames in samples
        if frames
    ]


def _is_trampoline(image: str, offset: int) -> bool:
    if not Path(image).is_file():
        return False
    with Path(image).open("rb") as file:
        file.seek(offset)
        return file.read(len(_SIGRETURN)) == _SIGRETURN


def count_matching_stacks(path: Path) -> tuple[int, int]:
    """Return how many stacks perf unwinds to an entry point, and how many opstore matches."""

    stacks = read_stacks(path)
    callers = {frame[:2] for stack in stacks for frame in stack.frames[1:]}
    trampolines = {caller for caller in callers if _is_trampoline(*caller)}

    def normalize_frame(frame: Frame) -> object:
        # perf gives the kernel's run-time addresses, so there only the frames are counted.
        if not frame.image.startswith(("/", "[vdso")):
            return "kernel"
        # It also steps back from a signal's trampoline, which made no call.
        return frame.image, frame.offset - (frame[:2] in trampolines)

    def normalize_stack(frames: Sequence[Frame]) -> tuple:
        return tuple(map(normalize_frame, frames))

    entry_points = ("_start", "_dl_start_user", "clone3", "__clone3", "__clone", "__GI___clone3")
    expected = Counter(
        normalize_stack(frames)
        for frames in read_perf_stacks(path)
        if frames[-1].symbol in entry_points
    )
    actual = Counter()
    for stack, count in stacks.items():
        actual[normalize_stack(stack.frames)] += count * (not stack.is_truncated)
    return expected.total(), (expected & actual).total()


class UnwindRecording(Recording):
    """Process 10, running one binary. Its samples hold stack dumps, or with `lbr` branches."""

    def __init__(self, binary: Path, arch: str = "x86_64", lbr: bool = False) -> None:
        sample_fields = _BRANCH_STACK if lbr else _REGS_USER | _STACK_USER
        super().__init__([Event(fields=PERIOD | CALLCHAIN | sample_fields)])
        self._arch, self._lbr = arch, lbr
        self.function_addresses = {
            name: LOAD_BIAS + address for name, address, _ in list_functions(binary)
        }
        self.add_exec(10, "app")
        self.map_kernel()
        self.build_ids[str(binary)] = bytes.fromhex(read_build_id(binary)).ljust(20, b"\0")
        for fields in map(str.split, capture_output("readelf", "-lW", binary).splitlines()):
            if fields[:1] == ["LOAD"] and "E" in "".join(fields[6:-1]):
                offset, address, _, size = (int(field, 16) for field in fields[1:5])
                self.add_mmap(10, LOAD_BIAS + address, size, binary, offset)

    def add_stack_dump_sample(
        self,
        words: Sequence[int],
        kernel: Sequence[int] = (),
        filled: int | None = None,
        abi: int = 2,
        **registers: int,
    ) -> None:
        """Add a sample whose stack holds these words, of which the kernel copied `filled` bytes."""
        values = [
            ({"sp": STACK_ADDRESS} | registers).get(name, 0) for name in _REGISTERS[self._arch][1]
        ]
        trailing_words = [abi, *values] if abi else [0]
        size = 8 * len(words)
        trailing_words += [size, *words, size if filled is None else filled] if words else [0]
        chain = [CONTEXT_KERNEL, *kernel] if kernel else []
        self._add_sample(kernel[0] if kernel else registers["pc"], chain, trailing_words)

    def add_branch_sample(
        self, pc: int, calls: Sequence[tuple[int, int]], kernel: Sequence[int] = ()
    ) -> None:
        """Add a sample beneath these calls, each from and to, innermost first."""
        chain = [*([CONTEXT_KERNEL, *kernel] if kernel else []), CONTEXT_USER, pc, 0xBAD]
        trailing_words = [len(calls), *(word for call in calls for word in (*call, 0))]
        self._add_sample(kernel[0] if kernel else pc, chain, trailing_words)

    def _add_sample(self, address: int, chain: list[int], trailing_words: list[int]) -> None:
        words = [1000, len(chain), *chain, *trailing_words]
        body = self.pack(
            "QQIIQII", perfdata._FIRST_ID, address, 10, 10, self._advance_clock(None), 0, 0
        )
        mode = perfdata.KERNEL_MODE if chain[:1] == [CONTEXT_KERNEL] else perfdata.USER_MODE
        self.add_record(perfdata.SAMPLE, body + self.pack(f"{len(words)}Q", *words), mode)

    def _encode_attr(self, event: Event) -> bytes:
        attr = bytearray(super()._encode_attr(event))
        dumps = (0, _REGISTERS[self._arch][0], 8192)
        attr[72:92] = self.pack("QQI", *((_USER_CALL_STACK, 0, 0) if self._lbr else dumps))
        return bytes(attr)

    def _encode_features(self) -> dict[int, bytes]:
        return super()._encode_features() | {perfdata._ARCH: self._encode_string(self._arch)}
