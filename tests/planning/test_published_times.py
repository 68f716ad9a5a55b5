"""Checks step times against runs on real GPUs. published_times.json credits their authors."""

import re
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
    fits = CHECK.held_out_fits(cases)
    scored = CHECK.score(cases, fits)
    ratios = [ratio for run, ratio in scored if not run.obstacle]
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.15
    assert RANGE[1] / RANGE[0] <= 2.5
    assert sum(map(CHECK.is_in_range, ratios)) >= 0.9 * len(ratios)
    assert all(RANGE[0] * ratio <= 1 for run, ratio in scored if run.obstacle)
    assert tuple(FITTED) == pytest.approx(CHECK.fit_constants(cases), rel=0.05)
    by_size = CHECK.score(CHECK.cases_by_size(cases), fits)
    for line in (*CHECK.error_table(scored, by_size)[2:], *CHECK.best_case_table(scored)[2:]):
        name, count, *figures = line.strip("| ").split(" | ")
        [published] = [row.strip("| ") for row in PAGE if row.startswith(f"| {name} | {count} |")]
        # The traced models' work moves a little with the installed libraries.
        ours, theirs = numbers_in(figures), numbers_in(published.split(" | ")[2:])
        assert ours == pytest.approx(theirs, abs=2 if "%" in line else 0.2), name


def numbers_in(cells):
    return [float(number) for number in re.findall(r"-?[0-9.]+", " ".join(cells))]


def test_plans_give_the_times_that_were_scored(monkeypatch):
    installed = library_versions.installed_version
    monkeypatch.setattr(
        library_versions,
        "installed_version",
        lambda library: CHECK.TORCH_OF_THE_RUNS if library == "torch" else installed(library),
    )
    cases = CHECK.make_cases(
        [run for run in RUNS if run.can_be_planned and run.model not in TRACED]
    )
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
