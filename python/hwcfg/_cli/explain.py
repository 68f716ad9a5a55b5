"""`hwcfg explain` says why a job died or crawled, from the records that `hwcfg run` kept."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from hwcfg._cli.render.terminal import write_json
from hwcfg._watch.explanation import Explanation
from hwcfg._watch.record import Record
from hwcfg._watch.saved_run import explain_saved, read_records

EXAMPLES: tuple[tuple[str, str], ...] = (
    ("hwcfg explain run.hwrun", "Say what went wrong in a job, which may still be running."),
    ("hwcfg explain run.hwrun --plot run.png", "Also plot its memory, CPUs and GPUs over time."),
    ("hwcfg explain records --json", "Explain a job from a folder with a record for each node."),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs = parser.add_argument_group("what to explain")
    inputs.add_argument(
        "records",
        nargs="+",
        metavar="FILE",
        help="a record from 'hwcfg run' (- for standard input), one for each node of a job, or a "
        "folder of them",
    )
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument(
        "--plot", metavar="FILE", help="plot the run over time in FILE (.png, .svg or .pdf)"
    )


def _prepare_plot(path: Path) -> Callable[[Sequence[Record], Explanation], None]:
    """Checks that a plot can be saved at `path`, and returns the function that will save it."""
    try:
        from hwcfg._cli.render import plot, run_plot
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib ({error}): pip install 'hwcfg[plot]'") from None
    plot.check_destination(path)
    return lambda records, explanation: run_plot.draw(records, explanation, path)


def run(args: argparse.Namespace) -> int:
    save_plot = None if args.plot is None else _prepare_plot(Path(args.plot))
    records = read_records(args.records)
    explanation = explain_saved(records)
    if args.json:
        write_json(explanation.to_json())
    else:
        from hwcfg._cli.render import explanation as render

        render.show(records, explanation)
    if save_plot:
        save_plot(records, explanation)
    return 0 if explanation.ok else 1
