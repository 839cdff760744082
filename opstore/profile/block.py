"""A block: immutable aggregated samples, with ids that are local to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from opstore.errors import FormatError
from opstore.model.context import Context
from opstore.model.image import Image
from opstore.model.metadata import Event
from opstore.model.record import Record
from opstore.model.symbols import SymbolColumns
from opstore.model.time_axis import NO_INTERVAL
from opstore.profile.arrays import GroupBy, Ints, Mask, narrow_dtype, pack_keys
from opstore.profile.timeline import Timeline, concatenate_timelines
from opstore.profile.tree import Tree, build_flat_tree, build_tree_from_kept_frames
lazy from opstore.profile.shared_frames import SharedFrames

# `_declare_column` returns a `field`, not a shared default value.
# ruff: noqa: RUF009

MAX_COUNT = 2**63 - 1


class SampleColumn(NamedTuple):
    """The declaration of one column of `SampleRows`."""

    dtype: type[np.integer[Any]]
    is_key: bool = True
    """Rows with equal keys are merged, and their other columns, the counts, are summed."""
    id_space: str = ""
    """The table of the block that the values index: `events`, `nodes`, `contexts`, or none."""
    limit: int = MAX_COUNT + 1
    """The exclusive upper bound of the values, for a column with no `id_space`."""


def _declare_column(column: SampleColumn) -> Any:
    return field(default_factory=lambda: np.empty(0, column.dtype), metadata={"column": column})


@dataclass(frozen=True)
class SampleRows:
    """Aggregated samples, as columns of equal length. An omitted key column is all zeros.

    `node` is the leaf of the stack, and `is_truncated` is 1 where its outer frames are missing.
    The fields are the only declaration of the columns; their order is the sort order.
    """

    event: Ints = _declare_column(SampleColumn(np.int32, id_space="events"))
    node: Ints = _declare_column(SampleColumn(np.int32, id_space="nodes"))
    context: Ints = _declare_column(SampleColumn(np.int32, id_space="contexts"))
    is_truncated: Ints = _declare_column(SampleColumn(np.int8, limit=2))
    samples: Ints = _declare_column(SampleColumn(np.int64, is_key=False))
    period: Ints = _declare_column(SampleColumn(np.int64, is_key=False))
    timeline: Timeline | None = None
    """When the samples were taken, if that is known and was asked for."""

    def __post_init__(self) -> None:
        for name in SAMPLE_KEY_COLUMNS:
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.zeros(len(self), SAMPLE_COLUMNS[name].dtype))

    def __len__(self) -> int:
        return len(self.samples)

    @classmethod
    def concatenate(cls, parts: Sequence[SampleRows], **id_maps: Sequence[Ints]) -> SampleRows:
        """Return the rows of all `parts`, in order and unmerged.

        A keyword names an id space, and gives for each part the new id of each old id.
        """
        columns = {}
        for name, column in SAMPLE_COLUMNS.items() if parts else ():
            arrays = [getattr(part, name) for part in parts]
            if column.id_space in id_maps:
                pairs = zip(id_maps[column.id_space], arrays, strict=True)
                arrays = [new_ids.take(old_ids) for new_ids, old_ids in pairs]
            # Counts keep a narrow dtype, which saves memory until they are summed.
            dtype = column.dtype if column.is_key else None
            columns[name] = np.concatenate(arrays, dtype=dtype, casting="unsafe")
        counts = [part.get_columns(SAMPLE_COUNT_COLUMNS) for part in parts]
        timeline = concatenate_timelines([part.timeline for part in parts], counts)
        return cls(**columns, timeline=timeline)

    def get_columns(self, names: Sequence[str] | None = None) -> dict[str, Ints]:
        """Return the columns with the given `names`, by default all of them."""
        return {name: getattr(self, name) for name in names or SAMPLE_COLUMNS}

    def narrow_dtypes(self) -> SampleRows:
        """Return the rows in the smallest dtypes. Arithmetic on them could overflow."""
        columns = {name: narrow_dtype(column) for name, column in self.get_columns().items()}
        timeline = None if self.timeline is None else self.timeline.map_columns(narrow_dtype)
        return SampleRows(**columns, timeline=timeline)

    def filter_rows(self, rows: Mask | Ints) -> SampleRows:
        """Return the rows that a mask or an array of distinct indexes selects."""
        columns = {name: column[rows] for name, column in self.get_columns().items()}
        if (timeline := self.timeline) is not None:
            new_rows = np.full(len(self), -1, np.int32)
            new_rows[rows] = np.arange(len(columns["samples"]))
            timeline = replace(timeline, row=new_rows.take(timeline.row))
            timeline = timeline.filter_entries(timeline.row >= 0)
        return SampleRows(**columns, timeline=timeline)

    def filter_intervals(self, is_selected: Mask) -> SampleRows:
        """Return the rows with the counts of the selected intervals, without those left empty.

        The last element of `is_selected` is for the counts that have no time.
        """
        if self.timeline is None:
            return self if is_selected[-1] else SampleRows()
        timeline = self.timeline.filter_entries(is_selected[self.timeline.interval])
        timeline, old_rows, counts = timeline.sum_rows(timeline.row)
        keys = {name: getattr(self, name).take(old_rows) for name in SAMPLE_KEY_COLUMNS}
        return SampleRows(**keys, **counts, timeline=timeline)

    def split_by_interval(self) -> tuple[SampleRows, Ints]:
        """Return a row for each timeline entry, and its interval."""
        if (timeline := self.timeline) is None:
            return self, np.full(len(self), NO_INTERVAL, np.int32)
        keys = {name: getattr(self, name).take(timeline.row) for name in SAMPLE_KEY_COLUMNS}
        counts = {name: column.astype(np.int64) for name, column in timeline.get_counts().items()}
        return SampleRows(**keys, **counts, timeline=None), timeline.interval.astype(np.int32)

    def renumber_ids(self, **id_maps: Ints) -> SampleRows:
        """Return the rows with new ids. A keyword names an id space, and maps old ids to new."""
        renumbered = {
            name: id_maps[column.id_space][getattr(self, name)]
            for name, column in SAMPLE_COLUMNS.items()
            if column.id_space in id_maps
        }
        return replace(self, **renumbered)

    def merge_duplicate_rows(self) -> SampleRows:
        """Return one row for each distinct key, sorted by `SAMPLE_KEY_COLUMNS`."""
        if not len(self):
            return self
        self.check_count_sums()
        keys, counts = map(self.get_columns, (SAMPLE_KEY_COLUMNS, SAMPLE_COUNT_COLUMNS))
        if self.timeline is None:
            return SampleRows(**GroupBy(*keys.values()).sum_columns(keys, counts), timeline=None)
        timeline, old_rows, sums = self.timeline.merge_rows(pack_keys(list(keys.values()))[0])
        keys = {name: column.take(old_rows) for name, column in keys.items()}
        return SampleRows(**keys, **sums, timeline=timeline)

    def check_count_sums(self) -> None:
        """Raise `FormatError` if the sum of a count column would overflow an int64."""
        for name, column in self.get_columns(SAMPLE_COUNT_COLUMNS).items():
            if column.sum(dtype=float) >= MAX_COUNT:
                raise FormatError(f"the counts in `{name}` add up to more than the limit of 2^63")


SAMPLE_COLUMNS: frozendict[str, SampleColumn] = frozendict(
    (declaration.name, declaration.metadata["column"])
    for declaration in fields(SampleRows)
    if declaration.metadata
)
SAMPLE_KEY_COLUMNS = tuple(name for name, column in SAMPLE_COLUMNS.items() if column.is_key)
SAMPLE_COUNT_COLUMNS = tuple(name for name in SAMPLE_COLUMNS if name not in SAMPLE_KEY_COLUMNS)


class SymbolIndex(Record):
    """The symbols that were sampled, and the one that each location lies in."""

    columns: SymbolColumns
    symbol_id_by_location: Ints


@dataclass(frozen=True)
class Block:
    """Aggregated samples with the tables that their ids index."""

    events: list[Event]
    sum_squared_periods: list[float]
    """For each event, the sum of its samples' squared periods, for error estimates."""
    images: list[Image]
    contexts: list[Context]
    location_image: Ints
    location_offset: Ints
    """Locations are distinct, and sorted by image and then offset."""
    tree: Tree
    rows: SampleRows
    arcs: SampleRows = field(default_factory=SampleRows)
    """Calls that came with no complete stack: each node is a callee beneath its caller."""
    symbol_index: SymbolIndex | None = None

    @property
    def symbols(self) -> SymbolIndex:
        """The symbol index. The block must have been symbolized."""
        assert self.symbol_index is not None, "blocks are symbolized before they are stored"
        return self.symbol_index

    def get_leaf_locations(self) -> Ints:
        """Return the sampled location of each row."""
        return self.tree.location[self.rows.node]

    def get_image_spans(self) -> list[slice]:
        """Return, for each image, the range of its locations."""
        bounds = np.searchsorted(self.location_image, np.arange(len(self.images) + 1)).tolist()
        return [slice(bounds[index], bounds[index + 1]) for index in range(len(self.images))]


