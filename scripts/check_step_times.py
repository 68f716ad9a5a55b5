"""Scores the predicted step times against tests/planning/published_times.json.

Each source is scored with constants that were fitted on all the others. The script also prints the
constants that fit all sources together, which are the ones that hwcfg uses. It needs the trace
extra, since a few of the models have no formula.
"""

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hwcfg._cost.library_versions import InstalledVersions
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.step_time import RANGE, Efficiency, links_in_a_node_matter, step_seconds
from hwcfg._cost.step_work import StepWork, step_work
from hwcfg._cost.training_rates import TrainingRates, training_rates
from hwcfg._cost.workload import Workload, read_workload
from hwcfg._gpu.cards import card_named
from hwcfg._model.description import Model
from hwcfg._model.sources import describe

TABLE = Path(__file__).resolve().parents[1] / "tests" / "planning" / "published_times.json"
TORCH_OF_THE_RUNS = (2, 8)
_FIRST_GUESS = Efficiency(matmul=1.0, attention=0.5, bandwidth=1.0, launch_seconds=10e-6)
_LARGEST = Efficiency(matmul=1.0, attention=1.0, bandwidth=1.0, launch_seconds=1.0)
_FIRST_FACTOR, _LAST_FACTOR = 1.5, 1.002
_MOVES = [move for move in itertools.product((-1, 0, 1), repeat=4) if move.count(0) in (2, 3)]


class TimedRun(NamedTuple):
    """A training run on real GPUs. `settings` are keywords of estimate_memory().

    The last three fields say how a run differs from any that those keywords can state.
    """

    source: str
    at: str
    model: str
    config: dict[str, Any]
    settings: dict[str, Any]
    gpu: str
    gpu_count: int
    compiled: bool
    checkpointed_share: float
    step_seconds: float
    link: str | None = None
    adapters_in_16_bits: bool = False
    nf4_in_16_bits: bool = False
    older_attention: bool = False

    @property
    def can_be_planned(self) -> bool:
        """Whether plan() has keywords for all of the run's settings."""
        is_blend = 0 < self.checkpointed_share < 1
        in_16_bits = self.adapters_in_16_bits or self.nf4_in_16_bits
        return not (is_blend or in_16_bits or self.settings["precision"] == "16-true")

    @property
    def obstacle(self) -> str | None:
        """What a plan would give only a best case for."""
        if card_named(self.gpu).as_gpu().vendor != "nvidia":
            return "AMD's cards"
        return {"pcie": "Several GPUs over PCIe", "network": "Several nodes"}.get(self.link or "")


class Case(NamedTuple):
    """A run with its work. If only some layers were checkpointed, it is a blend of two steps."""

    run: TimedRun
    model: Model
    shares_and_work: list[tuple[float, StepWork]]
    rates: TrainingRates
    link_bandwidth: float | None

    def ratio(self, fit: Efficiency) -> float:
        """Returns the predicted time divided by the measured one."""
        predicted = sum(
            share * step_seconds(work, self.rates, self.link_bandwidth, fit)
            for share, work in self.shares_and_work
        )
        return predicted / self.run.step_seconds


def read_runs() -> list[TimedRun]:
    table = json.loads(TABLE.read_text(encoding="utf-8"))
    runs = []
    for source in table["sources"]:
        for own in source["runs"]:
            row = source["shared"] | own
            facts = {name: row.pop(name) for name in TimedRun._fields if name in row}
            config = table["configs"][facts["model"]]
            runs.append(TimedRun(source["repository"], config=config, settings=row, **facts))
    return runs


def make_cases(runs: Sequence[TimedRun]) -> list[Case]:
    configs = {run.model: run.config for run in runs}
    models = {name: describe(config, "auto", None) for name, config in configs.items()}
    return [_case(run, models[run.model]) for run in runs]


def _case(run: TimedRun, model: Model) -> Case:
    card, settings = card_named(run.gpu), run.settings
    gpu = card.as_gpu()
    workload = read_workload(model, settings)._replace(ampere_or_later=bool(gpu.bf16))
    blend = []
    for share, is_on in ((run.checkpointed_share, True), (1 - run.checkpointed_share, False)):
        if share:
            blend.append((share, _work(run, model, workload._replace(checkpointing=is_on))))
    if run.nf4_in_16_bits:
        workload = workload._replace(precision="16-true")
    rates = training_rates(gpu, workload, InstalledVersions(torch=TORCH_OF_THE_RUNS))
    assert rates, run.gpu
    if run.link == "pcie" and not any(links_in_a_node_matter(work, rates) for _, work in blend):
        run = run._replace(link=None)
    bandwidths = {"nvlink": card.nvlink_bandwidth, "pcie": card.pcie_bandwidth}
    return Case(run, model, blend, rates, bandwidths.get(run.link or ""))


