"""The records that the inspecting child process sends back to its parent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem
from hwcfg._machine.rdma import RdmaPort


class UnsupportedKernel(NamedTuple):
    """An installed kernel package, such as flash-attn, that a GPU model cannot run."""

    package: str
    card: str | None
    reason: str


class GpuInventory(NamedTuple):
    """What the checks need to know about the GPUs, beyond what the report contains.

    GPUs are identified by their `index`. The defaults describe a node with no GPU.

    Attributes:
        vendor: The name of the vendor whose GPUs torch would see.
        usable: The GPUs that torch can use.
        own: The GPUs that this rank is responsible for checking.
        identities: For each GPU in `own`, a string that is the same in every process that sees it.
        has_health: This vendor's cards are expected to report their health.
        driver_works: No problem has been found so far that stops all programs from using the GPUs.
        supports_ranks, supports_copies: See `Vendor`.
        mask_variable: The variable that selects the visible GPUs, such as CUDA_VISIBLE_DEVICES.
        mask: The concatenated values of all such variables that are set.
        problems: The reasons why GPUs are hidden or unusable.
        unsupported_kernels: The installed kernel packages that a usable GPU cannot run.
    """

    vendor: str | None = None
    usable: Sequence[int] = ()
    own: Sequence[int] = ()
    identities: Sequence[str] = ()
    has_health: bool = False
    driver_works: bool = False
    supports_ranks: bool = False
    supports_copies: bool = False
    mask_variable: str | None = None
    mask: str = ""
    problems: Sequence[Problem] = ()
    unsupported_kernels: Sequence[UnsupportedKernel] = ()


class HealthReading(NamedTuple):
    """The state and the error counters of the GPU cards and the RDMA ports."""

    cards: list[CardHealth]
    ports: list[RdmaPort]


class Inspection(NamedTuple):
    """Everything that the drivers report. `sections` are the report's GPU and software sections."""

    sections: dict[str, Any]
    gpus: GpuInventory
    health: HealthReading
