"""Reports a load's progress to the caller's function, or else as a bar on the terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hwcfg._base.printable import escaped
from hwcfg.device import _settings

if TYPE_CHECKING:
    from rich.progress import Progress

Callback = Callable[[int, int], object]
_QUIET_SECONDS = 1.0  # A shorter load shows no bar.
_LABEL_COLUMNS = 32


def check_callback(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function or None, not {type(progress).__name__}")


def _new_display(label: str, total: int) -> "Progress":
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    shown = label if len(label) <= _LABEL_COLUMNS else f"...{label[3 - _LABEL_COLUMNS :]}"
    display.add_task(escaped(shown), total=total)
    return display


class _Bar:
    """Appears once a load has taken a while, and is erased when every byte has been read."""

    def __init__(self, label: str) -> None:
        self._label, self._due = label, time.monotonic() + _QUIET_SECONDS
        self._display: Progress | None = None

    def __call__(self, done: int, total: int) -> None:
        if done >= total:
            self.close()
        elif time.monotonic() >= self._due:
            if self._display is None:
                self._display = _new_display(self._label, total)
                self._display.start()
            self._display.update(self._display.task_ids[0], completed=done, refresh=True)

    def close(self) -> None:
        display, self._display, self._due = self._display, None, float("inf")
        if display is not None:
            display.stop()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # Standard error is absent, closed or not a real stream.
        return False


@contextlib.contextmanager
def callback_or_bar(progress: Callback | None, label: str) -> Iterator[Callback]:
    """Yields the function to call with the bytes done and the total bytes."""
    if progress is not None:
        yield progress
    elif _is_terminal() and _settings.is_first_rank():
        with contextlib.closing(_Bar(label)) as bar:
            yield bar
    else:
        yield lambda done, total: None
