"""Runs one rank's checks, and builds that rank's entry in the job's result."""

from typing import Any, NamedTuple

from hwcfg._preflight.bench.known_best import best_tflops
from hwcfg._preflight.checks.registry import run_checks
from hwcfg._preflight.job.identity import RankIdentity, identify
from hwcfg._preflight.node.report import NodeReport
from hwcfg._preflight.node.snapshot import Snapshot, sample_again
from hwcfg._preflight.wording import WordedFinding, put_in_words


class RankEntry(NamedTuple):
    """What one rank sends to rank 0 at the end of a check.

    Attributes:
        identity: Which rank this is.
        report: The node as this rank sees it, with the health of the rank's own cards only.
        gpu_ids: For each of the rank's GPUs, a string that is the same in every rank that uses it.
        proven_gpus: The GPUs that passed the CUDA test.
        findings: The errors, warnings and notes of this rank's checks.
        best_tflops: For each GPU whose matmul can be compared with a published one, that rate.
    """

    identity: RankIdentity
    report: NodeReport
    gpu_ids: dict[int, str]
    proven_gpus: list[int]
    findings: list[WordedFinding]
    best_tflops: dict[int, float]

    @property
    def rank(self) -> int:
        return self.identity.rank

    def to_json(self) -> dict[str, Any]:
        """Returns the entry as `--json` prints it."""
        return {
            **self.identity._asdict(),
            "answered": True,
            "report": self.report.to_json(),
            "gpu_ids": self.gpu_ids,
            "proven_gpus": self.proven_gpus,
            "findings": [f.to_json() for f in self.findings if f.severity != "note"],
            "notes": [f.to_json() for f in self.findings if f.severity == "note"],
        }


def check_rank(snapshot: Snapshot) -> RankEntry:
    """Reads the error counters a second time, and runs all checks."""
    snapshot = sample_again(snapshot)
    gpus = snapshot.gpus
    addresses = {gpu["index"]: gpu["pci_bus_id"] for gpu in snapshot.report.get("gpus", ())}
    # If every rank sent all of its node's cards, rank 0 would receive each card many times.
    own_cards = [card for card in snapshot.latest.cards if card.index in gpus.own]
    ports = snapshot.latest.ports if snapshot.was_inspected else None
    return RankEntry(
        identity=identify(snapshot),
        report=NodeReport(snapshot.report, own_cards, ports),
        gpu_ids=dict(zip(gpus.own, gpus.identities, strict=True)) if gpus.supports_ranks else {},
        proven_gpus=[index for index, failure in snapshot.cuda_tests.items() if failure is None],
        findings=[put_in_words(finding, addresses) for finding in run_checks(snapshot)],
        best_tflops=best_tflops(snapshot),
    )
