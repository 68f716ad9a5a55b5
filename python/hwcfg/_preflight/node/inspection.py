"""What `hwcfg check` asks of the drivers. These run in a child, so they import little."""

import zlib
from typing import Any

from hwcfg._gpu import diagnosis, summary
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import Survey, vendor_named
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rdma import rdma_ports
from hwcfg._report import health
from hwcfg._runtime.launch import gpu_for


def own_gpus(rank: Rank, survey: Survey, expect_gpus: int) -> tuple[Gpu, ...]:
    """The GPUs that this rank answers for. No two ranks take one, unless the job would share it."""
    gpus, local_ranks = survey.usable or survey.gpus, rank.local_world_size
    # A scheduler's single task on a node starts the node's workers itself.
    whole_node = local_ranks == 1 and rank.launcher not in ("torchrun", "lightning")
    if not gpus or whole_node or rank.world_size == 1:
        return survey.gpus
    if local_ranks and rank.local_rank is not None and local_ranks < min(expect_gpus, len(gpus)):
        return gpus[rank.local_rank :: local_ranks]
    return (gpu_for(rank, gpus),)


def _identity(gpu: dict[str, Any]) -> str:
    """MIG slices and AMD's partitions share an address. A digest keeps the UUID out of results."""
    facts = [gpu.get(key) for key in ("uuid", "pci_bus_id", "number")]
    return f"{zlib.crc32(repr(facts).encode()):08x}"


def inspect(expect_gpus: int) -> dict[str, Any]:
    """The report's sections about GPUs and ports, and the fields of a `snapshot.Gpus`."""
    survey = Survey()
    vendor = survey.vendor
    own = [gpu.index for gpu in own_gpus(this_rank(len(survey.gpus)), survey, expect_gpus)]
    return {
        "sections": {
            **summary.sections(survey),
            "health": health.section(vendor.read_health(own) if vendor else [], rdma_ports()),
            "software": health.software(),
        },
        "gpus": {
            "vendor": vendor and vendor.name,
            "usable": [gpu.index for gpu in survey.usable],
            "own": own,
            "identities": [_identity(vendor.visible[index]) for index in own] if vendor else [],
            "has_health": bool(vendor and vendor.has_health),
            "driver_works": bool(vendor and not vendor.driver_obstacle()),
            "supports_ranks": bool(vendor and vendor.supports_ranks),
            "supports_copies": bool(vendor and vendor.supports_copies),
            "mask_variable": next(iter(vendor.mask_variables), None) if vendor else None,
            "mask": "".join(vendor.masks().values()) if vendor else "",
            "problems": [problem.to_dict() for problem in diagnosis.problems(survey)],
            "kernels": [
                {"package": package, "card": gpu.name or gpu.arch, "reason": reason}
                for gpu in survey.usable
                for package, reason in summary.unusable_kernels(gpu).items()
            ],
        },
    }


def inspect_again(vendor: str, cards: list[dict[str, Any]]) -> dict[str, Any]:
    """A later `health` section, for these cards."""
    earlier = [CardHealth(**card) for card in cards]
    later = vendor_named(vendor).read_health_again(earlier) if earlier else []
    return health.section(later, rdma_ports())
