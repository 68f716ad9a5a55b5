"""Measures the node that this process runs on."""

from typing import Any

from hwcfg._base import child
from hwcfg._measure import gpu_copies, suite
from hwcfg._measure.probes import silent
from hwcfg._preflight.bench import matmul
from hwcfg._preflight.node.snapshot import Snapshot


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
