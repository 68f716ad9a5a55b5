"""Gets the CUDA driver's own list of GPUs, in a child process because that initialises CUDA."""

import _thread
import os
import time

from hwcfg._base import child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import DriverListing, GpuEntry

# Each listing with the time.monotonic() at which it expires, keyed by all that could change it.
_cache: "dict[object, tuple[DriverListing, float]]" = {}
_lock = _thread.allocate_lock()


def _after_fork() -> None:
    global _lock
    _lock = _thread.allocate_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def list_gpus(nvml: "DriverListing") -> "DriverListing":
    """The CUDA driver's listing, cached for each combination of environment variables and cards.

    If the child process returned nothing, the listing's "failure" says why. Its "fault" is then
    "not-asked" if the child never started, and "no-answer" if it crashed or hung. A fault may be
    temporary, so a listing with one is cached only for HWCFG_GPU_TIMEOUT seconds.
    """
    settings = sorted(
        setting
        for setting in os.environ.copy().items()
        if setting[0].startswith(("CUDA_", "LD_", child.TIMEOUT_VARIABLE))
    )
    # A new MIG layout or a lost card changes the answer too.
    key = (*settings, *((entry["uuid"], entry["fault"]) for entry in nvml["gpus"]))
    with _lock:
        if key not in _cache or _cache[key][1] < time.monotonic():
            listing = _list_in_child()
            lifetime = child.deadline() if listing["fault"] else float("inf")
            _cache[key] = listing, time.monotonic() + lifetime
        return _cache[key][0]


def _list_in_child() -> "DriverListing":
    try:
        listing: DriverListing = child.call("hwcfg._core:cuda_driver_gpus", site=False)
    except child.ChildError as error:
        fault = "not-asked" if isinstance(error, child.ChildNotStarted) else "no-answer"
        return {"fault": fault, "failure": str(error), "gpus": [], "cuda_version": None}
    for entry in listing["gpus"]:
        entry["compute_capability"] = tuple(entry["compute_capability"] or ()) or None
    return {**listing, "gpus": [] if listing["fault"] else listing["gpus"], "failure": None}


def merge_with_nvml(entry: "GpuEntry", nvml_entries: "list[GpuEntry]") -> "GpuEntry":
    """Completes an entry of the CUDA driver with the values from NVML's entry for the same GPU.

    The CUDA driver needs a context to report some values, most importantly free memory.
    """
    known = {name: value for name, value in entry.items() if value is not None}
    for nvml_entry in nvml_entries:
        if entry["uuid"] and nvml_entry["uuid"]:
            same_gpu = entry["uuid"][4:] == nvml_entry["uuid"][4:]
        else:
            same_gpu = entry["pci_bus_id"] and entry["pci_bus_id"] == nvml_entry["pci_bus_id"]
        if same_gpu and nvml_entry["mig_mode"]:
            # An old driver reports a MIG slice under the UUID of its card.
            return {**entry, "mig": True, "uuid": None}
        if same_gpu:
            uuid = nvml_entry["uuid"] or entry["uuid"]
            return nvml_entry | known | {"uuid": uuid, "mig": nvml_entry["mig"]}
    return entry
