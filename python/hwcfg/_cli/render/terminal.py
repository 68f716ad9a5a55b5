"""Output helpers that all commands share."""

import json
import math
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"


def console() -> "Console":
    """Returns a Rich console that prints strings literally. Use rich.text.Text to style them."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def write(text: str) -> None:
    """Writes to standard output. A closed pipe neither stops the command nor changes its status."""
    if sys.stdout is None:  # Standard output was closed before the command started.
        return
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def write_json(value: object) -> None:
    write(json.dumps(value, indent=2) + "\n")


def bar(fraction: float, width: int) -> str:
    """Returns a bar of up to `width` characters. It is never empty for a fraction above zero."""
    eighths = max(round(min(fraction, 1.0) * width * 8), 1) if fraction > 0 else 0
    if not (getattr(sys.stdout, "encoding", None) or "").lower().startswith("utf"):
        return "#" * math.ceil(eighths / 8)
    return ("█" * (eighths // 8) + _PARTIAL_BLOCKS[eighths % 8]).rstrip()
