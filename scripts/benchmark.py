"""Prints hwcfg's speed beside other libraries': python scripts/benchmark.py [PART ...]"""

import sys

import bench
from bench.harness import print_table

if __name__ == "__main__":
    sys.exit(print_table(bench, sys.argv[1:]))
