"""Runs the examples for TRL, and the TRL rows of scripts/gpu_check.sh, on a tiny model."""

import json
import math
import re
from unittest import mock

import pytest

import hwcfg
from support.models import CONFIGS, save_tiny_checkpoint, script

ROWS = script("gpu_checks.planning")


@pytest.fixture
def checkpoint(tmp_path, one_thread_and_no_lasting_state, monkeypatch):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    monkeypatch.setenv("CI", "1")  # TRL would otherwise report each run to the Hub.
    return save_tiny_checkpoint(tmp_path / "model")


@pytest.fixture
def one_step(run_example, checkpoint, tmp_path):
    """Returns a function that runs an example, and gives its figures before and after the step."""

    def run(trainer, saved):
        flags = "--steps", 1, "--batch", 4, "--held-out", 2, "--out", tmp_path
        last_line = run_example(f"train_{trainer}.py", checkpoint, *flags).splitlines()[-1]
        assert (tmp_path / "checkpoint-1" / saved).exists()
        return map(float, re.fullmatch(r"held-out \w+ from (\S+) to (\S+)", last_line).groups())

    return run


def test_the_sft_example_lowers_the_loss(one_step):
    before, after = one_step("sft", "model.safetensors")
    assert after < before == pytest.approx(math.log(512), abs=0.1)


def test_the_dpo_example_starts_at_its_reference(one_step):
    before, after = one_step("dpo", "model.safetensors")
    assert after <= before == pytest.approx(math.log(2), abs=1e-4)


def test_the_grpo_example_saves_only_adapters(one_step, tmp_path):
    assert all(0 <= reward <= 1 for reward in one_step("grpo", "adapter_model.safetensors"))
    assert not (tmp_path / "checkpoint-1" / "model.safetensors").exists()


def test_the_grpo_example_drops_prompts_that_are_too_long(run_example, checkpoint):
    import datasets
    import trl

    # The tiny tokenizer makes one token of each word, and the plan leaves 16 for a prompt.
    rows = [{"prompt": "ask " * words, "answer": "0"} for words in (15, 16, 17)]
    with (
        mock.patch.object(
            datasets.Dataset, "from_list", return_value=datasets.Dataset.from_list(rows)
        ),
        mock.patch.object(trl.GRPOTrainer, "__init__", side_effect=InterruptedError) as made,
        pytest.raises(InterruptedError),
    ):
        run_example("train_grpo.py", checkpoint, "--held-out", 1)
    given = [*made.call_args.kwargs["train_dataset"], *made.call_args.kwargs["eval_dataset"]]
    assert sorted(len(row["prompt"].split()) for row in given) == [15, 16]


def test_the_gpu_check_keeps_grpos_accumulation_and_evaluates_and_saves(checkpoint):
    import trl

    lengths = {"seq_len": 8, "completion_len": 2, "num_generations": 2}
    batch = {"micro_batch": 2, "grad_accum": 3, "eval_batch": 2}
    plan = hwcfg.plan(checkpoint, trainer="grpo", device="cpu", ram_gib=64, **lengths, **batch)
    step = trl.GRPOTrainer.training_step
    with mock.patch.object(
        trl.GRPOTrainer, "training_step", autospec=True, side_effect=step
    ) as passes:
        script("gpu_checks._planned_run").train_with_trl(str(checkpoint), plan)
    state = json.loads((checkpoint / "out" / "checkpoint-2" / "trainer_state.json").read_text())
    assert passes.call_count == 6
    assert sum("eval_loss" in entry for entry in state["log_history"]) == 2


@pytest.mark.parametrize(("model", "case"), ROWS.TRL_PLANS)
def test_a_trl_row_of_the_gpu_check_fits_on_an_h100_in_two_passes(model, case):
    plan = hwcfg.plan(CONFIGS[model], gpu="H100", **ROWS.plan_keywords(case))
    assert plan.fits and plan.grad_accum == 2


def test_each_trainer_has_a_row_among_the_first_five():
    first = " ".join(list(ROWS.checks())[:5])
    assert re.findall(r"trainer=(\w+)", first) == ["sft", "dpo", "grpo"]


@pytest.mark.parametrize(("estimate", "met"), [(94, False), (96, True), (114, True), (116, False)])
def test_a_trl_row_may_be_5_percent_low_or_15_percent_high(estimate, met):
    model, case = ROWS.TRL_PLANS[0]
    run = {"estimate": estimate, "peak": 100, "reserved": 0, "capacity": 0, "micro_batch": 8}
    card = mock.Mock(total_bytes=80 << 30)
    with (
        mock.patch.multiple(ROWS, require=mock.DEFAULT, _run_plan=lambda *_: run),
        mock.patch.object(hwcfg, "require_gpus", return_value=[card]),
    ):
        assert next(ROWS.plan_row(CONFIGS[model], case | {"gpu": "H100"})).met is met


def test_a_trl_row_is_skipped_without_trl_or_with_an_old_one(installed):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("peft")
    model, case = ROWS.TRL_PLANS[0]
    with (
        mock.patch("importlib.util.find_spec", lambda name: name != "trl"),
        pytest.raises(ROWS.Skipped, match="trl is not installed"),
    ):
        next(ROWS.plan_row(CONFIGS[model], case))
    installed("1.20.0", "trl")
    with pytest.raises(ROWS.Skipped, match=r"needs trl 1\.21 or later"):
        next(ROWS.plan_row(CONFIGS[model], case))
