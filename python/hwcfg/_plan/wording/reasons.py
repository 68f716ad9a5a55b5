"""Lists a decision's reasons: its choices, warnings, assumptions, verdict and remedies."""

from collections.abc import Iterable, Iterator

from hwcfg._base.units import format_gib
from hwcfg._cost.headroom import HOST_HEADROOM_PERCENT
from hwcfg._cost.host_ram import ONE_RANK_UPCASTS
from hwcfg._cost.library_versions import release_name
from hwcfg._plan.choices.decision import Decision
from hwcfg._plan.choices.search import Option
from hwcfg._plan.timing import Timing
from hwcfg._plan.wording.reason import Reason, Spelling, describe_budget, listed_choices
from hwcfg._plan.wording.remedies import describe_remedy
from hwcfg._plan.wording.timing import describe_timing
from hwcfg._plan.wording.warnings import list_warnings

_HOST_MOMENTS = {
    "loading": "loading with model_args()",
    "upcasting": f"before {release_name('accelerate', ONE_RANK_UPCASTS)} every rank makes its own "
    "float32 copy of the model, so loading",
    "saving": "saving a checkpoint",
}


def list_reasons(
    decision: Decision, timing: Timing, assumptions: Iterable[str], spell: Spelling
) -> Iterator[Reason]:
    job = decision.option.job
    yield Reason("model", "model", "", job.model.headline)
    for name, text in list_warnings(decision):
        yield Reason("warning", name, "", text)
    yield from listed_choices(decision.choices)
    for name, text in describe_timing(timing, job, fits=decision.fits):
        yield Reason("fact", name, "", text)
    if decision.option.host_ram.node_bytes:
        yield Reason("fact", "host RAM", "", _host_ram(decision.option))
    for text in assumptions:
        yield Reason("assumption", "assumes", "", text)
    yield Reason("verdict", "fits", str(decision.fits), _verdict(decision))
    for remedy in decision.remedies:
        yield Reason("remedy", "would fit", "", describe_remedy(remedy, job, spell))


def _host_ram(option: Option) -> str:
    ram, (node_bytes, rank_bytes, moment) = option.job.machine.ram, option.host_ram
    need = f"{_HOST_MOMENTS[moment]} takes {format_gib(node_bytes)} per node"
    if option.exceeds_ulimit:
        limit = format_gib(ram.own_bytes or 0)
        return f"{need} and {format_gib(rank_bytes)} in one process, but ulimit allows {limit}"
    if ram.shared_bytes:
        return (
            f"{need}; a node has {format_gib(ram.shared_bytes)}, of which "
            f"{HOST_HEADROOM_PERCENT}% is left for the system"
        )
    return f"{need}; give ram_gib to have that checked"


def _verdict(decision: Decision) -> str:
    option, machine = decision.option, decision.option.job.machine
    clauses = []
    if option.job.too_long:
        clauses.append("seq_len is longer than the model's position table")
    if not option.fits_host:
        task = "save" if option.host_ram.moment == "saving" else "load"
        clauses.append(f"the host has too little RAM to {task} the model")
    evaluation_peak = decision.evaluation.peak_bytes or 0
    if evaluation_peak > option.peak_bytes:
        verb = "peaks" if decision.evaluation.fits else "would peak"
        clauses.append(f"an evaluation {verb} at {format_gib(evaluation_peak)}")

    whose = "per GPU"
    if machine.in_ram:
        whose = "of RAM per rank" if machine.local_ranks > 1 else "of RAM"
    if any(card.limit_bytes == machine.capacity_bytes for card in machine.cards):
        whose = "that MPS allows a process"
    budget = describe_budget(machine, machine.budget_bytes, machine.capacity_bytes, whose)
    return "; ".join([*clauses, f"training peaks at {format_gib(option.peak_bytes)}, and {budget}"])
