"""The CUDA driver's own list of devices, fetched by a child process once per environment."""

import os
import threading
from typing import Any

from hwcfg._base import child
from hwcfg._gpu import NO_LIBRARY

_answers: dict[object, dict[str, Any]] = {}
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def ask(nvml: dict[str, Any]) -> dict[str, Any]:
    """A listing, with "failure" saying why if the driver could not be asked."""
    settings = sorted(
        setting
        for setting in os.environ.copy().items()
        if setting[0].startswith(("CUDA_", "LD_", child.TIMEOUT_VARIABLE))
    )
    # A new MIG layout or a lost card changes the answer too.
    key = (*settings, *((entry["uuid"], entry["error"]) for entry in nvml["gpus"]))
    with _lock:
        if key not in _answers:
            _answers[key] = _fetch()
        return _answers[key]


def _fetch() -> dict[str, Any]:
    try:
        listing: dict[str, Any] = child.call("hwcfg._core:cuda_driver_gpus", site=False)
    except child.ChildError as error:
        return {"code": 0, "gpus": [], "failure": str(error)}
    if listing["code"] == NO_LIBRARY:
        return {**listing, "failure": "could not load the driver's library"}
    for entry in listing["gpus"]:
        entry["compute_capability"] = tuple(entry["compute_capability"] or ()) or None
    return {**listing, "gpus": [] if listing["code"] else listing["gpus"], "failure": None}
