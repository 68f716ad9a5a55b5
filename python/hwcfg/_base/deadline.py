"""Stops waiting for a call that cannot be interrupted, such as one to a frozen server."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")
_POLL_SECONDS = 0.05


class DeadlinePassed(TimeoutError):
    """The call had not returned in time. It is still running on its own thread."""


def run_with_deadline(
    work: Callable[[], _Value], seconds: float, *, give_up: Callable[[], bool] = lambda: False
) -> _Value:
    """Calls `work` on a daemon thread, and returns its value or raises its exception.

    Args:
        work: The call that may hang.
        seconds: How long to wait for it.
        give_up: Asked every 50 ms. If it returns True, the wait ends early.

    Raises:
        DeadlinePassed: The time ran out, or `give_up` returned True.
        RuntimeError: The process is not allowed to start another thread.
    """
    values: list[_Value] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            values.append(work())
        except BaseException as error:
            errors.append(error)

    deadline = time.monotonic() + seconds
    thread = threading.Thread(target=attempt, name="hwcfg-deadline", daemon=True)
    thread.start()
    while thread.is_alive():
        remaining = deadline - time.monotonic()
        if remaining <= 0 or give_up():
            raise DeadlinePassed(f"no answer in {seconds:g} s")
        thread.join(min(remaining, _POLL_SECONDS))
    if errors:
        raise errors.pop()
    return values[0]
