"""Builds the report's `health` and `software` sections. `hwcfg check` imports this in a child."""

import os
from typing import Any

from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.software import find_module, installed_torch
from hwcfg._gpu.survey import VENDORS, Survey, vendor_named
from hwcfg._machine.pci import public_name
from hwcfg._machine.rdma import RdmaPort, rdma_ports

Section = dict[str, Any]


def section(cards: list[CardHealth], ports: list[RdmaPort]) -> Section:
    """Returns the `health` section for these cards and ports."""
    return {
        "gpus": [card._asdict() for card in cards],
        "rdma_ports": [port._asdict() for port in ports],
    }


def _nccl_version() -> str | None:
    """Returns the version of the NCCL wheel that pip installs next to torch.

    Other builds of torch link their own NCCL, and the result is then None.
    """
    spec = find_module("torch")
    origin = (spec.origin if spec else None) or ""
    try:
        names = os.listdir(os.path.dirname(os.path.dirname(origin)))
    except OSError:
        return None
    wheels = (n for n in names if n.startswith("nvidia_nccl") and n.endswith(".dist-info"))
    versions = {name.removesuffix(".dist-info").partition("-")[2] for name in wheels}
    return " and ".join(sorted(versions)) or None


def software() -> Section:
    """Returns the `software` section: the versions of torch and of its GPU libraries."""
    build = installed_torch()
    return {
        "torch": build and build.version,
        "torch_cuda": build and build.cuda,
        "torch_hip": build and build.hip,
        "nccl": _nccl_version() if build and build.cuda else None,
    }


def _anonymized_ports(root: object) -> list[RdmaPort]:
    """Lists the RDMA ports. An adapter's name can contain its GUID, which a report must not."""
    return [port._replace(adapter=public_name(port.adapter or "")) for port in rdma_ports(root)]


def live(survey: Survey) -> Section:
    """Returns the `health` and `software` sections of this machine."""
    cards = survey.vendor.read_health() if survey.vendor else []
    return {"health": section(cards, _anonymized_ports(None)), "software": software()}


def replay(root: object) -> Section:
    """Returns the `health` section of a resolved sysroot."""
    cards_by_vendor = (vendor_named(name).replay_health(root) for name in VENDORS)
    return {"health": section(next(filter(None, cards_by_vendor), []), _anonymized_ports(root))}


def for_capture(survey: Survey) -> dict[str, str]:
    """Returns extra files for a capture, with health data that no file on the machine contains."""
    return survey.vendor.files_for_capture() if survey.vendor else {}
