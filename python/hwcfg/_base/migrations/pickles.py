"""Fills in the fields that a record lacks if an earlier release pickled it."""

from typing import Any

# Each value is what the releases without that field always did.
_ESTIMATE_FIELDS = {"method": "formula", "assumptions": ()}
_PLAN_FIELDS = {
    "seq_len": None,
    "optimizer": "adamw",
    "loss": "plain",
    "keep_logits": False,
    "attention_mask": True,
    "lora_rank": None,
    "lora_targets": "all-linear",
    "lora_dropout": 0.0,
    "quantization": None,
    "task_type": None,
    "host_bytes": None,
    "prequantized": False,
    "dequantize": False,
    "eval_batch": 1,
    "eval_loss_only": False,
    "described": True,
    "ddp": False,
    "assumptions": (),
    "lora_modules_to_save": (),
    "trainer": "trainer",
    "beta": None,
    "precompute_ref_log_probs": False,
    "completion_len": None,
    "num_generations": None,
    "generation_batch_size": None,
    "step_flops": None,
    "peak_flops": None,
    "step_seconds": None,
    "step_seconds_range": (None, None),
    "tokens": None,
    "run_seconds_range": (None, None),
}


def upgrade_estimate(state: dict[str, Any]) -> dict[str, Any]:
    return _ESTIMATE_FIELDS | state


def upgrade_plan(state: dict[str, Any]) -> dict[str, Any]:
    return _PLAN_FIELDS | state
