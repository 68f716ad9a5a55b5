"""Each vendor's way to read its cards' health, and to prove that a card works."""

import json
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._base.stored import records_from
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem

if TYPE_CHECKING:
    from hwcfg._gpu.vendors import Entry, Vendor

# NVML's answers come from no file, so a capture keeps them in one of its own.
_CAPTURED = "hwcfg/nvidia_health"
# Hopper and later modules say so by their fabric; these are the names of the older ones.
_MODULE_NAMES = ("SXM", "HBM3")

# The vendors whose cards tell of their health.
WITH_HEALTH = ("nvidia", "amd")
# A function of a GPU's index for a child process, by vendor. `failure_of` reads its answer.
PROOFS = {"nvidia": "hwcfg._core:cuda_prove"}

_LOOK = "look for Xid errors in the kernel's log, and reset the GPU or drain the node"
_CARD_FAULTS = {
    "out-of-memory": (
        "the card's memory is full",
        "end the processes that nvidia-smi lists on it, or use another card",
    ),
    "unavailable": (
        "the card is busy or unavailable, as when it is in exclusive-process mode and another "
        "process holds it, or its compute mode is prohibited",
        "end that process, share the card through MPS, or run 'nvidia-smi -c DEFAULT'",
    ),
    "ecc": ("the card has an uncorrectable memory error", "reset the GPU, or drain the node"),
    "mps": (
        "the MPS server refuses this client",
        "restart nvidia-cuda-mps-control, and check CUDA_MPS_PIPE_DIRECTORY",
    ),
    None: ("the card or its driver has failed", _LOOK),
}


def failure_of(answer: dict[str, Any]) -> Problem | None:
    """What the answer of a proof says is wrong."""
    call = answer["failed_call"]
    if call is None:
        message = "what was read back from its memory is not what was written"
        return None if answer["intact"] else Problem(id="corrupt", message=message, remedy=_LOOK)
    if call == "cuInit" and not answer["card_fault"]:
        from hwcfg._gpu.vendors import nvidia_problems

        return nvidia_problems.of_cuda(answer)
    if answer["fault"] == "no-library":
        message = f"the CUDA driver has no {call}"
        return Problem(id="no-call", message=message, remedy="update the driver")
    if call == "cuDeviceGet":
        # The numbers after a card that CUDA skips move down, so the last is missed in its place.
        message = "CUDA lists fewer GPUs than NVML does, so this or an earlier card has failed"
        return Problem(id="not-listed", message=message, remedy=_LOOK)
    cause, remedy = _CARD_FAULTS[answer["card_fault"]]
    message = f"{call} failed with CUDA error {answer['code']}: {cause}"
    return Problem(id=answer["card_fault"] or "other", message=message, remedy=remedy)


def _cards(entries: "list[Entry]", visible: "list[Entry]") -> "Iterator[tuple[Entry, CardHealth]]":
    """The whole card under each visible GPU, then the hidden cards, with what the list says."""
    whole = [entry for entry in entries if not entry["fault"] and not entry["mig"]]
    shown = []
    for index, gpu in enumerate(visible):
        # An AMD card's partitions share its address, and only the first has the card's files.
        same = (card for card in whole if _is_on(gpu, card))
        if card := next(same, None):
            shown.append(card)
            sizes = gpu["total_bytes"], gpu["free_bytes"]
            unknown = gpu["unified_memory"] or None in sizes
            used = None if unknown else max(sizes[0] - sizes[1], 0)
            yield card, _identified(card)._replace(index=index, used_bytes=used)
    for card in whole:
        if not any(_is_on(card, other) for other in shown):
            shown.append(card)
            yield card, _identified(card)


def _is_on(gpu: "Entry", card: "Entry") -> bool:
    key = "pci_bus_id" if gpu["pci_bus_id"] else "number"
    return gpu[key] is not None and gpu[key] == card[key]


