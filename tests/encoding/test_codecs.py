"""Round trips of the column and tree codecs, and their errors for invalid input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opstore.encoding.columns import Part, encode_part
from opstore.encoding.tree_codec import decode_tree, decode_zigzag, encode_tree, encode_zigzag
from opstore.errors import CorruptDataError, FormatError, translate_decode_errors
from opstore.profile.tree import build_tree_from_stacks, merge_trees

LOCATION_COUNT = 6
TEXTS = st.binary(max_size=20).map(
    lambda data: data.replace(b"\0", b"").decode(errors="surrogateescape")
)
NUMBERS = st.integers(0, 64).flatmap(lambda bits: st.lists(st.integers(0, 2**bits - 1)))
STACKS = st.lists(st.lists(st.integers(0, LOCATION_COUNT - 1), min_size=1, max_size=8), min_size=1)


def encode_stacks(stacks):
    frames, depths = np.concatenate(stacks, dtype=np.int32), np.array(list(map(len, stacks)))
    tree, nodes = build_tree_from_stacks(frames, depths)
    return encode_tree(tree, LOCATION_COUNT), nodes


def decode_tree_columns(columns):
    part = Part(encode_part(columns))
    return decode_tree(lambda name: np.asarray(part.decode_numbers(name)).astype(np.int64))


@given(NUMBERS, st.lists(TEXTS), st.dictionaries(TEXTS, st.integers()))
def test_columns_round_trip_at_both_compression_levels(numbers, texts, value):
    data = encode_part({"numbers": numbers}, {"texts": texts}, {"value": value})
    for part in (Part(data), Part(Part(data).recompress_frames())):
        assert part.decode_numbers("numbers").tolist() == numbers
        assert part.decode_texts("texts") == texts
        assert part.decode_json("value") == value


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_zigzag_round_trips(values):
    encoded = encode_zigzag(np.array(values, np.int64))
    assert encoded.tolist() == [2 * value if value >= 0 else -2 * value - 1 for value in values]
    assert decode_zigzag(encoded.view(np.int64)).tolist() == values


@given(STACKS)
def test_tree_round_trips(stacks):
    columns, nodes = encode_stacks(stacks)
    frames, depths = decode_tree_columns(columns).expand_paths(nodes)
    assert [stack.tolist() for stack in np.split(frames, np.cumsum(depths)[:-1])] == stacks


@given(STACKS, st.integers(0, 300), st.integers(1, 3), st.randoms(use_true_random=False))
def test_built_and_merged_trees_have_one_node_for_each_path(stacks, depth, chain_count, random):
    chains = [[(level * step) % 5 for level in range(depth)] for step in range(chain_count)]
    stacks = [stack + random.choice(chains) for stack in stacks]
    paths = {tuple(stack[start:]) for stack in stacks for start in range(len(stack))}
    tree, nodes = build_tree_from_stacks(np.concatenate(stacks), np.array(list(map(len, stacks))))
    merged, node_ids = merge_trees([tree, tree], [np.arange(LOCATION_COUNT)] * 2)
    for actual, leaves in ((tree, nodes), (merged, node_ids[1][nodes])):
        assert len(actual) == len(paths)
        keys = list(zip(actual.parent.tolist(), actual.location.tolist(), strict=True))
        assert keys == sorted(keys)
        frames, depths = actual.expand_paths(leaves)
        assert [stack.tolist() for stack in np.split(frames, np.cumsum(depths)[:-1])] == stacks


def test_invalid_tree_names_the_column_the_value_and_the_limit():
    columns, _ = encode_stacks([[1, 0], [2, 0]])
    with pytest.raises(FormatError, match="`choices` has value 7, outside the range 0 to 1"):
        decode_tree_columns(columns | {"choices": [0, 7]})


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(FormatError, CorruptDataError), (KeyError, KeyError), (ValueError, ValueError)],
)
def test_only_format_errors_are_reported_as_damage(raised, expected):
    with pytest.raises(expected), translate_decode_errors("s.opsnap"):
        raise raised("cause")
