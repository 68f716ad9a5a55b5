"""The `hwcfg` command. Each subcommand is a module here with `add_arguments` and `run`."""

from hwcfg._cli.command import main

__all__ = ["main"]
