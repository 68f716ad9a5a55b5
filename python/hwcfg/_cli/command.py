"""Parses the command line, runs the chosen subcommand, and turns errors into exit statuses."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from hwcfg._base.errors import DeviceError
from hwcfg._base.printable import escaped
from hwcfg._base.version import VERSION
from hwcfg._cli.help import ParserWithExamples
from hwcfg._cli.render.terminal import write

_COMMANDS = {
    "report": "describe and measure this machine (the default)",
    "check": "find what would break or slow a job, on one node or under torchrun",
    "compare": "show how saved reports differ, and which machines are outliers",
    "plan": "see whether a model fits, and choose settings to train it or to run it",
    "run": "run a job, and say why it died or crawled",
    "explain": "say why a job died or crawled, from the record that 'hwcfg run' kept",
    "specs": "print the specs of the host and one GPU",
    "capture": "save this machine's hardware description, to replay with report --sysroot",
}
EXAMPLES = (
    ("hwcfg", "Show this machine's hardware, what this process may use, and how fast it is."),
    ("hwcfg check --expect-gpus 8", "Check that this node is ready for a job on 8 GPUs."),
    ("hwcfg plan 7B --gpu H100 --gpu-count 8", "Plan the training of a 7B model on 8 H100s."),
    ("hwcfg compare a.json b.json", "Compare two reports saved with 'hwcfg report --json'."),
    ("hwcfg plan --help", "List one command's options and examples."),
)
_EXIT_OK, _EXIT_PROBLEMS_FOUND, _EXIT_USAGE_ERROR, _EXIT_INTERRUPTED = 0, 1, 2, 130


def build_parser(chosen_command: str) -> ParserWithExamples:
    """Builds a parser that lists every command, but knows the options of the chosen one only.

    Only that command's module is imported, so no command waits for another's dependencies to load.
    """
    parser = ParserWithExamples(
        prog="hwcfg",
        description="Shows what hardware a training script may use, and how to use it.",
        epilog="The exit status is 0 for success, 1 if problems were found, and 2 for a usage "
        "error.",
        allow_abbrev=False,
    )
    parser.examples = EXAMPLES
    parser.add_argument("--version", action="version", version=f"hwcfg {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        if name == chosen_command:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.examples = module.EXAMPLES
            command.set_defaults(run=module.run)
    return parser


def with_default_command(argv: list[str]) -> list[str]:
    """Inserts "report" if the arguments name no command."""
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        return ["report", *argv]
    return argv


def _parse_and_run(argv: list[str]) -> int:
    try:
        args = build_parser(argv[0]).parse_args(argv)
    except SystemExit as exit_request:
        return _EXIT_USAGE_ERROR if exit_request.code else _EXIT_OK
    except BrokenPipeError:  # Python 3.10's argparse raises this if --help goes to a closed pipe.
        return _EXIT_OK
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        status: int = args.run(args)
    return status


def _show_warning(message: Warning | str, *_args: object, **_kwargs: object) -> None:
    print(f"hwcfg: warning: {escaped(message)}", file=sys.stderr)


def _print_error(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error)
    print(f"hwcfg: {escaped(message)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _parse_and_run(with_default_command(list(sys.argv[1:] if argv is None else argv)))
        write("")  # This flushes what argparse printed.
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except DeviceError as error:
        _print_error(error)
        return _EXIT_PROBLEMS_FOUND
    except (OSError, ValueError) as error:
        _print_error(error)
        return _EXIT_USAGE_ERROR
    return status
