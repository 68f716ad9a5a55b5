"""Checks hwcfg on a real NVIDIA GPU, offline. docs/performance.md describes the rows."""

import argparse
import compileall
import importlib
import os
import sys
from pathlib import Path

import hwcfg
from gpu_checks import _runner
from hwcfg import _core

# The most informative parts run first.
DEFAULT_PARTS = (
    *("detection", "health", "rates", "tests", "nccl", "watching"),
    *("inference", "planning", "copies"),
)


def main() -> int:
    limits = _runner.Limits()
    parser = argparse.ArgumentParser("gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a part, row or pattern; default: all but sweep")
    add("--list", action="store_true", help="list the rows without running them")
    default = Path(__file__).parents[2] / "build" / "gpu_check"
    add("--out", type=Path, default=default, metavar="FOLDER", help="default: build/gpu_check")
    add("--minutes", type=float, default=limits.whole / 60, help="time limit; default: %(default)g")
    add("--spent", type=float, default=0, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")

    all_checks = {
        f"{part}/{name}": check
        for part in (*DEFAULT_PARTS, "sweep")
        for name, check in importlib.import_module(f"gpu_checks.{part}").checks().items()
    }
    try:
        chosen = _runner.choose(all_checks, args.rows or (["*"] if args.list else DEFAULT_PARTS))
        if args.list:
            print(*chosen, sep="\n")
            return 0
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if "nvidia" not in _core.gpu_vendors():
        parser.exit(1, "This machine has no NVIDIA driver, so no row was run.\n")
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    compileall.compile_dir(hwcfg.__path__[0], quiet=1)  # as pip would, for the cold-start timings
    return _runner.run(chosen, args.out, limits._replace(whole=60 * args.minutes), args.spent)


if __name__ == "__main__":
    sys.exit(main())
