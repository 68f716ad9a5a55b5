"""Finds GPUs that the job leaves mostly unused, and one GPU whose use is unlike the others'."""

from collections.abc import Iterator, Sequence
from functools import partial

from hwcfg._base.units import GIB, cpu_list, duration
from hwcfg._watch.checks.gpu_periods import (
    IDLE,
    LONGEST_PAUSE_SECONDS,
    Period,
    gpu_label,
    mean_use,
    ranks_on,
    steady_periods,
    time_in_use,
    usage_in,
)
from hwcfg._watch.checks.windows import seconds_in, used_gpus
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Gpu, Record
from hwcfg._watch.roles import Roles

_MOSTLY_UNUSED = 0.3
# A straggler's use is this far from that of every other GPU, which agree within the second figure.
_STRAGGLER_GAP, _PEERS_SPREAD = 0.25, 0.15
# A GPU that waits for other ranks runs NCCL's kernel, and so reads at least this.
_SPINNING = 0.9
# A process that only created a context on a GPU takes less memory than this there.
_CONTEXT_BYTES = GIB


def _working_gpus(record: Record) -> list[Gpu]:
    """Returns the job's GPUs, without any on which it only left a context while using others."""

    def holds_data(gpu: Gpu) -> bool:
        usage = usage_in(record.samples[-1], gpu.gpu)
        contexts = _CONTEXT_BYTES * max(len(gpu.processes), 1)
        has_worked = usage.busy_ms > IDLE * usage.measured_ms
        return has_worked or usage.peak_memory_bytes is None or usage.peak_memory_bytes >= contexts

    gpus = used_gpus(record)
    return [*filter(holds_data, gpus)] or gpus


def _name(gpus: Sequence[Gpu]) -> str:
    return gpu_label(gpus[0]) if len(gpus) == 1 else f"GPUs {cpu_list(gpu.gpu for gpu in gpus)}"


def _range_of(uses: Sequence[float]) -> str:
    least, most = f"{min(uses):.0%}", f"{max(uses):.0%}"
    return least if least == most else f"{least} to {most}"


def _of_ranks(ranks: Sequence[int]) -> str:
    return f" of rank{'s' if len(ranks) > 1 else ''} {cpu_list(ranks)}" if ranks else ""


def _is_mostly_unused(gpu: int, period: Period) -> bool:
    use = period.use(gpu)
    return use is not None and use < _MOSTLY_UNUSED


def check_gpu_idle(record: Record, roles: Roles) -> Iterator[Finding]:
    idle: list[tuple[Gpu, Period, list[Period]]] = []
    for gpu in _working_gpus(record):
        span, shows = time_in_use(record, [gpu]), partial(_is_mostly_unused, gpu.gpu)
        if shows(span) and (periods := steady_periods(record, span, gpu.gpu, shows)):
            idle.append((gpu, span, periods))
    # The finding about a straggler says more about that GPU.
    stragglers = [f.gpus[0] for f in check_gpu_straggler(record, roles)] if idle else []
    idle = [item for item in idle if item[0].gpu not in stragglers]
    if not idle:
        return

    gpus = [gpu for gpu, _, _ in idle]
    ranks = tuple(sorted({rank for gpu in gpus for rank in ranks_on(record, roles, gpu)}))
    uses = [span.use(gpu.gpu) or 0 for gpu, span, _ in idle]
    it = "it" if len(gpus) == 1 else "them"
    message = (
        f"{_name(gpus)}{_of_ranks(ranks)} ran kernels for only {_range_of(uses)} of the "
        f"{duration(min(span.seconds for _, span, _ in idle))} in which the job held {it}."
    )
    if not all(gpu.processes for gpu in gpus):
        message += (
            f" The driver does not list the job's processes, so hwcfg counts {it} as the job's "
            "because the memory in use rose after the job started."
        )
    remedy = (
        "Look for what the GPU waits for: the data loader, work on the CPU between steps, or calls "
        "such as .item() that synchronize. torch.profiler shows the gaps. Larger batches help if "
        "the kernels are too short."
    )
    if max(uses) < IDLE:
        remedy = "Check that the model and the batches are on the GPU, or give the GPU up."
    began = min(periods[0].first.time for _, _, periods in idle)
    yield Finding("gpu-idle", "warning", message, remedy, began, ranks, tuple(g.gpu for g in gpus))


