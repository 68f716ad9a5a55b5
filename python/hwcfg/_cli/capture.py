"""`hwcfg capture` saves the files that detection reads, so that another machine can replay them."""

import argparse
import json
import sys
from pathlib import Path

from hwcfg._base.printable import escaped
from hwcfg._report.capture import this_machine

EXAMPLES = (
    ("hwcfg capture machine.json", "Save this machine's description. It must run Linux."),
    ("hwcfg report --sysroot machine.json", "Then show its report on any other machine."),
    ("hwcfg plan 7B --sysroot machine.json", "Or plan a training run for it."),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_argument_group("output")
    output.add_argument(
        "file",
        metavar="FILE",
        help="the JSON file to write; it contains no host name or serial number",
    )


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise ValueError(
            "capture needs Linux; on other systems, save the output of 'hwcfg report --json'"
        )
    capture = this_machine()
    Path(args.file).write_text(json.dumps(capture, indent=1) + "\n", encoding="utf-8")
    print(f"Saved {len(capture['files'])} files in {escaped(args.file)}.", file=sys.stderr)
    return 0
