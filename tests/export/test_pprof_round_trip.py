"""What a pprof profile says about its labels and sample types survives import and export."""

import gzip
from pathlib import Path

from opstore.proto.pprof import Profile
from tests.support.commands import read_rows, run_checked


def test_default_sample_type_and_numeric_labels_are_kept():
    strings = ["", "alloc_space", "inuse_space", "bytes", "size", "request", "work", "42"]
    profile = Profile(string_table=[text.encode() for text in strings], default_sample_type=2)
    profile.sample_type.add(type=1, unit=3)
    profile.sample_type.add(type=2, unit=3)
    profile.function.add(id=1, name=6)
    profile.location.add(id=1).line.add(function_id=1)
    sample = profile.sample.add(location_id=[1], value=[100, 60])
    sample.label.add(key=4, num=4096, num_unit=3)
    sample.label.add(key=5, str=7)
    Path("in.pb").write_bytes(profile.SerializeToString())
    run_checked("opstore", "import", "in.pb")
    assert {row["size"] for row in read_rows("optime", "label:size=4096", "--by", "size")} == {
        "4096"
    }

    run_checked("opstore", "export", "--to", "pprof", "-o", "out.pb.gz")
    exported = Profile.FromString(gzip.decompress(Path("out.pb.gz").read_bytes()))
    table = [text.decode() for text in exported.string_table]
    assert table[exported.default_sample_type] == "inuse_space"
    assert {
        (table[label.key], table[label.str], label.num, table[label.num_unit])
        for sample in exported.sample
        for label in sample.label
    } == {("size", "", 4096, "bytes"), ("request", "42", 0, "")}
