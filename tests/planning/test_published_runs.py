"""Compares estimates with runs on real GPUs. published_runs.json credits their authors."""

import statistics

import pytest

import hwcfg
from support.models import script

RUNS = script("check_published_runs").read_runs()
MEASURED = [run for run in RUNS if run.allocated_bytes]


@pytest.mark.parametrize(("plain", "count", "limit"), [(True, 54, 0.02), (False, 24, 0.05)])
def test_the_median_error_is_small(plain, count, limit):
    errors = [abs(run.error()) for run in MEASURED if ("loss" not in run.settings) == plain]
    assert len(errors) == count
    assert statistics.median(errors) <= limit


@pytest.mark.parametrize("run", MEASURED, ids=lambda run: f"{run.gpu}-{run.allocated_bytes}")
def test_every_estimate_is_close_to_its_measured_peak(run):
    assert run.error() >= -0.05
    assert run.error() <= 0.08 or run.quantizes_experts()


def fits(run):
    return hwcfg.plan(
        run.config,
        global_batch_tokens=run.settings["seq_len"] * run.settings["micro_batch"],
        gpu_count=1,
        gpu_memory_gib=run.gpu_mib / 1024,
        **run.settings,
    ).fits


def test_no_t4_run_that_ran_out_of_memory_is_planned_to_fit():
    failed = [run for run in RUNS if run.gpu == "T4" and not run.completed]
    assert [fits(run) for run in failed] == [False] * 4


def test_every_t4_run_with_a_measured_peak_is_planned_to_fit():
    """plan() refuses float16 weights, so those runs are only compared with a T4's budget."""
    budget = hwcfg.plan(1, gpu="T4").budget_bytes
    for run in (run for run in MEASURED if run.gpu == "T4"):
        assert hwcfg.estimate_memory(run.config, **run.settings).peak_bytes <= budget
        assert run.settings["precision"] == "16-true" or fits(run)
