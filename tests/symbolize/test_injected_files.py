"""The files of `perf inject --jit`, in a recording that has no build-ids for them."""

import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import (
    count_by_image,
    count_by_symbol,
    read_rows,
    run_checked,
    sum_by_key,
)
from tests.support.machine import require_program
from tests.support.programs import capture_output

_SCRIPT = """function spin(count) {
  let sum = 0;
  for (let index = 0; index < count; index++) {
    sum = (sum + Math.sqrt(index)) % 1000;
  }
  return sum;
}
for (let round = 0; round < 100; round++) spin(100000);
"""


@pytest.fixture
def hottest_file(project):
    """Writes injected.data, and returns the file with the most samples."""
    Path("app.js").write_text(_SCRIPT)
    # With --buildid-mmap, which newer versions default to, perf writes no table of build-ids.
    options = ["-N", "--no-bpf-event", "--buildid-mmap", "-k", "mono", "-e", "cpu-clock:u"]
    command = [require_program("node"), "--perf-prof", "app.js"]
    capture_output("perf", "record", *options, "-o", "perf.data", "--", *command)
    capture_output("perf", "inject", "--jit", "-i", "perf.data", "-o", "injected.data")
    paths = re.findall(r"\((\S+/jitted-\S+)\)", run_perf_script("ip,dso"))
    return Path(Counter(paths).most_common(1)[0][0])


def run_perf_script(fields, *options):
    return capture_output("perf", "script", "-i", "injected.data", "-F", fields, *options)


def count_spin_samples(*arguments):
    return sum(count for name, count in count_by_symbol(*arguments).items() if "spin" in name)


def test_one_image_has_perfs_lines_and_each_compilations_code(hottest_file, project):
    # Perf takes a minute to find the lines of node itself.
    names = set(re.findall(r"app\.js.*/(jitted-\S+)\)", run_perf_script("ip,sym,dso")))
    lines = run_perf_script("ip,srcline", "--dsos", ",".join(names))
    expected = Counter(map(int, re.findall(r"\n +\S*app\.js:(\d+)", lines)))
    injected_count = run_perf_script("ip,dso").count("/jitted-")
    spin_count = len(re.findall(r"spin \S+app\.js", run_perf_script("ip,sym")))
    assert expected[4]
    run_checked("opstore", "import", "injected.data", "--name", "s")
    assert count_by_image("injected.data")["[jit]"] == injected_count
    for path in [*project.glob("jit*"), project / "app.js"]:
        path.unlink()
    run_checked("opstore", "verify", "s")

    rows = [row for row in read_rows("opannotate", "s", "--lines") if "app.js" in row["file"]]
    assert sum_by_key(rows, "line") == expected
    assert [row["samples"] for row in read_rows("opannotate", "s") if "spin" in row["symbol"]] == [
        spin_count
    ]
    result = run_checked("opannotate", "s", "--source")
    assert "Math.sqrt(index)" in result.out
    assert "changed" not in result.out + result.err
    rows = read_rows("opannotate", "s", "--assembly", "--source", "-i", "spin*")
    assert sum(row["samples"] for row in rows) == spin_count
    assert sum(row["samples"] for row in rows if row["line"] == 4) == expected[4]
    assert any("sqrtsd" in row["instruction"] or "fsqrt" in row["instruction"] for row in rows)


def test_a_file_that_was_rewritten_later_is_used_only_through_a_copy(hottest_file, project):
    spin_count = count_spin_samples("injected.data")
    (project / "copies").mkdir()
    shutil.copy(hottest_file, "copies")
    time.sleep(0.05)  # File times have the resolution of a timer tick.
    status = hottest_file.stat()
    hottest_file.write_bytes(hottest_file.read_bytes().replace(b"spin", b"fake"))
    os.utime(hottest_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_checked("opstore", "import", "injected.data", "--name", "s")
    assert set(count_by_symbol("s", f"image:{hottest_file}")) == {"[unknown]"}
    hottest_file.unlink()
    run_checked("opstore", "symbolize", "s", "--debug-dir", "copies")
    assert count_spin_samples("s") == spin_count
