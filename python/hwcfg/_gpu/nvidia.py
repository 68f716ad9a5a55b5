"""Which NVIDIA GPUs CUDA would show, and in what order: from NVML alone where that is certain."""

import os

from hwcfg import _core, _facts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu import Entry, Listing

MASK = "CUDA_VISIBLE_DEVICES"
NVML_NO_PERMISSION, NVML_NO_DRIVER, NVML_MISMATCH = 4, 9, 18


def visible(nvml: "Listing") -> "tuple[list[Entry], Listing | None]":
    """The GPUs in CUDA's order, and the driver's answer if it had to be asked."""
    mask = os.environ.get(MASK)
    answer = None
    if not hides_any_machine(mask) and not _nvml_suffices(nvml, mask):
        from hwcfg._gpu import driver

        answer = driver.ask(nvml)
    if answer is None or answer["failure"]:
        entries = _from_nvml(nvml, mask)
    else:
        entries = [_joined(entry, nvml["gpus"]) for entry in answer["gpus"]]
    return [with_host_memory(entry) for entry in entries], answer


def cards(nvml: "Listing") -> "list[Entry]":
    """The whole cards that answer."""
    return [entry for entry in nvml["gpus"] if not entry["error"] and not entry["mig"]]


def hides_any_machine(mask: str | None) -> bool:
    """Whether the mask's first item is neither a UUID nor a number that could be a GPU's."""
    if mask is None or _by_uuid(mask):
        return False
    return not _core.apply_gpu_mask(os.fsencode(mask), (None,) * 256, False)


def _by_uuid(mask: str | None) -> bool:
    return mask is not None and mask.startswith(("GPU-", "MIG-"))


def _by_bus() -> bool:
    return os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def _nvml_suffices(nvml: "Listing", mask: str | None) -> bool:
    if nvml["code"]:
        # Without its kernel module, or with the wrong one, CUDA would fail the same way.
        return nvml["code"] in (NVML_NO_DRIVER, NVML_MISMATCH)
    for entry in nvml["gpus"]:
        # CUDA skips a forbidden card. A lost one it may skip, or it may fail altogether.
        if entry["error"] not in (0, NVML_NO_PERMISSION) or entry["mig_mode"]:
            return False
    whole = cards(nvml)
    for card in whole:
        if not card["arch"] or not (card["unified_memory"] or card["total_bytes"]):
            return False
    if mask is not None and _by_uuid(mask):
        return mask.startswith("GPU-") and all(card["uuid"] for card in whole)
    return _by_bus() or len({(card["name"], card["arch"], card["device_id"]) for card in whole}) < 2


def _from_nvml(nvml: "Listing", mask: str | None) -> "list[Entry]":
    """Exact where NVML suffices, and otherwise what stands in for a driver that gave no answer."""
    entries = cards(nvml)
    if all(card["pci_bus_id"] for card in entries):
        entries.sort(key=lambda card: card["pci_bus_id"].zfill(16))
    if not _by_bus() and len({card["name"] for card in entries}) > 1:
        entries.sort(key=_likely_speed, reverse=True)
    slices = [entry for entry in nvml["gpus"] if entry["mig"]]
    if mask is not None:
        entries = slices if mask.startswith("MIG-") else entries
        uuids = tuple(entry["uuid"] for entry in entries)
        entries = [entries[i] for i in _core.apply_gpu_mask(os.fsencode(mask), uuids, False)]
    # Every driver exposes the first MIG slice, and most expose nothing beside it.
    for entry in entries:
        for part in slices:
            if part is entry or (entry["mig_mode"] and part["number"] == entry["number"]):
                return [part]
    return [entry for entry in entries if not entry["mig_mode"]]


def _likely_speed(card: "Entry") -> tuple[tuple[int, int], int]:
    return card["compute_capability"] or (0, 0), card["total_bytes"] or 0


def _joined(entry: "Entry", known: "list[Entry]") -> "Entry":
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


def with_host_memory(entry: "Entry") -> "Entry":
    # None with no total means that NVML has no memory to report and the driver did not say why.
    if entry["unified_memory"] or (entry["unified_memory"] is None and not entry["total_bytes"]):
        host = _facts.memory()
        sizes = {"total_bytes": host.total_bytes, "free_bytes": host.available_bytes}
        return {**entry, **sizes, "unified_memory": True}
    return entry
