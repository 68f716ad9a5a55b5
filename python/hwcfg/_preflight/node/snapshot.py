"""Everything that one rank learns of its node. Drivers are asked only in child processes."""

import socket
import time
from collections.abc import Sequence
from typing import Any

from hwcfg._base import Record, child
from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.records import Problem
from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import facts, host
from hwcfg._machine.host import CpuLocation
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rdma import RdmaPort
from hwcfg._machine.share import cpu_share
from hwcfg._preflight.node import surroundings
from hwcfg._preflight.node.surroundings import Surroundings
from hwcfg._report import health, sections

_INSPECTION = "hwcfg._preflight.node.inspection"
# The survey gives up before its process is ended, and so can say which driver hangs.
_SURVEY_SHARE = 0.75


class Gpus(Record):
    """What the survey says beyond the report's sections. GPUs go by their `index`.

    Attributes:
        vendor: The name of the vendor whose GPUs torch would see.
        usable: Those that torch can drive.
        own: Those that this rank answers for.
        identities: For each of those, a text that is equal where two processes see one GPU.
        has_health: The vendor's cards should tell of their health.
        driver_works: Nothing is known yet that stops every program from using them.
        supports_ranks, supports_copies: As in Vendor.
        mask_variable: The variable that chooses among them.
        mask: The values of all such variables that are set, joined.
        problems: Why GPUs are hidden or unusable.
        kernels: The `package`, `card` and `reason` of each installed kernel that cannot run.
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
    kernels: Sequence[dict[str, str]] = ()


class Sample(Record):
    """The cards and the ports at one moment of time.monotonic()."""

    cards: list[CardHealth]
    ports: list[RdmaPort]
    moment: float


class Snapshot(Record):
    """What the checks judge.

    Attributes:
        rank, host_name: Who took it.
        expect_gpus: How many GPUs the user expects.
        report: The facts, as `hwcfg report` has them, with any measurements.
        gpus: What else is known of the GPUs.
        first, latest: Health before the cards were used, and after.
        proofs: For each GPU that was tried, None if it works, or else why not.
        failure: Why a child that asks about the GPUs gave no answer.
        surroundings: Variables, limits and interfaces.
        placement: The CPUs that this rank may run on.
        cpu_share: How many of them it may keep busy.
        memory_bytes: The host's RAM.
    """

    rank: Rank
    host_name: str
    expect_gpus: int
    report: dict[str, Any]
    gpus: Gpus
    first: Sample
    latest: Sample
    proofs: dict[int, Problem | child.ChildError | None]
    failure: child.ChildError | None
    surroundings: Surroundings
    placement: list[CpuLocation]
    cpu_share: int
    memory_bytes: int | None

    @property
    def working_gpus(self) -> list[int]:
        """This rank's GPUs, less any that failed its proof."""
        tried = self.gpus.own if self.gpus.driver_works else []
        return [index for index in tried if self.proofs.get(index) is None]


def _sample(report: dict[str, Any]) -> Sample:
    cards, ports = health.cards_of(report), health.ports_of(report)
    return Sample(cards=cards, ports=ports, moment=time.monotonic())


def _prove(gpus: Gpus) -> dict[int, Problem | child.ChildError | None]:
    """Each card has a process of its own, so that one which hangs or crashes hides no other."""
    vendor = vendor_named(gpus.vendor) if gpus.vendor and gpus.driver_works else None
    if not (vendor and (function := vendor.proof)):
        return {}
    calls = [child.Call(function=function, arguments=(index,), site=False) for index in gpus.own]
    return {
        index: answer if isinstance(answer, child.ChildError) else vendor.proof_failure(answer)
        for index, answer in zip(gpus.own, child.call_all(calls), strict=True)
    }


def take(expect_gpus: int) -> Snapshot:
    """Reads the cards' health before it proves them, or it would find itself occupying them."""
    report, gpus, failure = sections.live_host(), Gpus(), None
    inner = {child.TIMEOUT_VARIABLE: f"{_SURVEY_SHARE * child.deadline():g}"}
    try:
        answer = child.call(f"{_INSPECTION}:inspect", expect_gpus, env=inner)
    except child.ChildError as error:
        failure = error
    else:
        report |= answer["sections"]
        problems = [Problem(**problem) for problem in answer["gpus"]["problems"]]
        gpus = Gpus(**answer["gpus"] | {"problems": problems})
    rank, first = this_rank(len(report.get("gpus", ()))), _sample(report)
    return Snapshot(
        rank=rank,
        host_name=socket.gethostname(),
        expect_gpus=expect_gpus,
        report=report,
        gpus=gpus,
        first=first,
        latest=first,
        proofs=_prove(gpus),
        failure=failure,
        surroundings=surroundings.read(),
        placement=host.placement(),
        cpu_share=cpu_share(rank.local_world_size),
        memory_bytes=facts.memory().total_bytes,
    )


def sample_again(snapshot: Snapshot) -> Snapshot:
    """Reads the health of this rank's cards and of the ports again, to see which counters grow."""
    before = snapshot.first
    own = [card for card in before.cards if card.index in snapshot.gpus.own]
    hung = any(isinstance(proof, child.ChildTimedOut) for proof in snapshot.proofs.values())
    if hung or any(card.unresponsive for card in own) or not (own or before.ports):
        return snapshot
    try:
        arguments = snapshot.gpus.vendor, [card.to_dict() for card in own]
        answer = child.call(f"{_INSPECTION}:inspect_again", *arguments, site=False)
    except child.ChildError as error:
        return snapshot._replace(failure=error)
    latest = _sample({"health": answer})
    fresh = {card.index: card for card in latest.cards}
    cards = [fresh.get(card.index, card) for card in before.cards]
    return snapshot._replace(latest=latest._replace(cards=cards))
