"""Reads the health of NVIDIA's cards, and interprets the CUDA test that `hwcfg check` runs."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._base.stored import records_from
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem
from hwcfg._gpu.vendors.health import physical_cards, with_new_readings, with_readings

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import Vendor

# NVML's readings do not come from files, so a capture stores them at this made-up path.
_CAPTURE_PATH = "hwcfg/nvidia_health"
# An SXM module behind an NVSwitch is recognised by its fabric state. On a four-GPU board, which has
# no switch, only its name identifies it.
_SXM_MODULE_NAME = re.compile(r"SXM|HBM3| H[12]00$")
# These models are wired in a cube mesh of eight cards, with this many links on each card. Later
# boards link every card to every other.
_CUBE_MESH_LINKS = {"P100-SXM": 4, "V100-SXM": 6}
_CUBE_MESH_CARDS = 8

_CHECK_XID_REMEDY = "look for Xid errors in the kernel's log, and reset the GPU or drain the node"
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
    None: ("the card or its driver has failed", _CHECK_XID_REMEDY),
}


def proof_problem(answer: dict[str, Any]) -> Problem | None:
    """The problem shown by a result of `_core.cuda_prove`, or None if the GPU passed."""
    call = answer["failed_call"]
    if call is None and answer["intact"]:
        return None
    if call is None:
        message = "what was read back from its memory is not what was written"
        return Problem(id="corrupt", message=message, remedy=_CHECK_XID_REMEDY)
    if call == "cuInit" and not answer["card_fault"]:
        from hwcfg._gpu.vendors import nvidia_problems

        return nvidia_problems.cuda_driver_problem(answer)
    if answer["fault"] == "no-library":
        message = f"the CUDA driver has no {call}"
        return Problem(id="no-call", message=message, remedy="update the driver")
    if call == "cuDeviceGet":
        # When CUDA skips a card, the later indexes shift down. So the index that fails is the last
        # one, whichever card is broken.
        message = "CUDA lists fewer GPUs than NVML does, so this or an earlier card has failed"
        return Problem(id="not-listed", message=message, remedy=_CHECK_XID_REMEDY)
    cause, remedy = _CARD_FAULTS[answer["card_fault"]]
    message = f"{call} failed with CUDA error {answer['code']}: {cause}"
    return Problem(id=answer["card_fault"] or "other", message=message, remedy=remedy)


def _is_partial_mesh(cards: list[CardHealth]) -> bool:
    """Whether the cards seem to be part of a cube mesh, as clouds often rent out.

    The links to the mesh's other cards are then reported as down.
    """
    name = next((card.name for card in cards if card.name), "")
    links_per_card = next(
        (links for model, links in _CUBE_MESH_LINKS.items() if model in name), None
    )
    if links_per_card is None or len(cards) >= _CUBE_MESH_CARDS:
        return False
    most_links_up = max(card.active_links or 0 for card in cards)
    if len(cards) == 4 and most_links_up == links_per_card:
        return False  # a complete four-GPU board
    # In a cube mesh, at least two of any three cards are linked, so no link at all is a real fault.
    return len(cards) <= 2 or most_links_up > 0


def read(vendor: "Vendor", thorough: Collection[int] | None) -> list[CardHealth]:
    cards, has_nvswitch = [], _core.has_nvswitch(None)
    for entry, card in physical_cards(vendor.entries, vendor.visible):
        validate = card.index is not None and (thorough is None or card.index in thorough)
        readings = _core.nvml_health(entry["number"], validate)
        if readings and entry["mig_mode"]:
            # MIG turns the links off, and the processes may be on other slices.
            readings |= dict.fromkeys(("active_links", "linked_peers", "processes"))
        cards.append(with_readings(card, readings))
        if readings is None:  # the driver hangs, so the other cards would time out too
            break
        has_nvswitch = has_nvswitch or bool(readings["switch_links"])
    partial_mesh = not has_nvswitch and _is_partial_mesh(cards)
    return [
        card._replace(
            behind_switch=has_nvswitch,
            partial_mesh=partial_mesh,
            links_built_in=has_nvswitch
            or card.fabric is not None
            or bool(_SXM_MODULE_NAME.search(card.name or "")),
        )
        for card in cards
    ]


def read_again(cards: list[CardHealth], *, nvml_works: bool) -> list[CardHealth]:
    return [
        with_new_readings(card, _core.nvml_health(card.number or 0, False) if nvml_works else None)
        for card in cards
    ]


def replay(root: object) -> list[CardHealth]:
    text = None if isinstance(root, bytes) else root.read(_CAPTURE_PATH.encode())  # type: ignore[attr-defined]
    try:
        return records_from(CardHealth, json.loads(text or "[]"))
    except (RecursionError, ValueError):
        raise ValueError(f'sysroot\'s "{_CAPTURE_PATH}" is not JSON') from None


def for_capture(cards: list[CardHealth]) -> dict[str, str]:
    return {_CAPTURE_PATH: json.dumps([card._asdict() for card in cards])} if cards else {}
