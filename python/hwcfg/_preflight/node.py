"""Measures the node that this process runs on, and writes this rank's entry in the result."""

from typing import Any

from hwcfg._base import child
from hwcfg._measure import gpu_copies, suite
from hwcfg._measure.probes import silent
from hwcfg._preflight import checks, matmul
from hwcfg._preflight.catalogue import worded
from hwcfg._preflight.snapshot import Snapshot, sample_again
from hwcfg._report import health

Entry = dict[str, Any]


def _with(snapshot: Snapshot, sections: dict[str, Any]) -> Snapshot:
    probes = snapshot.report.get("probes", {}) | sections["probes"]
    return snapshot._replace(report=snapshot.report | sections | {"probes": probes})


def training_gpus(snapshot: Snapshot) -> list[int]:
    """This rank's working GPUs that torch can compute on."""
    has_torch = snapshot.report.get("software", {}).get("torch") and snapshot.gpus.supports_ranks
    return [index for index in snapshot.working_gpus if has_torch and index in snapshot.gpus.usable]


def gpu_seconds() -> float:
    """The most that `measure_gpus` takes: a deadline for the copies, and two with torch to load."""
    return 3 * child.deadline()


def measure_gpus(snapshot: Snapshot) -> Snapshot:
    """Adds the copy rates and the matrix products of this rank's own cards."""
    copied = snapshot.working_gpus if snapshot.gpus.supports_copies else []
    probes = gpu_copies.measure_all(copied, fast=False)
    probes |= matmul.measure(training_gpus(snapshot), 2 * child.deadline())
    return _with(snapshot, {"probes": probes}) if probes else snapshot


def measure_host(snapshot: Snapshot) -> Snapshot:
    """Adds the probes of the CPUs and the RAM, which want the node to themselves."""
    return _with(snapshot, suite.run({}, fast=False, progress=silent))


def identity(snapshot: Snapshot) -> Entry:
    rank = snapshot.rank
    return {
        "rank": rank.rank or 0,
        "local_rank": rank.local_rank,
        "node": rank.node,
        "host": snapshot.host_name,
    }


def entry(snapshot: Snapshot) -> Entry:
    """Reads the counters once more, runs the checks, and gives the outcome as JSON."""
    snapshot = sample_again(snapshot)
    report = snapshot.report
    addresses = {gpu["index"]: gpu["pci_bus_id"] for gpu in report.get("gpus", ())}
    if "health" in report:
        # Each rank tells of its own cards only, or a node's would be sent once for every rank.
        own = [card for card in snapshot.latest.cards if card.index in snapshot.gpus.own]
        report = report | {"health": health.section(own, snapshot.latest.ports)}
    said = [worded(finding, addresses) for finding in checks.run(snapshot)]
    return identity(snapshot) | {
        "answered": True,
        "report": report,
        "proven_gpus": [index for index, failure in snapshot.proofs.items() if failure is None],
        "findings": [finding for finding in said if finding["severity"] != "note"],
        "notes": [finding for finding in said if finding["severity"] == "note"],
    }
