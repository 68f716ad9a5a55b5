"""Each module is one part of the benchmark, and yields its results from `rows()`."""

import sys
from pathlib import Path

# The benchmarks reuse the tests' simulated libraries and synthetic machines.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
