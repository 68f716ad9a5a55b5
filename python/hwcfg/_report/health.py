"""The report's `health` and `software` sections. `hwcfg check` runs this in a child."""

import os
from typing import Any

from hwcfg._base.lookup import value_at
from hwcfg._base.stored import records_from
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.software import find, installed_torch
from hwcfg._gpu.survey import VENDORS, Survey, vendor_named
from hwcfg._machine.pci import public_name
from hwcfg._machine.rdma import RdmaPort, rdma_ports

Section = dict[str, Any]


def section(cards: list[CardHealth], ports: list[RdmaPort]) -> Section:
    return {
        "gpus": [card.to_dict() for card in cards],
        "rdma_ports": [port.to_dict() for port in ports],
    }


def cards_of(report: Section) -> list[CardHealth]:
    """From a report of any age."""
    return records_from(CardHealth, value_at(report, "health", "gpus"))


def ports_of(report: Section) -> list[RdmaPort]:
    """From a report of any age."""
    return records_from(RdmaPort, value_at(report, "health", "rdma_ports"))


def _nccl_version() -> str | None:
    """That of the wheel which pip installs beside torch. Other builds link their own."""
    spec = find("torch")
    origin = (spec.origin if spec else None) or ""
    try:
        names = os.listdir(os.path.dirname(os.path.dirname(origin)))
    except OSError:
        return None
    wheels = (n for n in names if n.startswith("nvidia_nccl") and n.endswith(".dist-info"))
    versions = {name.removesuffix(".dist-info").partition("-")[2] for name in wheels}
    return " and ".join(sorted(versions)) or None


def software() -> Section:
    build = installed_torch()
    return {
        "torch": build and build.version,
        "torch_cuda": build and build.cuda,
        "torch_hip": build and build.hip,
        "nccl": _nccl_version() if build and build.cuda else None,
    }


def _public_ports(root: object) -> list[RdmaPort]:
    """An adapter can be named after its GUID, which a report must not hold."""
    return [port._replace(adapter=public_name(port.adapter or "")) for port in rdma_ports(root)]


def live(survey: Survey) -> Section:
    """Both sections."""
    cards = survey.vendor.read_health() if survey.vendor else []
    return {"health": section(cards, _public_ports(None)), "software": software()}


def replay(root: object) -> Section:
    """The `health` section of a resolved sysroot."""
    each = (vendor_named(name).replay_health(root) for name in VENDORS)
    return {"health": section(next(filter(None, each), []), _public_ports(root))}


def for_capture(survey: Survey) -> dict[str, str]:
    """The files that a capture needs beside those that `replay` reads from the machine."""
    return survey.vendor.health_for_capture() if survey.vendor else {}
