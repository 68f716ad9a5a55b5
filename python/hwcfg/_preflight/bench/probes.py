"""Measures the node that this process runs on."""

from typing import Any

from hwcfg._base import child
from hwcfg._measure import gpu_copies, suite
from hwcfg._measure.probes import silent
from hwcfg._measure.series import Measurement, measurement
from hwcfg._preflight.bench import matmul
from hwcfg._preflight.node.snapshot import Snapshot

# The flag of a measurement whose error says nothing about the card.
NO_RUNTIME = "no_runtime"


def _with(snapshot: Snapshot, sections: dict[str, Any]) -> Snapshot:
    probes = snapshot.report.get("probes", {}) | sections["probes"]
    return snapshot._replace(report=snapshot.report | sections | {"probes": probes})


def of_gpu(snapshot: Snapshot, index: int) -> dict[str, Measurement]:
    """One card's measurements, by "matmul" and the copies' directions."""
    keys = {way: gpu_copies.key_of(index, way) for way in gpu_copies.DIRECTIONS}
    keys["matmul"] = matmul.key_of(index)
    probes = snapshot.report.get("probes", {})
    return {name: probes[key] for name, key in keys.items() if key in probes}


def _has_failed(probe: Measurement) -> bool:
    flags = probe["flags"]
    return matmul.WRONG_RESULT in flags or bool(probe["error"] and NO_RUNTIME not in flags)


def training_gpus(snapshot: Snapshot) -> list[int]:
    """This rank's GPUs that torch can compute on, less any that have failed so far."""
    has_torch = snapshot.report.get("software", {}).get("torch") and snapshot.gpus.supports_ranks
    return [
        index
        for index in (snapshot.working_gpus if has_torch else ())
        if index in snapshot.gpus.usable
        and not any(map(_has_failed, of_gpu(snapshot, index).values()))
    ]


def gpu_seconds() -> float:
    """The most that `measure_gpus` takes: two deadlines for the copies, and two for the product."""
    return 4 * child.deadline()


def _copies(gpus: list[int]) -> dict[str, Measurement]:
    """Copies need a CUDA Runtime. Its absence must not look like the failure of every card."""
    try:
        child.call("hwcfg.device._cuda_runtime:load")
    except child.ChildError as error:
        no_answer = isinstance(error, child.ChildNotStarted | child.ChildTimedOut)
        flags, text = [] if no_answer else [NO_RUNTIME], f"the measuring process {error}"
        absent = measurement(None, "GB/s", "not tried", flags=flags, error=text)
        return {gpu_copies.key_of(g, way): absent for g in gpus for way in gpu_copies.DIRECTIONS}
    return gpu_copies.measure_all(gpus, fast=False)


def measure_gpus(snapshot: Snapshot) -> Snapshot:
    """Adds the copy rates and the matrix products of this rank's own cards."""
    if snapshot.gpus.supports_copies and snapshot.working_gpus:
        snapshot = _with(snapshot, {"probes": _copies(snapshot.working_gpus)})
    if gpus := training_gpus(snapshot):
        snapshot = _with(snapshot, {"probes": matmul.measure(gpus, 2 * child.deadline())})
    return snapshot


def measure_host(snapshot: Snapshot) -> Snapshot:
    """Adds the probes of the CPUs and the RAM, which want the node to themselves."""
    return _with(snapshot, suite.run({}, fast=False, progress=silent))
