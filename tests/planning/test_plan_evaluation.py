"""Tests the evaluation batch size that a plan gives Trainer."""

import gc

import pytest

import hwcfg
from support.models import CONFIGS, GIB, script, tiny
from support.plans import lines, remedy_changes

LLAMA = CONFIGS["llama-8b"]  # its vocabulary is 128,256
LORA = {"gpu": "H100", "lora_rank": 8}
WIDE = tiny("llama", vocab_size=8000, num_attention_heads=2)
SEQ_LEN = 64


def test_a_micro_batch_of_one_is_evaluated_in_batches_of_one():
    plan = hwcfg.plan(LLAMA, gpu="rtx 4090", lora_rank=8)
    arguments = plan.hf_args()
    assert plan.fits and plan.micro_batch == arguments["per_device_eval_batch_size"] == 1
    assert arguments["eval_accumulation_steps"] == 1 and "prediction_loss_only" not in arguments


def test_evaluation_needs_the_full_logits_even_with_the_chunked_loss():
    plan = hwcfg.plan(LLAMA, **LORA, loss="chunked", checkpointing=True, seq_len=8192)
    # A sequence's logits in bfloat16, in float32 and as log-probabilities take 9.8 GiB.
    room = (plan.memory.peak_bytes - plan.memory.breakdown["weights"]) / GIB
    assert plan.fits and plan.micro_batch > plan.eval_batch == room // 9.8


@pytest.mark.parametrize("trainer", ["trainer", "sft", "dpo", "grpo"])
@pytest.mark.parametrize("recipe", [{}, {"lora_rank": 8}], ids=["full", "lora"])
def test_the_eval_batch_is_the_largest_that_stays_within_the_training_peak(trainer, recipe):
    job = {"seq_len": 512, "micro_batch": 8, "grad_accum": 2, "checkpointing": False}
    job |= {"trainer": trainer, "precision": "bf16-true"} | recipe
    plan = hwcfg.plan(CONFIGS["llama-1.1b"], gpu_memory_gib=288, **job)
    training, chosen, larger = (
        hwcfg.estimate_memory(CONFIGS["llama-1.1b"], **job, eval_batch=size)
        for size in (None, plan.eval_batch, plan.eval_batch + (plan.num_generations or 1))
    )
    assert plan.eval_batch > plan.micro_batch
    assert plan.memory.peak_bytes == chosen.peak_bytes == training.peak_bytes < larger.peak_bytes
    assert larger.peak_moment == "evaluation"


def test_trls_eval_batch_leaves_room_for_the_logits_that_compute_metrics_gets():
    job = LORA | {"trainer": "sft", "micro_batch": 32, "checkpointing": True}
    plan = hwcfg.plan(LLAMA, **job)
    # A sequence's logits and their gathered copy take 1 GiB, and the weights leave 55 GiB.
    assert 32 < plan.eval_batch < 55
    assert "for compute_metrics" in lines(plan, f"eval_batch={plan.eval_batch}")[0]


def test_grpo_does_not_fit_if_its_smallest_evaluation_does_not():
    job = {"trainer": "grpo", "lora_rank": 8, "seq_len": 32768, "completion_len": 32000}
    job |= {"model": CONFIGS["qwen2-0.5b"], "global_batch": 8, "gpu_memory_gib": 16}
    plan = hwcfg.plan(**job)
    assert not plan.fits and plan.memory.peak_moment == "evaluation"
    offered = remedy_changes(lambda: hwcfg.plan(**job))
    assert {"seq_len": 16384, "completion_len": 16000} in offered
    assert all(hwcfg.plan(**job | changes).fits for changes in offered)


def test_the_peak_is_the_evaluations_if_one_sequences_logits_exceed_training():
    job = LORA | {"loss": "chunked", "checkpointing": True, "seq_len": 8192, "micro_batch": 1}
    plan = hwcfg.plan(LLAMA, **job)
    assert plan.fits and (plan.eval_batch, plan.memory.peak_moment) == (1, "evaluation")
    assert plan.memory.breakdown["logits"] == 8192 * 128_256 * 10
    assert "at its peak in an evaluation" in str(plan) and "an evaluation peaks at" in str(plan)


