"""`hwcfg compare`."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from hwcfg._cli.render.terminal import write_json
from hwcfg._preflight.comparison.files import compare_files

EXAMPLES: tuple[tuple[str, str], ...] = (
    ("hwcfg compare a.json b.json", "Show how two machines differ."),
    (
        """srun sh -c 'hwcfg report --json > "nodes/$(hostname).json"'""",
        "Save a report of each node in the folder nodes/, with one Slurm task per node.",
    ),
    ("hwcfg compare nodes", "Find the nodes in that folder that differ, are slow or have faults."),
    ("hwcfg compare nodes --json", "Print every difference, not only the most serious ones."),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs = parser.add_argument_group("what to compare")
    inputs.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="two or more files from 'hwcfg report --json', or a folder of them",
    )
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object")


def _expand_folders(arguments: list[str]) -> Iterator[str]:
    for argument in arguments:
        if os.path.isdir(argument):
            paths = Path(argument).iterdir()
            yield from sorted(str(path) for path in paths if path.suffix.lower() == ".json")
        else:
            yield argument


def run(args: argparse.Namespace) -> int:
    files = list(_expand_folders(args.reports))
    if len(files) < 2:
        raise ValueError(f"compare needs two or more reports, and got {len(files)}")
    result = compare_files(files)
    if args.json:
        write_json(result.to_json())
    else:
        from hwcfg._cli.render import preflight

        preflight.show_comparison(result)
    return 0 if result.ok else 1
