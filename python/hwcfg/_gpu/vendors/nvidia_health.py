"""The health of NVIDIA's cards, and what a failed proof of CUDA means."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._base.stored import records_from
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem
from hwcfg._gpu.vendors.health import cards_under, refreshed, with_facts

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Vendor

# NVML's answers come from no file, so a capture keeps them in one of its own.
_CAPTURED = "hwcfg/nvidia_health"
# A module behind a switch says so by its fabric. On a board of four it is known by its name.
_MODULE_NAME = re.compile(r"SXM|HBM3| H[12]00$")
# These modules come eight to a cube mesh, with so many links each. Later boards join all to all.
_CUBE_MESH_LINKS = {"P100-SXM": 4, "V100-SXM": 6}
_CUBE_MESH_CARDS = 8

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


def _is_partial_mesh(cards: list[CardHealth]) -> bool:
    """Clouds hand out part of a cube mesh, and the links to the other cards then read as down."""
    name = next((card.name for card in cards if card.name), "")
    full = next((links for model, links in _CUBE_MESH_LINKS.items() if model in name), None)
    if full is None or len(cards) >= _CUBE_MESH_CARDS:
        return False
    most = max(card.active_links or 0 for card in cards)
    # Of any three cards two are joined, and four with all their links are a board of their own.
    return not ((len(cards) > 2 and most == 0) or (len(cards) == 4 and most == full))


def read(vendor: "Vendor", thorough: Collection[int] | None) -> list[CardHealth]:
    cards, switched = [], _core.has_nvswitch(None)
    for entry, card in cards_under(vendor.entries, vendor.visible):
        validate = card.index is not None and (thorough is None or card.index in thorough)
        facts = _core.nvml_health(entry["number"], validate)
        if facts and entry["mig_mode"]:
            # MIG turns the links off, and the processes may be on other slices.
            facts |= dict.fromkeys(("active_links", "linked_peers", "processes"))
        cards.append(with_facts(card, facts))
        if facts is None:
            break
        switched = switched or bool(facts["switch_links"])
    partial_mesh = not switched and _is_partial_mesh(cards)
    return [
        card._replace(
            behind_switch=switched,
            partial_mesh=partial_mesh,
            links_built_in=switched
            or card.fabric is not None
            or bool(_MODULE_NAME.search(card.name or "")),
        )
        for card in cards
    ]


def read_again(cards: list[CardHealth], *, nvml_works: bool) -> list[CardHealth]:
    return [
        refreshed(card, _core.nvml_health(card.number or 0, False) if nvml_works else None)
        for card in cards
    ]


def replay(root: object) -> list[CardHealth]:
    text = None if isinstance(root, bytes) else root.read(_CAPTURED.encode())  # type: ignore[attr-defined]
    try:
        return records_from(CardHealth, json.loads(text or "[]"))
    except (RecursionError, ValueError):
        raise ValueError(f'sysroot\'s "{_CAPTURED}" is not JSON') from None


def for_capture(cards: list[CardHealth]) -> dict[str, str]:
    return {_CAPTURED: json.dumps([card.to_dict() for card in cards])} if cards else {}
