"""Queries the GPU drivers for `hwcfg check`. This runs in a child process, so it imports little."""

import zlib
from typing import Any

from hwcfg._base.stored import records_from, to_json
from hwcfg._gpu import diagnosis, summary
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.survey import Survey, vendor_named
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rdma import rdma_ports
from hwcfg._preflight.node.records import GpuInventory, HealthReading, Inspection, UnsupportedKernel
from hwcfg._report import health
from hwcfg._runtime.launch import gpu_for


def _own_gpus(rank: Rank, survey: Survey, expect_gpus: int) -> tuple[Gpu, ...]:
    """Returns the GPUs that this rank checks. Two ranks get the same only if the job would too."""
    gpus, local_ranks = survey.usable or survey.gpus, rank.local_world_size
    # When a scheduler starts one task on a node, that task starts the node's workers itself.
    owns_whole_node = local_ranks == 1 and rank.launcher not in ("torchrun", "lightning")
    if not gpus or owns_whole_node or rank.world_size == 1:
        return survey.gpus
    if local_ranks and rank.local_rank is not None and local_ranks < min(expect_gpus, len(gpus)):
        return gpus[rank.local_rank :: local_ranks]
    return (gpu_for(rank, gpus),)


def _identity(gpu: dict[str, Any]) -> str:
    """Identifies a GPU across processes, as a hash that keeps its UUID out of the output.

    The PCI address is not enough, because MIG slices and AMD's partitions share one.
    """
    fields = [gpu.get(key) for key in ("uuid", "pci_bus_id", "number")]
    return f"{zlib.crc32(repr(fields).encode()):08x}"


def _inventory(survey: Survey, own: list[int]) -> GpuInventory:
    vendor, problems = survey.vendor, list(diagnosis.problems(survey))
    if not vendor:
        return GpuInventory(problems=problems)
    return GpuInventory(
        vendor=vendor.name,
        usable=[gpu.index for gpu in survey.usable],
        own=own,
        identities=[_identity(vendor.visible[index]) for index in own],
        has_health=vendor.has_health,
        driver_works=not vendor.driver_obstacle(),
        supports_ranks=vendor.supports_ranks,
        supports_copies=vendor.supports_copies,
        mask_variable=next(iter(vendor.mask_variables), None),
        mask="".join(vendor.masks().values()),
        problems=problems,
        unsupported_kernels=[
            UnsupportedKernel(package, gpu.name or gpu.arch, reason)
            for gpu in survey.usable
            for package, reason in summary.unusable_kernels(gpu).items()
        ],
    )


def inspect(expect_gpus: int) -> Any:
    """Returns this rank's `Inspection`, as JSON data."""
    survey = Survey()
    vendor = survey.vendor
    own = [gpu.index for gpu in _own_gpus(this_rank(len(survey.gpus)), survey, expect_gpus)]
    sections = summary.sections(survey) | {"software": health.software()}
    reading = HealthReading(vendor.read_health(own) if vendor else [], rdma_ports())
    return to_json(Inspection(sections, _inventory(survey, own), reading))


def inspect_again(vendor: str, cards: object) -> Any:
    """Returns a new `HealthReading` of the ports and of these cards. Both are JSON data."""
    earlier = records_from(CardHealth, cards)
    later = vendor_named(vendor).read_health_again(earlier) if earlier else []
    return to_json(HealthReading(later, rdma_ports()))