def _identified(card: "Entry") -> CardHealth:
    name = card["name"] or card["arch"]
    return CardHealth(number=card["number"], name=name, pci_bus_id=card["pci_bus_id"])


def _with(card: CardHealth, facts: dict[str, Any] | None) -> CardHealth:
    """`facts` is an answer of the C code, which is None where the driver gave none."""
    if facts is None:
        return card._replace(unresponsive=True)
    known = {name: value for name, value in facts.items() if value is not None}
    known.pop("switch_links", None)
    return card._replace(**known)


def _nvidia(vendor: "Vendor", thorough: Collection[int] | None) -> list[CardHealth]:
    cards, switched = [], _core.has_nvswitch(None)
    for entry, card in _cards(vendor.entries, vendor.visible):
        validate = card.index is not None and (thorough is None or card.index in thorough)
        facts = _core.nvml_health(entry["number"], validate)
        if facts and entry["mig_mode"]:
            # MIG turns the links off, and the processes may be on other slices.
            facts |= dict.fromkeys(("active_links", "linked_peers", "processes"))
        cards.append(_with(card, facts))
        if facts is None:
            break
        switched = switched or bool(facts["switch_links"])
    return [
        card._replace(
            behind_switch=switched,
            links_built_in=switched
            or card.fabric is not None
            or any(word in (card.name or "") for word in _MODULE_NAMES),
        )
        for card in cards
    ]


def _amd(entries: "list[Entry]", visible: "list[Entry]", root: object) -> list[CardHealth]:
    cards = []
    for entry, card in _cards(entries, visible):
        facts = {} if entry["number"] is None else _core.amd_health(root, entry["number"])
        # Only a card that is part of an xGMI hive counts its links.
        cards.append(_with(card, facts)._replace(links_built_in=True))
        if facts is None:
            break
    return cards


def read(vendor: "Vendor | None", thorough: Collection[int] | None = None) -> list[CardHealth]:
    """Every card that answers, hidden ones too. Slow tests run on the GPUs `thorough`, or all."""
    if vendor and vendor.name == "nvidia" and vendor.entries:
        return _nvidia(vendor, thorough)
    if vendor and vendor.name == "amd":
        return _amd(vendor.entries, vendor.visible, None)
    return []


def read_again(vendor_name: str, cards: list[CardHealth]) -> list[CardHealth]:
    """Those cards as they are now, in a process that has not listed them.

    Who occupies them stays as it was, because the caller has used them in between.
    """
    if vendor_name == "nvidia":
        from hwcfg._gpu.vendors.nvidia import ask_nvml

        if ask_nvml()["fault"]:
            return [_with(card, None) for card in cards]
    again = []
    for card in cards:
        number = -1 if card.number is None else card.number
        if vendor_name == "nvidia":
            facts = _core.nvml_health(number, False)
        else:
            facts = _core.amd_health(None, number)
        if facts:
            facts["processes"] = None
            if card.active_links is None:
                facts |= dict.fromkeys(("active_links", "linked_peers"))
        again.append(_with(card, facts))
    return again


def replay(root: object) -> list[CardHealth]:
    """The cards of a resolved sysroot. Raises ValueError if a capture's answers are not JSON."""
    if not isinstance(root, bytes) and (text := root.read(_CAPTURED.encode())):  # type: ignore[attr-defined]
        try:
            return records_from(CardHealth, json.loads(text))
        except (RecursionError, ValueError):
            raise ValueError(f'sysroot\'s "{_CAPTURED}" is not JSON') from None
    entries = [entry for entry in _core.amd_gpus(root)["gpus"] if not entry["fault"]]
    return _amd(entries, entries, root)


def for_capture(vendor: "Vendor | None") -> dict[str, str]:
    """The files that `replay` needs beside the machine's own."""
    cards = read(vendor) if vendor and vendor.name == "nvidia" else []
    return {_CAPTURED: json.dumps([card.to_dict() for card in cards])} if cards else {}
