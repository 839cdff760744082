"""Edge cases of perf.data reading, on constructed recordings."""

import gzip
from pathlib import Path

import pytest
import zstandard

from tests.support import perfdata
from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_info,
    read_rows,
    run_checked,
    run_installed,
    sum_by_key,
)
from tests.support.elf import Binary
from tests.support.perfdata import (
    START,
    Event,
    Recording,
    build_binary_recording,
    build_process_recording,
)

SAMPLE_BYTES = 56


def import_bytes(data: bytes) -> str:
    Path("perf.data").write_bytes(data)
    return run_checked("opstore", "import", "perf.data", "--name", "s").err


def is_incomplete() -> bool:
    return read_info("s")["incomplete"] not in ("", "no", False, None)


class TestUnfinishedFiles:
    def test_complete_file_is_not_marked_incomplete(self):
        import_bytes(build_process_recording(50).encode_file())
        assert count_by_image() == {"/opt/app": 50}
        assert not is_incomplete()

    @pytest.mark.parametrize(
        ("removed_size", "expected_count"), [(0, 50), (1, 49), (52, 49), (SAMPLE_BYTES + 8, 48)]
    )
    def test_killed_perf_keeps_every_complete_record(self, removed_size, expected_count):
        data = build_process_recording(50).encode_file(killed=True)
        import_bytes(data[: len(data) - removed_size])
        assert count_by_image() == {"/opt/app": expected_count}
        assert is_incomplete()

    @pytest.mark.parametrize("encode", [Recording.encode_file, Recording.encode_pipe])
    def test_truncated_file_keeps_every_complete_record(self, encode):
        recording = build_process_recording(50)
        data = encode(recording)
        import_bytes(data[: data.index(recording.records[-10]) + 20])
        assert count_by_image() == {"/opt/app": 40}
        assert is_incomplete()

    def test_console_messages_after_a_pipe_are_not_samples(self):
        import_bytes(
            build_process_recording(50).encode_pipe() + b"[ perf record: Woken up 1 times ]\n"
        )
        assert count_by_image() == {"/opt/app": 50}
        assert is_incomplete()


class TestMapsOverTime:
    def test_sample_written_before_its_mmap_is_resolved(self):
        recording = Recording()
        recording.add_sample(10, 0x1010, time=START + 20, cpu=1)
        recording.add_sample(10, 0x1010, time=START + 5, cpu=1, count=2)
        recording.end_round()
        recording.add_mmap(10, 0x1000, 0x1000, "/opt/late", time=START + 10)
        recording.end_round()
        assert count_by_image(recording.write()) == {"/opt/late": 1, "[unknown]": 2}

    def test_library_mapped_at_a_reused_address_gets_only_later_samples(self):
        recording = Recording()
        recording.add_mmap(10, 0x1000, 0x1000, "/opt/first.so", time=START)
        recording.add_mmap(10, 0x1000, 0x1000, "/opt/second.so", time=START + 100)
        recording.add_sample(10, 0x1010, time=START + 150, count=2)
        recording.add_sample(10, 0x1010, time=START + 50, count=3, cpu=1)
        assert count_by_image(recording.write()) == {"/opt/first.so": 3, "/opt/second.so": 2}

    def test_map_split_by_another_keeps_its_offsets_on_both_sides(self, project):
        binary = Binary(project / "app", ["left", "covered", "right"]).write()
        recording = Recording()
        recording.map_binary(10, binary, 0x10000)
        recording.add_mmap(10, 0x10040, 0x40, "/opt/patch")
        for count, address in enumerate([0x1003F, 0x10040, 0x1007F, 0x10080], 1):
            recording.add_sample(10, address, count=count)
        assert sum_by_key(read_rows("opannotate", recording.write()), "image", "symbol") == {
            (str(binary.path), "left"): 1,
            ("/opt/patch", "[unknown]"): 5,
            (str(binary.path), "right"): 4,
        }

    def test_regions_without_a_file_have_fixed_names(self):
        recording = Recording()
        recording.map_kernel()
        recording.add_mmap(10, 0x1000, 0x1000, "//anon")
        recording.add_mmap(10, 0x7FFF00000000, 0x1000, "[vdso]")
        for count, address in enumerate([perfdata.KERNEL_TEXT + 8, 0x1000, 0x7FFF00000010, 8], 1):
            recording.add_sample(10, address, count=count)
        expected = {"[kernel]": 1, "[anon]": 2, "[vdso]": 3, "[unknown]": 4}
        assert count_by_image(recording.write()) == expected


