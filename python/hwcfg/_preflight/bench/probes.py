"""Measures the GPUs, the CPUs and the RAM of the node that this process runs on."""

from typing import Any

from hwcfg._base import child
from hwcfg._measure import gpu_copies, suite
from hwcfg._measure.probes import no_progress
from hwcfg._measure.series import Measurement, measurement
from hwcfg._preflight.bench import matmul
from hwcfg._preflight.node.snapshot import Snapshot

# Flags a measurement that failed because there is no CUDA Runtime, which is not the GPU's fault.
NO_RUNTIME = "no_runtime"


def _add_sections(snapshot: Snapshot, sections: dict[str, Any]) -> Snapshot:
    probes = snapshot.report.get("probes", {}) | sections["probes"]
    return snapshot._replace(report=snapshot.report | sections | {"probes": probes})


def gpu_measurements(snapshot: Snapshot, index: int) -> dict[str, Measurement]:
    """Returns one GPU's measurements, keyed by the direction of the copy or by "matmul"."""
    keys = {direction: gpu_copies.key_of(index, direction) for direction in gpu_copies.DIRECTIONS}
    keys["matmul"] = matmul.probe_name(index)
    probes = snapshot.report.get("probes", {})
    return {name: probes[key] for name, key in keys.items() if key in probes}


def _has_failed(probe: Measurement) -> bool:
    flags = probe["flags"]
    return matmul.WRONG_RESULT in flags or bool(probe["error"] and NO_RUNTIME not in flags)


def training_gpus(snapshot: Snapshot) -> list[int]:
    """Lists this rank's GPUs that torch can compute on and that have passed every test so far."""
    has_torch = snapshot.report.get("software", {}).get("torch") and snapshot.gpus.supports_ranks
    return [
        index
        for index in (snapshot.working_gpus if has_torch else ())
        if index in snapshot.gpus.usable
        and not any(map(_has_failed, gpu_measurements(snapshot, index).values()))
    ]


def max_gpu_seconds() -> float:
    """Returns the longest time that `measure_gpus` can take: two timeouts each for two steps."""
    return 4 * child.deadline()


def _measure_copies(gpus: list[int]) -> dict[str, Measurement]:
    """Looks for a CUDA Runtime first, so that its absence is not blamed on every GPU."""
    try:
        child.call("hwcfg.device._cuda_runtime:load")
    except child.ChildError as error:
        no_answer = isinstance(error, child.ChildNotStarted | child.ChildTimedOut)
        flags, text = [] if no_answer else [NO_RUNTIME], f"the measuring process {error}"
        not_measured = measurement(None, "GB/s", "not tried", flags=flags, error=text)
        return {
            gpu_copies.key_of(g, direction): not_measured
            for g in gpus
            for direction in gpu_copies.DIRECTIONS
        }
    return gpu_copies.measure_all(gpus, fast=False)


def measure_gpus(snapshot: Snapshot) -> Snapshot:
    """Adds the copy bandwidth and the matmul throughput of this rank's GPUs to the snapshot."""
    if snapshot.gpus.supports_copies and snapshot.working_gpus:
        snapshot = _add_sections(snapshot, {"probes": _measure_copies(snapshot.working_gpus)})
    if gpus := training_gpus(snapshot):
        snapshot = _add_sections(snapshot, {"probes": matmul.measure(gpus, 2 * child.deadline())})
    return snapshot


def measure_host(snapshot: Snapshot) -> Snapshot:
    """Adds the CPU and RAM measurements to the snapshot. Nothing else should run on the node."""
    return _add_sections(snapshot, suite.run({}, fast=False, progress=no_progress))
