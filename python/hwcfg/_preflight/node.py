"""Checks the node that this process runs on."""

import os
import socket
from collections.abc import Iterator
from typing import Any

from hwcfg import _facts
from hwcfg._base import child
from hwcfg._base.units import binary_size, counted, cpu_list
from hwcfg._facts import host
from hwcfg._facts.launcher import Place
from hwcfg._measure import suite
from hwcfg._measure.probes import silent
from hwcfg._preflight.finding import Finding, error, warning
from hwcfg._report import sections

Report = dict[str, Any]

_ENOUGH_SHM = 1 << 30
_THREAD_VARIABLES = tuple(
    f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")
)
_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def examine(place: Place, expect_gpus: int) -> dict[str, Any]:
    """This rank's entry: who it is, its facts in the report's form, and its findings."""
    report = sections.live_host()
    seconds = child.deadline()
    try:
        # The child may start one of its own, and must live to end it.
        inner = {child.TIMEOUT_VARIABLE: f"{0.75 * seconds:g}"}
        answer = child.call("hwcfg._gpu.summary:for_check", env=inner)
    except child.ChildError as failure:
        findings = [
            error(
                "gpu-driver-unresponsive",
                f"The process that asks about the GPUs {failure}.",
                "Try nvidia-smi or amd-smi, read the kernel's log, and reboot or drain the node.",
            )
        ]
    else:
        report |= answer["sections"]
        findings = list(_gpu_findings(report, answer, place, expect_gpus))
    findings += [*_shared_memory(report), *_threads(report, place)]
    return {
        "rank": place.rank,
        "local_rank": place.local_rank,
        "node": _node_number(place),
        "host": socket.gethostname(),
        "answered": True,
        "report": report,
        "findings": findings,
    }


def measure(entry: dict[str, Any]) -> None:
    """Adds the probes to the entry's report, and what went wrong with them to its findings."""
    entry["report"] |= suite.run(entry["report"], fast=False, progress=silent)
    probes = entry["report"]["probes"]
    failures = {p["error"] for key, p in probes.items() if key.startswith("gpu") and p["error"]}
    for failure in sorted(failures):
        message = f"A GPU's copies could not be measured: {failure}."
        remedy = "Mend what that names; a GPU that is full or corrupts copies cannot train."
        entry["findings"].append(warning("gpu-not-measured", message, remedy))
    if {"busy", "throttled"} & set(probes["bandwidth_dram_all_cores"]["flags"]):
        message = "Other work or a CPU quota held the probes back, so their figures mean little."
        remedy = "Look for processes left over from another job, and check again."
        entry["findings"].append(warning("node-busy", message, remedy))


def _node_number(place: Place) -> int:
    for name in ("GROUP_RANK", "SLURM_NODEID"):
        if (text := os.environ.get(name, "")).isdecimal():
            return int(text)
    return place.rank // place.local_world_size


def _gpu_findings(
    report: Report, answer: dict[str, Any], place: Place, expected: int
) -> Iterator[Finding]:
    gpus, usable = report["gpus"], answer["usable"]
    if usable < expected:
        yield error(
            "too-few-gpus",
            f"{counted(usable, 'GPU')} can be used, of {expected} expected.",
            "Ask the scheduler or container for more, and check CUDA_VISIBLE_DEVICES.",
        )
    for sentence in report["gpu_problems"]:
        yield error("gpu-problem", sentence, sentence.rpartition("; ")[2])
    # Slurm and MPI can give each rank a mask with a GPU of its own.
    bound = place.launcher != "torchrun" and len(gpus) == 1 and any(map(os.environ.get, _MASKS))
    if 0 < len(gpus) < place.local_world_size and gpus[0]["vendor"] != "apple" and not bound:
        yield error(
            "more-ranks-than-gpus",
            f"{place.local_world_size} ranks on this node share {counted(len(gpus), 'GPU')}.",
            f"Start {counted(len(gpus), 'rank')} a node (torchrun --nproc-per-node).",
        )
    if gpus:
        yield from _numa(report, gpus[place.local_rank % len(gpus)])
    for package, card, reason in dict.fromkeys(map(tuple, answer["kernels"])):
        yield warning(
            "kernel-unsupported",
            f"{package} is installed, but {card} cannot run it: {reason}.",
            f"Uninstall {package}, or let hwcfg.select_kernels() choose.",
        )


def _numa(report: Report, gpu: dict[str, Any]) -> Iterator[Finding]:
    places, home = host.placement(), gpu["numa_node"]
    nodes = {place.node for place in places}
    pinned = len(places) < (report["cpu"]["logical_processors"] or 0)
    if pinned and home is not None and not nodes & {home, None}:
        yield warning(
            "numa-mismatch",
            f"This rank is pinned to CPUs {cpu_list(place.cpu for place in places)}, none of them "
            f"on NUMA node {home}, where its GPU {gpu['index']} is.",
            f"Pin it to that node (numactl --cpunodebind={home}), or do not pin it.",
        )


def _shared_memory(report: Report) -> Iterator[Finding]:
    size, total = report["limits"]["shm_bytes"], _facts.memory().total_bytes
    if size is not None and size < min(_ENOUGH_SHM, (total or 4 * _ENOUGH_SHM) // 4):
        yield warning(
            "small-shm",
            f"/dev/shm has only {binary_size(size)}; DataLoader workers and NCCL can run out.",
            "Start the container with --shm-size=8g or --ipc=host; on Kubernetes, mount an "
            "emptyDir with medium: Memory there.",
        )


def _threads(report: Report, place: Place) -> Iterator[Finding]:
    limits, ranks = report["limits"], place.local_world_size
    # A narrow affinity may be this rank's own, but a quota or a whole machine is shared.
    shared = [limits["cpu_quota"], report["cpu"]["logical_processors"]]
    bounds = [limits["usable_cpus"], *(cpus and cpus / ranks for cpus in shared)]
    room = max(int(min(filter(None, bounds), default=1)), 1)
    for name in _THREAD_VARIABLES:
        outermost = os.environ.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and float(outermost) > room:
            each = f" for each of {ranks} local ranks" if ranks > 1 else ""
            yield warning(
                "too-many-threads",
                f"{name} is {outermost[:20]}, above the {counted(room, 'usable CPU')}{each}.",
                f"Set {name}={room}.",
            )
