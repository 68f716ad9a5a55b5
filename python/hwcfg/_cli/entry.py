"""Starts a job at once for a plain `hwcfg run`, and hands all else to the full parser."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        from hwcfg._cli import run

        if plain := run.parse_plain(arguments[1:]):
            return run.run_command(*plain)
    from hwcfg._cli import command

    return command.main(arguments)