class Stacks:
    """Concatenated frames, leaf first. With no `depths`, each sample has one frame.

    With `shared`, these are only the frames that it keeps.
    """

    __slots__ = ("depths", "image", "offset", "shared")

    def __init__(
        self,
        image: Ints,
        offset: Ints,
        depths: Ints | None = None,
        shared: SharedFrames | None = None,
    ) -> None:
        self.image, self.offset, self.depths, self.shared = image, offset, depths, shared


def build_block(
    events: list[Event],
    images: list[Image],
    contexts: list[Context],
    stacks: Stacks,
    rows: SampleRows,
    stack_ids: Ints | None = None,
) -> Block:
    """Count rows of samples, whose `node` is ignored. Row n has stack `stack_ids[n]`, or stack n."""
    if stacks.depths is not None and not stacks.shared:
        shared = SharedFrames([stacks.offset, stacks.image], stacks.depths)
        kept = shared.kept_frames
        stacks = Stacks(stacks.image[kept], stacks.offset[kept], shared.kept_depths, shared)
    locations = GroupBy(stacks.image, stacks.offset)
    nodes = locations.get_group_ids()
    if not stacks.shared:
        tree = build_flat_tree(len(locations))
    else:
        tree, nodes = build_tree_from_kept_frames(nodes, stacks.shared)
    if stack_ids is not None:
        nodes = nodes[stack_ids]
    used_image_ids, location_image = np.unique(
        stacks.image[locations.first_rows], return_inverse=True
    )
    squared_periods = np.square(rows.period, dtype=float) / np.maximum(rows.samples, 1)
    sum_squared_periods = (
        [squared_periods.sum()]
        if len(events) == 1
        else np.bincount(rows.event, squared_periods, len(events))
    )
    return Block(
        events,
        [float(value) for value in sum_squared_periods],
        [images[index] for index in used_image_ids.tolist()],
        contexts,
        location_image.astype(np.int32),
        stacks.offset[locations.first_rows].astype(np.int64),
        tree,
        replace(rows, node=nodes).merge_duplicate_rows(),
    )
