"""`hwcfg report` describes and measures this machine, or describes a replayed one."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hwcfg._cli.render.terminal import bar, write_json
from hwcfg._measure import sweep
from hwcfg._measure.probes import Progress, no_progress
from hwcfg._report import collect
from hwcfg._report.verdict import verdict

EXAMPLES = (
    ("hwcfg report", "Describe this machine and measure it for about a second."),
    ("hwcfg report --json --fast > node.json", "Save a quick report for 'hwcfg compare'."),
    ("hwcfg report --plot sweep.png", "Plot memory bandwidth, latency and the roofline."),
    ("hwcfg report --sysroot machine.json", "Describe a machine saved with 'hwcfg capture'."),
)
_PROGRESS_WIDTH = 56


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument(
        "--plot", metavar="FILE", help="run --sweep and plot it in FILE (.png, .svg or .pdf)"
    )

    measuring = parser.add_argument_group("measuring (about 1 s by default)")
    measuring.add_argument(
        "--fast", action="store_true", help="use smaller buffers and fewer repeats"
    )
    measuring.add_argument("--skip-bench", action="store_true", help="measure nothing")
    measuring.add_argument(
        "--sweep",
        action="store_true",
        help="also measure across buffer sizes, thread counts and pairs of cores",
    )

    replaying = parser.add_argument_group("describing another machine (measures nothing)")
    replaying.add_argument(
        "--sysroot",
        metavar="PATH",
        help="a file from 'hwcfg capture' (- for standard input), or a folder with a copy of that "
        "machine's proc/ and sys/",
    )
    replaying.add_argument(
        "--cpuid-dump",
        metavar="FILE",
        help="the output of 'cpuid -r' on that machine (- for standard input)",
    )


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress]:
    """Yields a callback that shows a progress bar if standard error is a terminal.

    The bar is redrawn only between probes, because a background refresh thread would disturb them.
    """
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield no_progress
        return

    def draw(text: str) -> None:
        print(f"\r{text:{_PROGRESS_WIDTH}}\r", end="", file=sys.stderr, flush=True)

    try:
        yield lambda label, done: draw(f"[{bar(done, 16):16}] Measuring {label}")
    finally:
        draw("")


def _prepare_plot(path: Path) -> Callable[[dict[str, Any]], None]:
    """Checks that a plot can be saved at `path`, and returns the function that will save it."""
    try:
        from hwcfg._cli.render import plot
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib ({error}): pip install 'hwcfg[plot]'") from None
    plot.check_destination(path)
    return lambda data: plot.draw(data, path)


def _print_report(data: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        write_json(data)
    else:
        from hwcfg._cli.render import report

        report.show(data)


def run(args: argparse.Namespace) -> int:
    replaying = args.sysroot is not None or args.cpuid_dump is not None
    sweeping = args.sweep or args.plot is not None
    if sweeping and (replaying or args.skip_bench):
        raise ValueError(
            "--sweep and --plot measure this machine, so they cannot be combined with "
            "--skip-bench, --sysroot or --cpuid-dump"
        )
    save_plot = None if args.plot is None else _prepare_plot(Path(args.plot))
    if replaying:
        data = collect.replay(sysroot=args.sysroot, cpuid_dump=args.cpuid_dump)
    else:
        with _progress_bar() as progress:
            data = collect.live(fast=args.fast, skip_bench=args.skip_bench, progress=progress)
            if sweeping:
                data["sweep"] = sweep.run(data, fast=args.fast, progress=progress)
                data["interpretation"] = verdict(data)
    _print_report(data, as_json=args.json)
    if save_plot:
        save_plot(data)
    return 0
