"""Finds the faults that appeared on the job's GPUs, with the ids and words of `hwcfg check`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from hwcfg._base.printable import escaped
from hwcfg._base.stored import from_json
from hwcfg._base.units import counted, duration
from hwcfg._watch.checks.gpu_periods import (
    enough_seconds,
    gpu_label,
    ranks_on,
    time_in_use,
    usage_in,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Gpu, GpuHealth, Record
from hwcfg._watch.roles import Roles

if TYPE_CHECKING:
    from hwcfg._preflight.finding import Finding as Fault

# The check's sentences for these faults speak of the check itself, of the time since the driver
# was loaded, or of other cards. During a run the comparison is with the card's own start.
_DURING_A_RUN = {
    "gpu-ecc-uncorrected": "at least {count:count uncorrected ECC memory error} occurred",
    "gpu-link-errors": "at least {count:count NVLink error} occurred",
    "gpu-pcie-replays": "{count:count PCIe replay} occurred in {seconds:.0f} s",
    "gpu-links-down": "{count} NVLink or xGMI links are up, but {usual} were at the start",
    "gpu-narrow-pcie": "the PCIe link is x{value}, but it was x{usual} at the start",
    "gpu-low-power-limit": "the power limit is {value} W, but it was {usual} W at the start",
}
_LINK_ERRORS_REMEDY = "Run 'hwcfg check --bench' afterwards. If more errors occur, drain the node."
# The job goes on through these, although the check would not have let it start.
_ONLY_WARNINGS = ("gpu-slowdown", "gpu-query-failed")
# A slowdown persists if it takes this share of the time, or this long in all.
_SLOWED_SHARE, _SLOWED_SECONDS = 0.05, 10 * 60


def _in_words(fault: "Fault", gpu: Gpu | None, time: float, evidence: str) -> Finding:
    from hwcfg._preflight.wording import fill_in, put_in_words

    gpus = (gpu.gpu,) if gpu else ()
    label = gpu_label(gpu) if gpu else "A GPU"
    fault = fault._replace(details={**fault.details, "gpus": label})
    worded = put_in_words(fault.as_warning(when=fault.id in _ONLY_WARNINGS))
    message = worded.message
    if template := _DURING_A_RUN.get(fault.id):
        message = f"{label}: {fill_in(template, fault.details)}."
    remedy = _LINK_ERRORS_REMEDY if fault.id == "gpu-link-errors" else worded.remedy
    message = escaped(f"{message} {evidence}")
    return Finding(fault.id, worded.severity, message, remedy, time, (), gpus, label)


def _faults(gpu: Gpu, entries: Sequence[GpuHealth]) -> Iterator[Finding]:
    from hwcfg._gpu.card_health import CardHealth
    from hwcfg._watch.gpu_faults import new_faults

    readings = [(entry.time, from_json(CardHealth, entry.card)) for entry in entries]
    first_seen: dict[str, float] = {}
    latest: dict[str, Fault] = {}
    for (before, previous), (time, card) in pairwise(readings):
        for fault in new_faults(readings[0][1], previous, card, time - before):
            first_seen.setdefault(fault.id, time)
            latest[fault.id] = fault
    for name, fault in latest.items():
        evidence = f"This was first seen {duration(first_seen[name])} into the run."
        yield _in_words(fault, gpu, first_seen[name], evidence)


def _persists(record: Record, slowed: float, in_use: float) -> bool:
    if slowed >= 60:
        return slowed >= min(_SLOWED_SHARE * in_use, _SLOWED_SECONDS)
    return slowed >= max(enough_seconds(record), in_use / 2)


def _slowdowns(record: Record, gpu: Gpu, entries: Sequence[GpuHealth]) -> Iterator[Finding]:
    """The samples say for how long the GPU was slowed, and its health entries say why."""
    usage = usage_in(record.samples[-1], gpu.gpu)
    in_use = time_in_use(record, [gpu]).seconds if usage.slowdowns else 0
    for milliseconds, flags in (
        (usage.slowed_ms, ("hardware_slowdown", "thermal_slowdown", "power_brake")),
        (usage.overheated_ms, ("software_thermal_slowdown",)),
    ):
        slowed = milliseconds / 1000
        if not _persists(record, slowed, in_use):
            continue
        from hwcfg._gpu.card_health import CardHealth
        from hwcfg._preflight.checks.card_rules import card_faults

        shown = [entry for entry in entries if any(map(entry.card.get, flags))]
        seen: dict[str, Any] = {f: True for f in flags if any(e.card.get(f) for e in shown)}
        seen[flags[0]] = True
        (fault,) = card_faults([CardHealth(gpu.gpu, **seen)])
        evidence = (
            f"That lasted for {duration(slowed)} of the {duration(max(in_use, slowed))} in which "
            f"the job used it, in {counted(usage.slowdowns, 'episode')}."
        )
        yield _in_words(fault, gpu, shown[0].time if shown else gpu.used_since or 0, evidence)


def _hangs(record: Record, own: dict[int, Gpu], entries: Sequence[GpuHealth]) -> Iterator[Finding]:
    """Reports the last hang, which is an error if the driver never answered again."""
    hangs = [entry for entry in entries if entry.card["unresponsive"]]
    if not hangs:
        return
    from hwcfg._preflight.finding import found

    hang, has_ended = hangs[-1], entries[-1] is not hangs[-1]
    waited = duration(max((entries[-1].time if has_ended else record.seconds) - hang.time, 0))
    evidence = f"hwcfg waited for {waited}, from {duration(hang.time)} into the run"
    evidence += ", and then it answered." if has_ended else ", and so knows nothing later."
    gpu = record.gpus.get(_index_of(hang))
    fault = found("gpu-driver-unresponsive/card")
    if not gpu:
        message = "The GPU driver stopped answering"
        remedy = _in_words(fault, None, 0, "").remedy.removesuffix(".")
        fault = found("gpu-driver-unresponsive/problem", message=message, remedy=remedy)
    finding = _in_words(fault.as_warning(when=has_ended or not own), gpu, hang.time, evidence)
    # A job that is known to use no GPU is not affected.
    yield finding._replace(severity="note") if record.gpus and not own else finding


def _index_of(entry: GpuHealth) -> int:
    index = entry.card.get("index")
    return index if type(index) is int else -1


def check_gpu_health(record: Record, roles: Roles) -> Iterator[Finding]:
    own = {i: gpu for i, gpu in record.gpus.items() if gpu.used_since is not None or gpu.granted}
    readings: dict[int, list[GpuHealth]] = defaultdict(list)
    hangs: list[GpuHealth] = []
    for entry in record.events:
        if isinstance(entry, GpuHealth):
            (hangs if "unresponsive" in entry.card else readings[_index_of(entry)]).append(entry)
    yield from _hangs(record, own, hangs)
    for index, gpu in sorted(own.items()):
        entries = readings[index]
        faults = _faults(gpu, entries) if len(entries) > 1 else ()
        for finding in (*faults, *_slowdowns(record, gpu, entries)):
            yield finding._replace(ranks=ranks_on(record, roles, gpu))
