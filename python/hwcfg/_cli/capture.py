"""`hwcfg capture`."""

import argparse
import json
import sys
from pathlib import Path

from hwcfg._cli.render.terminal import plain
from hwcfg._report.capture import this_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="the JSON file to write; it holds no host name or serial"
    )


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise ValueError("capture needs Linux; elsewhere, save 'hwcfg report --json'")
    capture = this_machine()
    Path(args.file).write_text(json.dumps(capture, indent=1) + "\n", encoding="utf-8")
    print(f"Saved {len(capture['files'])} files in {plain(args.file)}.", file=sys.stderr)
    return 0
