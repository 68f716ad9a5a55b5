"""`hwcfg run` runs a job, or attaches to one, and says why it died or crawled.

Importing argparse takes longer than all the rest of a job's start. So this module imports next to
nothing, and `parse_plain` reads the usual command lines without it.
"""

from __future__ import annotations

import sys

from hwcfg import _core
from hwcfg._watch import supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

EXAMPLES = (
    (
        "hwcfg run -- torchrun --nproc-per-node 8 train.py",
        "Run a job as usual, and hear of it when something goes wrong.",
    ),
    (
        "hwcfg run --out job.hwrun -- python train.py",
        "Keep the record, to read with 'hwcfg explain' during or after the run.",
    ),
    ("hwcfg run --pid 4242", "Watch a job that is already running, with a live view."),
)
_MAX_PID_DIGITS = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    import argparse

    parser.usage = "%(prog)s [-h] [--out FILE] (-- COMMAND [ARGUMENT ...] | --pid PID)"
    parser.epilog = (
        "The exit status is the command's own, or 127 if it was not found and 126 if it could not "
        "be executed."
    )
    job = parser.add_argument_group("the job")
    job.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="the program to run, and its arguments",
    )
    job.add_argument("--pid", help="watch this running process and its descendants instead")
    output = parser.add_argument_group("output")
    output.add_argument(
        "--out",
        metavar="FILE",
        help="the record's file, or a folder for it (default: a new file in the working folder, "
        "which is removed after a clean run with no finding)",
    )


def parse_plain(arguments: list[str]) -> tuple[list[str], str | None] | None:
    """Returns the command and FILE of `[--out FILE] [--] COMMAND...`, or None for anything else."""
    out, rest = None, arguments
    if len(arguments) > 1 and arguments[0] == "--out":
        out, rest = arguments[1], arguments[2:]
    elif arguments and arguments[0].startswith("--out="):
        out, rest = arguments[0].removeprefix("--out="), arguments[1:]
    command = _without_separator(rest)
    if not command or (rest[0] != "--" and rest[0].startswith("-")):
        return None
    if out is not None and (not out or out.startswith("-")):
        return None
    return command, out


def _without_separator(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def run(args: argparse.Namespace) -> int:
    command = _without_separator(args.command)
    if args.out == "":
        raise ValueError("--out needs the name of a file or a folder")
    if args.pid is None:
        if not command:
            raise ValueError("give a command, as in 'hwcfg run -- python train.py', or --pid")
        return run_command(command, args.out)
    if command:
        raise ValueError("give either a command to run or --pid, not both")
    return _attach(_parse_pid(args.pid), args.out)


def run_command(command: list[str], out: str | None) -> int:
    # A job can be killed before its watcher is ready, so the kernel's counters are noted first.
    sampler = _core.new_sampler()

    def watch(job_pid: int, supervisor_pid: int, events_fd: int) -> None:
        from hwcfg._watch import watcher

        watcher.watch_job(sampler, job_pid, supervisor_pid, events_fd, out=out)

    return supervisor.run_job(command, watch)


def _parse_pid(text: str) -> int:
    is_number = text.isascii() and text.isdigit() and len(text) <= _MAX_PID_DIGITS
    if not is_number or int(text) == 0:
        raise ValueError(f"--pid must be a process id, which is a positive number, not '{text}'")
    return int(text)


def _attach(pid: int, out: str | None) -> int:
    if sys.platform != "linux":
        raise ValueError("--pid needs Linux, since a job can be watched only there")
    from hwcfg._cli import attach

    return attach.run(pid, out)
