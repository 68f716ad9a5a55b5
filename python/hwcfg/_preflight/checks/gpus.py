"""Checks that the job has the GPUs that it needs, and that they work."""

from collections import Counter
from collections.abc import Iterator

from hwcfg._base import child
from hwcfg._gpu.records import WITHHELD
from hwcfg._preflight.bench import matmul, probes
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot


def check_driver_answered(snapshot: Snapshot) -> Iterator[Finding]:
    error = snapshot.inspection_error
    if isinstance(error, child.ChildNotStarted):
        yield found("not-checked", what="the GPUs", failure=str(error))
    elif error:
        yield found("gpu-driver-unresponsive", failure=str(error))


def _gpu_count(snapshot: Snapshot) -> int:
    """Counts the usable GPUs, or the visible ones if none is usable."""
    return len(snapshot.gpus.usable or snapshot.report.get("gpus", ()))


def _has_per_rank_mask(snapshot: Snapshot) -> bool:
    """Returns True if this rank seems to have been given a single GPU by Slurm or MPI.

    One rank cannot see whether the others were given the same GPU. Rank 0 checks that later.
    """
    has_mask = bool(snapshot.gpus.mask)
    return snapshot.rank.launcher != "torchrun" and _gpu_count(snapshot) == 1 and has_mask


def check_count(snapshot: Snapshot) -> Iterator[Finding]:
    gpus = snapshot.gpus
    mask_count = (snapshot.rank.local_world_size or 1) if _has_per_rank_mask(snapshot) else 1
    on_node = len(gpus.usable) * mask_count
    if snapshot.was_inspected and on_node < snapshot.expect_gpus:
        broken = any(problem.id not in WITHHELD for problem in gpus.problems)
        name = "too-few-gpus/broken" if broken else "too-few-gpus"
        yield found(name, usable=on_node, expected=snapshot.expect_gpus)


def check_detection_problems(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports each problem that `hwcfg.gpu_problems()` would list."""
    for problem in snapshot.gpus.problems:
        hung = problem.id == "gpu-driver-unresponsive"
        name = "gpu-driver-unresponsive/problem" if hung else "gpu-problem"
        finding = found(name, message=problem.message, remedy=problem.remedy)
        if problem.gpu is not None:
            finding = finding.on_gpus(problem.gpu)
        yield finding.as_warning(when=problem.id == "gpu-order-unconfirmed")


def check_one_per_rank(snapshot: Snapshot) -> Iterator[Finding]:
    gpus, rank, count = snapshot.gpus, snapshot.rank, _gpu_count(snapshot)
    local_ranks = rank.local_world_size or (rank.local_rank or 0) + 1
    if gpus.supports_ranks and 0 < count < local_ranks and not _has_per_rank_mask(snapshot):
        yield found("more-ranks-than-gpus", local_ranks=local_ranks, count=count)


def spare_gpus(snapshot: Snapshot) -> list[int]:
    """Lists the usable GPUs that no rank on this node checks. Only local rank 0 reports them."""
    rank, gpus = snapshot.rank, snapshot.gpus
    if rank.local_rank != 0 or not rank.local_world_size or len(gpus.own) > 1:
        return []
    return [index for index in gpus.usable[rank.local_world_size :] if index not in gpus.own]


def check_cuda_works(snapshot: Snapshot) -> Iterator[Finding]:
    unlicensed = [card.index for card in snapshot.latest.cards if card.licensed is False]
    for index in snapshot.gpus.own if snapshot.gpus.driver_works else ():
        failure = snapshot.cuda_tests.get(index)
        if index not in snapshot.cuda_tests:
            finding = found("gpu-not-tried")
        elif failure is None:
            continue
        elif isinstance(failure, child.ChildNotStarted):
            finding = found("not-checked", what="CUDA", failure=str(failure))
        elif isinstance(failure, child.ChildError):
            finding = found("cuda-failed/no-answer", failure=str(failure))
        elif failure.id == "unavailable" and index in unlicensed:
            finding = found("cuda-failed/unlicensed")
        else:
            finding = found("cuda-failed", message=failure.message, remedy=failure.remedy)
        yield finding.on_gpus(index)
    if spare := spare_gpus(snapshot):
        yield found("gpu-not-tried/spare").on_gpus(*spare)


def check_same_model(snapshot: Snapshot) -> Iterator[Finding]:
    visible = snapshot.report.get("gpus", ())
    models = Counter(gpu["name"] or gpu["arch"] for gpu in visible if gpu["name"] or gpu["arch"])
    if len(models) > 1:
        listed = [f"{count} x {model}" for model, count in models.items()]
        yield found("gpu-mixed-models", models=listed, mask=snapshot.gpus.mask_variable)


def check_kernels(snapshot: Snapshot) -> Iterator[Finding]:
    for kernel in snapshot.gpus.unsupported_kernels:
        yield found("kernel-unsupported", **kernel._asdict())


def check_measurements(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports the copies and matmuls of --bench that failed or gave a wrong result."""
    for index in snapshot.gpus.own:
        for name, probe in probes.gpu_measurements(snapshot, index).items():
            if probes.NO_RUNTIME in probe["flags"]:
                finding = found("gpu-not-measured", failure=probe["error"])
            elif probe["error"]:
                variant = "matmul" if name == "matmul" else "copies"
                finding = found(f"gpu-bench-failed/{variant}", failure=probe["error"])
            elif matmul.WRONG_RESULT in probe["flags"]:
                finding = found("gpu-wrong-result")
            else:
                continue
            yield finding.on_gpus(index)
