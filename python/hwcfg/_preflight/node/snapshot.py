"""Collects everything that one rank knows about its node. Only child processes call the drivers."""

import socket
import time
from typing import Any, NamedTuple

from hwcfg._base import child
from hwcfg._base.stored import from_json, to_json
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem
from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import facts, host
from hwcfg._machine.host import CpuLocation
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rdma import RdmaPort
from hwcfg._machine.share import cpu_share
from hwcfg._preflight.node import surroundings
from hwcfg._preflight.node.records import GpuInventory, HealthReading, Inspection
from hwcfg._preflight.node.surroundings import Surroundings
from hwcfg._report import sections

_INSPECTION = "hwcfg._preflight.node.inspection"
# The survey in the child gets this fraction of the child's timeout. It therefore gives up before
# the child is killed, and can report which driver hangs.
_SURVEY_TIMEOUT_FRACTION = 0.75

# Why CUDA failed on a GPU, or None if it works.
CudaFailure = Problem | child.ChildError | None


class HealthSample(NamedTuple):
    """The health of the cards and the ports at one time, `taken_at` on time.monotonic()'s clock."""

    cards: list[CardHealth]
    ports: list[RdmaPort]
    taken_at: float


class Snapshot(NamedTuple):
    """The input of every check.

    Attributes:
        rank, host_name: The process that took the snapshot.
        expect_gpus: The value of --expect-gpus.
        report: The sections of `hwcfg report` other than `health`, with any measurements.
        gpus: What else is known about the GPUs.
        first, latest: The health before the check used the GPUs, and afterwards.
        cuda_tests: The outcome for each GPU on which CUDA was tested.
        inspection_error: Why a child process that queries the drivers gave no answer.
        surroundings: Environment variables, resource limits and network interfaces.
        placement: The CPUs that this rank may run on.
        cpu_share: How many of those CPUs it may keep busy.
        memory_bytes: The size of the host's RAM.
    """

    rank: Rank
    host_name: str
    expect_gpus: int
    report: dict[str, Any]
    gpus: GpuInventory
    first: HealthSample
    latest: HealthSample
    cuda_tests: dict[int, CudaFailure]
    inspection_error: child.ChildError | None
    surroundings: Surroundings
    placement: list[CpuLocation]
    cpu_share: int
    memory_bytes: int | None

    @property
    def was_inspected(self) -> bool:
        """False if the first child process failed, so that the GPUs and the ports are unknown."""
        return "gpus" in self.report

    @property
    def working_gpus(self) -> list[int]:
        """This rank's GPUs, except those that failed the CUDA test."""
        candidates = self.gpus.own if self.gpus.driver_works else []
        return [index for index in candidates if self.cuda_tests.get(index) is None]


def _test_cuda(gpus: GpuInventory) -> dict[int, CudaFailure]:
    """Tests each GPU in its own process, so that a hang or a crash affects only that GPU's test."""
    vendor = vendor_named(gpus.vendor) if gpus.vendor and gpus.driver_works else None
    if not (vendor and (function := vendor.proof)):
        return {}
    calls = [child.Call(function=function, arguments=(index,), site=False) for index in gpus.own]
    return {
        index: answer if isinstance(answer, child.ChildError) else vendor.proof_failure(answer)
        for index, answer in zip(gpus.own, child.call_all(calls), strict=True)
    }


def take(expect_gpus: int) -> Snapshot:
    """Takes this rank's snapshot.

    The health is read before CUDA is tested, or the test itself would make the GPUs look occupied.
    """
    host_sections, inspection_error = sections.live_host(), None
    env = {child.TIMEOUT_VARIABLE: f"{_SURVEY_TIMEOUT_FRACTION * child.deadline():g}"}
    try:
        answer = child.call(f"{_INSPECTION}:inspect", expect_gpus, env=env)
    except child.ChildError as error:
        inspection, inspection_error = Inspection({}, GpuInventory(), HealthReading([], [])), error
    else:
        inspection = from_json(Inspection, answer)
    report = host_sections | inspection.sections
    rank = this_rank(len(report.get("gpus", ())))
    first = HealthSample(inspection.health.cards, inspection.health.ports, time.monotonic())
    return Snapshot(
        rank=rank,
        host_name=socket.gethostname(),
        expect_gpus=expect_gpus,
        report=report,
        gpus=inspection.gpus,
        first=first,
        latest=first,
        cuda_tests=_test_cuda(inspection.gpus),
        inspection_error=inspection_error,
        surroundings=surroundings.read(),
        placement=host.placement(),
        cpu_share=cpu_share(rank.local_world_size),
        memory_bytes=facts.memory().total_bytes,
    )


def sample_again(snapshot: Snapshot) -> Snapshot:
    """Reads the health of this rank's cards and of the ports again, to see which counters grow."""
    before = snapshot.first
    own = [card for card in before.cards if card.index in snapshot.gpus.own]
    cuda_hung = any(isinstance(test, child.ChildTimedOut) for test in snapshot.cuda_tests.values())
    if cuda_hung or any(card.unresponsive for card in own) or not (own or before.ports):
        return snapshot
    try:
        arguments = snapshot.gpus.vendor, to_json(own)
        answer = child.call(f"{_INSPECTION}:inspect_again", *arguments, site=False)
    except child.ChildError as error:
        return snapshot._replace(inspection_error=error)
    reading = from_json(HealthReading, answer)
    updated = {card.index: card for card in reading.cards}
    cards = [updated.get(card.index, card) for card in before.cards]
    return snapshot._replace(latest=HealthSample(cards, reading.ports, time.monotonic()))