class TestProcesses:
    def test_child_inherits_maps_and_name_but_not_later_maps(self):
        recording = build_process_recording(0)
        recording.add_fork(10, 11)
        recording.add_mmap(10, 0x10000, 0x10000, "/opt/later")
        recording.add_sample(11, 0x10010, count=3)
        table = read_rows("optime", recording.write(), "--by", "comm,image")
        assert sum_by_key(table, "comm", "image") == {("app", "/opt/app"): 3}

    def test_thread_sees_maps_made_after_it_started(self):
        recording = build_process_recording(0)
        recording.add_fork(10, 10, tid=11)
        recording.add_mmap(10, 0x10000, 0x10000, "/opt/later")
        recording.add_sample(10, 0x10010, tid=11)
        assert count_by_image(recording.write()) == {"/opt/later": 1}

    def test_exec_clears_the_maps(self):
        recording = build_process_recording(2)
        recording.add_exec(10, "other")
        recording.add_mmap(10, 0x50000, 0x1000, "/opt/other")
        recording.add_sample(10, 0x10010, count=3)
        assert count_by_image(recording.write()) == {"/opt/app": 2, "[unknown]": 3}

    def test_renaming_keeps_the_maps(self):
        recording = build_process_recording(2)
        recording.add_comm(10, "renamed")
        recording.add_sample(10, 0x10010, count=3)
        table = read_rows("optime", recording.write(), "image:/opt/app", "--by", "comm")
        assert sum_by_key(table, "comm") == {"app": 2, "renamed": 3}

    def test_reused_pid_has_its_new_parents_maps(self):
        recording = build_process_recording(2)
        recording.add_mmap(20, 0x50000, 0x1000, "/opt/parent")
        recording.add_exit(10)
        recording.add_fork(20, 10)
        recording.add_sample(10, 0x50010, count=3)
        recording.add_sample(10, 0x10010, count=4)
        assert count_by_image(recording.write()) == {
            "/opt/app": 2,
            "/opt/parent": 3,
            "[unknown]": 4,
        }

    def test_synthesised_fork_clears_nothing(self):
        recording = build_process_recording(2)
        recording.add_fork(1, 10, synthesised=True)
        recording.add_sample(10, 0x10010, count=3)
        assert count_by_image(recording.write()) == {"/opt/app": 5}


class TestContainers:
    @pytest.mark.parametrize("is_pipe", [False, True])
    @pytest.mark.parametrize("record_type", [perfdata.COMPRESSED, perfdata.COMPRESSED2])
    def test_records_may_span_compressed_records(self, record_type, is_pipe):
        recording = build_process_recording(200)
        recording.compress(record_type, chunk_size=333)
        assert count_by_image(recording.write(pipe=is_pipe)) == {"/opt/app": 200}

    @pytest.mark.parametrize("encode", [Recording.encode_file, Recording.encode_pipe])
    @pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress], ids=["gzip", "zstd"])
    def test_compressed_copy_reads_as_the_original(self, compress, encode):
        import_bytes(compress(encode(build_process_recording(50))))
        assert count_by_image() == {"/opt/app": 50}

    @pytest.mark.parametrize("encode", [Recording.encode_file, Recording.encode_pipe])
    def test_recording_is_read_from_stdin(self, encode):
        result = run_installed(
            "opstore", "import", "-", stdin=encode(build_process_recording(5000))
        )
        assert result.status == 0, result.err
        assert count_by_image() == {"/opt/app": 5000}