def test_with_no_room_for_logits_only_the_loss_is_evaluated(installed):
    plan = hwcfg.plan(LLAMA, **LORA, loss="chunked", seq_len=65536)
    assert plan.fits and plan.hf_args()["prediction_loss_only"] is True
    assert "prediction_loss_only" in lines(plan, "evaluation")[0]
    installed("5.10.1")  # this version's Trainer does not ask Liger to skip the logits
    with pytest.raises(RuntimeError, match=r"without the full logits needs transformers 5\.17"):
        plan.hf_args()


def test_a_large_pinned_eval_batch_does_not_fit_even_with_the_chunked_loss():
    job = LORA | {"loss": "chunked", "seq_len": 65536, "micro_batch": 1}
    assert hwcfg.plan(LLAMA, **job, eval_batch=1).fits
    assert not hwcfg.plan(LLAMA, **job, eval_batch=64).fits


def test_the_logits_of_every_rank_are_gathered_on_each():
    job = LORA | {"checkpointing": True, "micro_batch": 8, "grad_accum": 1}
    one, sixteen, many = (hwcfg.plan(LLAMA, **job, world_size=n) for n in (1, 16, 256))
    # A sequence's logits take 0.49 GiB, and 55 GiB are left beside the weights.
    assert sixteen.eval_batch == 6 < one.eval_batch
    assert many.fits and "preprocess_logits_for_metrics" in lines(many, "evaluation")[0]


def test_a_plan_does_not_fit_if_its_pinned_eval_batch_does_not():
    job = {"gpu": "rtx 4090", "lora_rank": 8}
    plan = hwcfg.plan(LLAMA, **job, eval_batch=8)
    assert not plan.fits and "an evaluation would peak at" in lines(plan, "fits=False")[0]
    assert lines(plan, "would fit")[0] == "eval_batch=1"
    assert hwcfg.plan(LLAMA, **job, eval_batch=2).hf_args()["per_device_eval_batch_size"] == 2


def test_a_loss_only_evaluation_may_be_larger_than_the_micro_batch():
    """16 sequences' logits take 157 GiB, but a checkpointed training pass of 16 would fit."""
    job = LORA | {"gpu": "H200", "loss": "chunked", "seq_len": 8192}
    assert hwcfg.plan(LLAMA, **job, micro_batch=16, checkpointing=True).fits
    plan = hwcfg.plan(LLAMA, **job, eval_batch=16)
    assert plan.fits and plan.eval_loss_only and plan.micro_batch < 16


def run_evaluation(plan, folder):
    """Evaluates with the real Trainer. Returns peak bytes without the weights, and predictions."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    counter, tokens, predicted = script("check_sharding").live_bytes_counter(), [1] * SEQ_LEN, []
    with counter:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**WIDE), dtype=plan.dtype
        )
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, **plan.hf_args(), disable_tqdm=True),
            compute_metrics=lambda outputs: predicted.append(outputs.predictions) or {},
            # Everything is on the CPU here, so the counter would count the gathered NumPy arrays as
            # if they were GPU tensors. argmax keeps them small.
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        )
        gc.collect()
        weights = counter.peak = counter.live
        trainer.evaluate([{"input_ids": tokens, "labels": tokens}] * 8)
    return counter.peak - weights, predicted[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_the_evaluation_estimate_matches_the_real_trainer(
    precision, tmp_path, one_thread_and_no_lasting_state
):
    job = {"seq_len": SEQ_LEN, "precision": precision, "device": "cpu"}
    plan = hwcfg.plan(WIDE, **job, micro_batch=1, eval_batch=8)
    peak, predictions = run_evaluation(plan, tmp_path)
    assert predictions.shape == (8, SEQ_LEN)
    parts = plan.memory.breakdown
    counted = plan.memory.peak_bytes - parts["weights"] - parts["optimizer"]
    assert plan.memory.peak_moment == "evaluation"
    assert counted == pytest.approx(peak, rel=0.02)