def check_granted_gpus(record: Record, roles: Roles) -> Iterator[Finding]:
    """A job may have reasons not to use its GPUs, so this is only a note."""
    run = Period(record.samples[0], record.samples[-1])
    unused = [
        gpu
        for _, gpu in sorted(record.gpus.items())
        if gpu.granted and gpu.used_since is None and run.use(gpu.gpu) == 0
    ]
    if unused and run.seconds >= LONGEST_PAUSE_SECONDS:
        it = "it" if len(unused) == 1 else "them"
        yield Finding(
            "gpu-idle",
            "note",
            f"The scheduler gave the job {_name(unused)}, but nothing ran on {it} in "
            f"{duration(run.seconds)}.",
            "Ask for fewer GPUs, or start a rank for each. If the job fell back to the CPU, "
            "'hwcfg check' says why.",
            run.first.time,
            gpus=tuple(gpu.gpu for gpu in unused),
            subject="granted",
        )


def _stands_out(gpu: int, others: Sequence[int], is_low: bool, period: Period) -> bool:
    own, uses = period.use(gpu), [period.use(other) for other in others]
    known = [use for use in uses if use is not None]
    if own is None or len(known) < len(uses) or max(known) - min(known) > _PEERS_SPREAD:
        return False
    if is_low:
        # Of two GPUs, either could be the odd one, unless the other is spinning in NCCL.
        return own <= min(known) - _STRAGGLER_GAP and (len(known) > 1 or known[0] >= _SPINNING)
    # One rank that works while the others have no work is evaluating.
    return own >= max(known) + _STRAGGLER_GAP and len(known) > 1 and min(known) >= IDLE


def _gpus_of_ranks(record: Record, roles: Roles, gpus: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs that serve different ranks. A helper's GPU, as for sampling, is no peer."""
    if not any(gpu.processes for gpu in gpus):
        return gpus if len(roles.ranks_of(*record.processes)) >= len(gpus) else []
    ranks = [ranks_on(record, roles, gpu) for gpu in gpus]
    return [gpu for gpu, own in zip(gpus, ranks, strict=True) if own and ranks.count(own) == 1]


def check_gpu_straggler(record: Record, roles: Roles) -> Iterator[Finding]:
    gpus = _working_gpus(record)
    if len(gpus) < 2:
        return
    span = time_in_use(record, gpus)
    uses = [use for gpu in gpus if (use := span.use(gpu.gpu)) is not None]
    if not uses or max(uses) - min(uses) < _STRAGGLER_GAP / 2:
        return
    gpus = sorted(_gpus_of_ranks(record, roles, gpus), key=lambda gpu: span.use(gpu.gpu) or 0)
    if len(gpus) < 2:
        return
    for odd, is_low in ((gpus[0], True), (gpus[-1], False)):
        others = [gpu.gpu for gpu in gpus if gpu is not odd]
        shows = partial(_stands_out, odd.gpu, others, is_low)
        if periods := steady_periods(record, span, odd.gpu, shows):
            yield _straggler(odd, ranks_on(record, roles, odd), others, periods, span)
            return


def _straggler(
    gpu: Gpu, ranks: tuple[int, ...], others: Sequence[int], periods: list[Period], span: Period
) -> Finding:
    own, uses = mean_use(periods, gpu.gpu), [mean_use(periods, other) for other in others]
    peers = "the job's other GPU" if len(others) == 1 else f"the job's {len(others)} other GPUs"
    message = (
        f"For {duration(seconds_in(periods))} of {duration(span.seconds)}, {gpu_label(gpu)}"
        f"{_of_ranks(ranks)} ran kernels {own:.0%} of the time, and {peers} {_range_of(uses)}."
    )
    remedy = (
        "Compare that GPU's clocks and power limit with the others' (nvidia-smi -q), and the size "
        "of its rank's batches or pipeline stage."
    )
    if own < min(uses):
        remedy = (
            "Look for what delays that rank on the CPU: its data loader, its share of the CPUs, or "
            "work that only it does, such as logging."
        )
        if min(uses) >= _SPINNING:
            message += " A GPU that waits in NCCL reads as busy, so they probably wait for it."
    time = periods[0].first.time
    return Finding(
        "straggler", "warning", message, remedy, time, ranks, (gpu.gpu,), f"GPU {gpu.gpu}"
    )