class TestEvents:
    @pytest.mark.parametrize("is_pipe", [False, True])
    def test_events_with_different_layouts_are_counted_separately(self, is_pipe):
        events = [
            Event("cpu-clock", fields=perfdata.PERIOD | perfdata.CALLCHAIN),
            Event("page-faults", config=2, fields=0, period=7),
            Event("sched:sched_switch", type=2, config=300, fields=perfdata.PERIOD | perfdata.RAW),
        ]
        recording = build_process_recording(0, events=events)
        for depth in range(5):
            recording.add_sample(10, 0x10010, event=0, period=100, callers=[0x10020] * depth)
            recording.add_sample(10, 0x10010, event=1, count=2)
            recording.add_sample(10, 0x10010, event=2, period=1, raw=bytes(4 + 8 * depth), count=3)
        table = read_rows("optime", recording.write(pipe=is_pipe))
        assert {row["event"]: (row["samples"], row["period"], row["percent"]) for row in table} == {
            "cpu-clock": (5, 500, 100),
            "page-faults": (10, 70, 100),
            "sched:sched_switch": (15, 15, 100),
        }

    @pytest.mark.parametrize("is_pipe", [False, True])
    def test_attributes_may_be_longer_than_any_known(self, is_pipe):
        recording = build_process_recording(5, events=[Event(attr_size=256)])
        assert count_by_image(recording.write(pipe=is_pipe)) == {"/opt/app": 5}

    def test_unknown_records_are_skipped_and_counted(self):
        recording = build_process_recording(5)
        recording.add_record(50, bytes(48))
        recording.add_record(120, bytes(16))
        recording.add_sample(10, 0x10010)
        import_bytes(recording.encode_file())
        assert count_by_image() == {"/opt/app": 6}
        assert int(read_info("s")["unknown_records"]) == 2

    def test_losses_are_counted_and_reported(self):
        recording = build_process_recording(5)
        recording.add_lost(30)
        recording.add_throttle()
        recording.add_lost(12)
        recording.add_sample(10, 0x10010)
        assert "lost" in import_bytes(recording.encode_file())
        assert (int(read_info("s")["lost"]), int(read_info("s")["throttled"])) == (42, 1)

    def test_percentages_and_order_follow_the_period(self, imported):
        recording = build_process_recording(10)
        recording.add_mmap(10, 0x50000, 0x1000, "/opt/rare")
        recording.add_sample(10, 0x50000, period=30_000)
        imported("s", recording.write())
        table = [(row["image"], row["samples"], row["percent"]) for row in read_rows("optime")]
        assert table == [("/opt/rare", 1, 75), ("/opt/app", 10, 25)]

    def test_periods_beyond_a_floats_precision_are_exact(self, imported):
        recording = build_process_recording(0)
        recording.add_sample(10, 0x10010, period=2**55 + 1, count=3)
        imported("s", recording.write())
        for report in (["optime"], ["optime", "--by", "tid"], ["opannotate"], ["opannotate", "-d"]):
            assert [row["period"] for row in read_rows(*report)] == [3 * (2**55 + 1)]


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("byte_order", ["<", ">"], ids=["little", "big"])
def test_word_size_and_byte_order_change_nothing(byte_order, bits, is_pipe, project):
    counts = {"alpha": 3, "beta": 5}
    binary = Binary(project / "app", list(counts), bits, byte_order).write()
    assert count_by_symbol(build_binary_recording(binary, counts).write(pipe=is_pipe)) == counts


class TestPayloadsThatLookLikeRecords:
    def test_records_inside_raw_data_are_ignored(self):
        events = [Event(fields=perfdata.PERIOD | perfdata.RAW)]
        embedded = Recording(events)
        embedded.add_sample(99, 0x999, count=3)
        recording = build_process_recording(0, events=events)
        recording.add_sample(10, 0x10010, raw=bytes(4) + b"".join(embedded.records), count=100)
        assert count_by_image(recording.write()) == {"/opt/app": 100}

    def test_period_that_resembles_a_header_is_not_split(self):
        header = perfdata.SAMPLE | perfdata.USER_MODE << 32 | (8 + SAMPLE_BYTES) << 48
        recording = build_process_recording(0)
        recording.add_sample(10, 0x10010, period=header, count=100)
        table = read_rows("optime", recording.write())
        assert [(row["samples"], row["period"]) for row in table] == [(100, 100 * header)]

    def test_records_inside_aux_data_are_ignored(self):
        recording = build_process_recording(5)
        recording.add_aux_data(b"".join(recording.records[-3:]))
        recording.add_sample(10, 0x10010)
        assert count_by_image(recording.write()) == {"/opt/app": 6}
