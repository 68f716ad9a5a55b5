"""Checks the held-out results in docs/accuracy.md. held_out_runs.json credits the runs' authors.

If an estimate changes, publish the new figures. Fitting it to these runs would spoil them.
Traces are slow, so only a few are made here. `check_published_runs.py --held-out` makes them all.
"""

import json

import pytest

from support import REPOSITORY
from support.models import script

CHECK = script("check_published_runs")
RUNS = CHECK.read_runs(CHECK.HELD_OUT)
PAGE = (REPOSITORY / "docs" / "accuracy.md").read_text(encoding="utf-8").splitlines()


def runs_of(group, **settings):
    return [run for run in RUNS if run.group == group and settings.items() <= run.settings.items()]


def published_row(group):
    [line] = [line for line in PAGE if line.startswith(f"| {group} |")]
    return line.strip("| ").split(" | ")[1:]


@pytest.fixture
def tracer():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")


def test_every_run_is_published_or_left_out_for_a_reason():
    left_out = json.loads(CHECK.HELD_OUT.read_text(encoding="utf-8"))["left_out"]
    assert [len(sources) for sources in left_out.values()] == [8, 3, 3]
    assert (sum(bool(run.allocated_bytes) for run in RUNS), len(RUNS)) == (30, 81)
    for group in {run.group for run in RUNS}:
        runs, row = runs_of(group), published_row(group)
        assert len(runs) == sum(map(int, row[:1] if runs[0].allocated_bytes else row)), group


@pytest.mark.parametrize(
    "group", ["FSDP2 in mixed precision", "LoRA under FSDP1", "Under `torch.compile`", "Under NeMo"]
)
def test_the_formulas_have_the_published_errors(group):
    assert CHECK.error_table((group, run.error()) for run in runs_of(group))[-1] in PAGE


@pytest.mark.parametrize("group", ["fsdp_qlora", "prime-rl"])
def test_plans_by_formula_have_the_published_verdicts(group):
    assert CHECK.verdict_table((run, run.plan()) for run in runs_of(group))[-1] in PAGE


def test_the_run_that_failed_is_not_planned_to_fit():
    assert [run.plan().fits for run in RUNS if not run.completed] == [False]


@pytest.mark.usefixtures("tracer")
@pytest.mark.parametrize(
    ("group", "extremes"),
    [("ViT-B/16, traced", [(128, 1), (8, 2)]), ("ResNet-50, traced", [(8, 1), (256, 2)])],
)
def test_traces_have_the_published_lowest_and_highest_errors(group, extremes):
    for (batch, ranks), published in zip(extremes, published_row(group)[-2:], strict=True):
        runs = runs_of(group, micro_batch=batch)
        [run] = [run for run in runs if run.settings.get("world_size", 1) == ranks]
        # A trace follows the installed libraries, so it can move a little with their releases.
        assert 100 * run.error() == pytest.approx(float(published.rstrip("%")), abs=0.5)


@pytest.mark.usefixtures("tracer")
def test_traced_plans_on_each_side_of_the_budget_fill_the_card():
    runs = [runs_of("milabench", precision="32-true", micro_batch=batch)[0] for batch in (128, 72)]
    plans = [(run, run.plan()) for run in runs]
    assert [plan.fits for _, plan in plans] == [True, False]
    for line in CHECK.headroom_table(plans)[2:]:
        verdict, _, *spans = line.strip("| ").split(" | ")
        for span, published in zip(spans, published_row(verdict)[1:], strict=True):
            lowest, highest = map(float, published.replace("%", "").split(" to "))
            assert lowest <= float(span.partition("%")[0]) <= highest
