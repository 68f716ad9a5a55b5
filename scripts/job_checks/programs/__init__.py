"""The programs that the cases run. None of them imports hwcfg."""

import importlib
import sys
from pathlib import Path

# A program creates this file in its working folder when its start-up is over.
STARTED = Path("started")
# This folder is beside the working folder, so that a case can mount a small file system on it.
CHECKPOINTS = Path("../checkpoints")
MIB = 1 << 20


def main() -> None:
    """Runs the command line `MODULE.FUNCTION [NUMBER...]`."""
    module, function = sys.argv[1].split(".")
    getattr(importlib.import_module(f"{__name__}.{module}"), function)(*map(int, sys.argv[2:]))
