"""The `hwcfg` command.

Each subcommand is a module in this package that defines `add_arguments(parser)`, `run(args)`, and
`EXAMPLES`, the (command line, what it does) pairs that end its --help.
"""

from hwcfg._cli.entry import main

__all__ = ["main"]
