"""The CUDA driver's own list of devices, fetched by a child process once per environment."""

import _thread
import os
import time

from hwcfg._base import child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Entry, Listing

# Each answer, and the time until which it holds.
_answers: "dict[object, tuple[Listing, float]]" = {}
_lock = _thread.allocate_lock()


def _after_fork() -> None:
    global _lock
    _lock = _thread.allocate_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def ask(nvml: "Listing") -> "Listing":
    """A listing. If the child gave none, "failure" says why, and "fault" who is to blame.

    A failure may pass, so it is remembered only for the length of one more deadline.
    """
    settings = sorted(
        setting
        for setting in os.environ.copy().items()
        if setting[0].startswith(("CUDA_", "LD_", child.TIMEOUT_VARIABLE))
    )
    # A new MIG layout or a lost card changes the answer too.
    key = (*settings, *((entry["uuid"], entry["fault"]) for entry in nvml["gpus"]))
    with _lock:
        if key not in _answers or _answers[key][1] < time.monotonic():
            listing = _fetch()
            lasts = child.deadline() if listing["fault"] else float("inf")
            _answers[key] = listing, time.monotonic() + lasts
        return _answers[key][0]


def _fetch() -> "Listing":
    try:
        listing: Listing = child.call("hwcfg._core:cuda_driver_gpus", site=False)
    except child.ChildError as error:
        fault = "not-asked" if isinstance(error, child.ChildNotStarted) else "no-answer"
        return {"fault": fault, "failure": str(error), "gpus": [], "cuda_version": None}
    for entry in listing["gpus"]:
        entry["compute_capability"] = tuple(entry["compute_capability"] or ()) or None
    return {**listing, "gpus": [] if listing["fault"] else listing["gpus"], "failure": None}


def joined(entry: "Entry", known: "list[Entry]") -> "Entry":
    """The driver's facts, and from NVML those that need a context: free memory above all."""
    facts = {name: value for name, value in entry.items() if value is not None}
    for other in known:
        if entry["uuid"] and other["uuid"]:
            same = entry["uuid"][4:] == other["uuid"][4:]
        else:
            same = entry["pci_bus_id"] and entry["pci_bus_id"] == other["pci_bus_id"]
        if same and other["mig_mode"]:  # an old driver, which names a slice after its card
            return {**entry, "mig": True, "uuid": None}
        if same:
            return other | facts | {"uuid": other["uuid"] or entry["uuid"], "mig": other["mig"]}
    return entry
