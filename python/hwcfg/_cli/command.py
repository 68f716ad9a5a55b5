"""Parses the command line, runs the chosen subcommand, and turns errors into exit statuses."""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from hwcfg._base.errors import DeviceError
from hwcfg._base.version import VERSION
from hwcfg._cli.render.terminal import plain, write

_COMMANDS = {
    "report": "describe and measure this machine (the default)",
    "check": "find what would break or slow a job, on one node or under torchrun",
    "compare": "show how saved reports differ and name the odd ones out",
    "plan": "choose training settings that fit a model and the machine",
    "specs": "print the host's and one GPU's specs",
    "capture": "save what detection reads, to replay with report --sysroot",
}
_GOOD, _FINDINGS, _WRONG_USE, _INTERRUPTED = 0, 1, 2, 130


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hwcfg",
        description="What hardware a training script may use, and how to use it.",
        epilog="'hwcfg COMMAND --help' lists a command's options. "
        "Exit status: 0 good, 1 findings, 2 wrong use.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hwcfg {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        # Only the chosen command is imported, so none pays for another's dependencies.
        if name == chosen:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _run(argv: list[str]) -> int:
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        argv = ["report", *argv]
    try:
        args = _parser(argv[0]).parse_args(argv)
    except SystemExit as stop:
        return _WRONG_USE if stop.code else _GOOD
    except BrokenPipeError:  # the help's; Python 3.10 passes it on
        return _GOOD
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        status: int = args.run(args)
    return status


def _show_warning(message: Warning | str, *_source: object, **_more: object) -> None:
    print(f"hwcfg: warning: {plain(str(message))}", file=sys.stderr)


def _fail(error: Exception, status: int) -> int:
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error)
    print(f"hwcfg: {plain(message)}", file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        write("")  # flushes what argparse printed
    except KeyboardInterrupt:
        return _INTERRUPTED
    except DeviceError as error:
        return _fail(error, _FINDINGS)
    except (OSError, ValueError) as error:
        return _fail(error, _WRONG_USE)
    return status