def _work(run: TimedRun, model: Model, workload: Workload) -> StepWork:
    step, micro_batch = TrainingStep(model, workload), run.settings["micro_batch"]
    if run.adapters_in_16_bits:
        step.states.settings = step.states.settings._replace(trainable_itemsize=2)
    work = step_work(step, micro_batch, run.settings["grad_accum"])
    if run.nf4_in_16_bits:
        tokens, products = micro_batch * run.settings["seq_len"], 2 + workload.checkpointing
        work.micro_batch.flops_16bit = 2 * products * tokens * step.states.counts.quantized
        work.micro_batch.flops_float32 -= work.micro_batch.flops_16bit
    return work


def fit_constants(cases: Sequence[Case]) -> Efficiency:
    """Minimises the errors' absolute logarithms, by scaling one or two constants at a time."""
    cases = [case for case in cases if not (case.run.obstacle or case.run.older_attention)]

    def loss(fit: Efficiency) -> float:
        return sum(abs(math.log(case.ratio(fit))) for case in cases)

    best, factor = _FIRST_GUESS, _FIRST_FACTOR
    while factor > _LAST_FACTOR:
        nearby = [
            Efficiency(*(min(value * factor**power, most) for value, power, most in parts))
            for parts in (zip(best, move, _LARGEST, strict=True) for move in _MOVES)
        ]
        before, best = best, min((best, *nearby), key=loss)
        if best == before:
            factor = math.sqrt(factor)
    return best


def held_out_fits(cases: Sequence[Case]) -> dict[str, Efficiency]:
    """Returns, for each source, the constants that fit all the others."""
    return {
        source: fit_constants([case for case in cases if case.run.source != source])
        for source in {case.run.source for case in cases}
    }


def score(cases: Sequence[Case], fits: dict[str, Efficiency]) -> list[tuple[TimedRun, float]]:
    return [(case.run, case.ratio(fits[case.run.source])) for case in cases]


def cases_by_size(cases: Sequence[Case]) -> list[Case]:
    """Returns the dense decoders' runs as a plan sees them if it is given only their size."""
    return [
        _case(case.run, describe(case.model.parameters / 1e9, "auto", None))
        for case in cases
        if case.run.can_be_planned and case.model.method == "formula" and not case.model.experts
    ]


def is_in_range(ratio: float) -> bool:
    return RANGE[0] <= 1 / ratio <= RANGE[1]


def _groups(
    scored: Sequence[tuple[TimedRun, float]], name_of: Callable[[TimedRun], str | None]
) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = {}
    for run, ratio in scored:
        if name := name_of(run):
            groups.setdefault(name, []).append(ratio)
    return groups


def error_table(
    scored: Sequence[tuple[TimedRun, float]], by_size: Sequence[tuple[TimedRun, float]]
) -> list[str]:
    predicted = [(run, ratio) for run, ratio in scored if not run.obstacle]
    groups = _groups(predicted, lambda run: run.source)
    groups |= _groups(predicted, lambda _: "All")
    groups |= _groups(predicted, lambda run: None if run.compiled else "All without compiling")
    plannable = "All that `plan()` has keywords for"
    groups |= _groups(predicted, lambda run: plannable if run.can_be_planned else None)
    sized = "The dense decoders among those, given only their size"
    groups |= _groups(by_size, lambda run: None if run.obstacle else sized)
    lines = ["| Runs | Count | Median absolute error | Lowest | Highest | In the range |"]
    lines.append("|---|---|---|---|---|---|")
    for name, ratios in groups.items():
        errors = [ratio - 1 for ratio in ratios]
        lines.append(
            f"| {name} | {len(ratios)} | {statistics.median(map(abs, errors)):.0%} | "
            f"{min(errors):+.0%} | {max(errors):+.0%} | {sum(map(is_in_range, ratios))} |"
        )
    return lines


def best_case_table(scored: Sequence[tuple[TimedRun, float]]) -> list[str]:
    lines = ["| Runs | Count | Measured time / best case |", "|---|---|---|"]
    for name, ratios in _groups(scored, lambda run: run.obstacle).items():
        factors = [1 / (RANGE[0] * ratio) for ratio in ratios]
        lines.append(f"| {name} | {len(ratios)} | {min(factors):.1f} to {max(factors):.1f} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="also print every run's error")
    each = parser.parse_args().each
    cases = make_cases(read_runs())
    fits = held_out_fits(cases)
    scored, by_size = score(cases, fits), score(cases_by_size(cases), fits)
    for run, ratio in scored if each else ():
        print(f"{ratio - 1:+6.0%}  {run.source}  {run.model}  {run.gpu}  {run.at}")
    print(*error_table(scored, by_size), "", *best_case_table(scored), "", sep="\n")
    print(fit_constants(cases))


if __name__ == "__main__":
    main()
