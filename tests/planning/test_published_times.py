"""Checks step times against runs on real GPUs. published_times.json credits their authors."""

import statistics

import pytest

import hwcfg
from hwcfg._cost import library_versions
from hwcfg._cost.step_time import FITTED, RANGE
from support import REPOSITORY
from support.models import script

CHECK = script("check_step_times")
RUNS = CHECK.read_runs()
PAGE = (REPOSITORY / "docs" / "step-time.md").read_text(encoding="utf-8").splitlines()
TRACED = ("bert-base-mlm", "vit-b-16")


def test_each_source_is_predicted_from_the_others_as_the_manual_says():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    cases = CHECK.make_cases(RUNS)
    scored = CHECK.held_out_ratios(cases)
    ratios = [ratio for run, ratio in scored if not run.obstacle]
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.15
    assert RANGE[1] / RANGE[0] <= 2.5
    assert sum(map(CHECK.is_in_range, ratios)) >= 0.9 * len(ratios)
    assert all(RANGE[0] * ratio <= 1 for run, ratio in scored if run.obstacle)
    assert tuple(FITTED) == pytest.approx(CHECK.fit_constants(cases), rel=0.05)
    # The rows of traced models move a little with the installed libraries.
    by_formula = [(run, ratio) for run, ratio in scored if run.model not in TRACED]
    for line in CHECK.error_table(by_formula)[2:]:
        name, count, median = line.strip("| ").split(" | ")[:3]
        [published] = [
            row.strip("| ").split(" | ") for row in PAGE if row.startswith(f"| {name} |")
        ]
        if not name.startswith("All"):
            assert published[1] == count
            assert int(published[2][:-1]) == pytest.approx(int(median[:-1]), abs=2)


def can_be_planned(run):
    is_unusual = run.adapters_in_16_bits or run.nf4_in_16_bits or 0 < run.checkpointed_share < 1
    return not (is_unusual or run.model in TRACED or run.settings["precision"] == "16-true")


def test_plans_give_the_times_that_were_scored(monkeypatch):
    installed = library_versions.installed_version
    monkeypatch.setattr(
        library_versions,
        "installed_version",
        lambda library: CHECK.TORCH_OF_THE_RUNS if library == "torch" else installed(library),
    )
    cases = CHECK.make_cases([run for run in RUNS if can_be_planned(run)])
    assert len(cases) > 80
    for case in cases:
        run, seconds = case.run, case.ratio(FITTED) * case.run.step_seconds
        hardware = {"gpu": run.gpu, "gpu_count": run.gpu_count}
        plan = hwcfg.plan(
            run.config, checkpointing=bool(run.checkpointed_share), **hardware | run.settings
        )
        if run.obstacle:
            assert plan.step_seconds is None
            assert plan.step_seconds_range == (pytest.approx(RANGE[0] * seconds), None)
        else:
            assert plan.step_seconds == pytest.approx(seconds), run.at
            assert plan.step_seconds_range == pytest.approx([end * seconds for end in RANGE])
