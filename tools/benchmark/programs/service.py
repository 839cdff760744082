"""A long-lived process: runs words.py repeatedly for the number of seconds in its argument."""

import runpy
import sys
import time
from pathlib import Path

deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    runpy.run_path(str(Path(__file__).with_name("words.py")))
