"""Runs one rank of a job configured only by plan(): a few steps of its trainer and an evaluation.

    python -m gpu_checks._planned_run FOLDER KEYWORDS_AS_JSON   # or under torchrun

FOLDER contains the checkpoint. Rank 0, whose shards are the largest, writes its measurements there.
A rank that fails writes its error there.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import hwcfg
from _trl_job import config_for, trainer_for

OUTCOME, ERROR = "outcome.json", "error.txt"
# Forward and backward passes per optimizer step. Two are enough, because the second starts with the
# gradients already allocated, as every later pass does.
PASSES = 2
STEPS = 3
CONTEXT_BYTES = 3 << 28  # memory that a smaller GPU would spend outside torch's allocator


def _take_every_step(trainer: Any) -> None:
    """The default loss scale overflows at first, and the optimizer step would then be skipped."""
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler._init_scale = 1.0


def _time_steps(trainer: Any) -> list[float]:
    """Returns a list that gets the time at which each optimizer step ends."""
    import torch
    import transformers

    ends: list[float] = []

    def note_end(*_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_step_end = note_end
    trainer.add_callback(clock)
    return ends


def train(folder: str, plan: hwcfg.Plan, *, padded: bool) -> float:
    """Returns the time of the last step. The ones before it compile kernels and fill caches."""
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **plan.hf_args(),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plan.model_args())
    if plan.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
    assert plan.seq_len
    tokens = [1] * plan.seq_len
    mask = [*tokens[1:], 0 if padded else 1]
    samples = [{"input_ids": tokens, "labels": tokens, "attention_mask": mask}]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples * STEPS * plan.global_batch
    )
    _take_every_step(trainer)
    ends = _time_steps(trainer)
    trainer.train()
    trainer.evaluate(samples * plan.eval_batch * plan.world_size)
    return ends[-1] - ends[-2]


def shortened(model: object, keywords: dict[str, Any], plan: hwcfg.Plan) -> hwcfg.Plan:
    """Returns the plan with no more passes in a step than its peak needs."""
    pins = {name: getattr(plan, name) for name in ("zero", "checkpointing", "micro_batch")}
    pins |= {"grad_accum": min(plan.grad_accum, PASSES), "global_batch": None}
    return hwcfg.plan(model, **keywords | pins)


def train_with_trl(folder: str, plan: hwcfg.Plan) -> None:
    """Loads, trains, evaluates and saves. It keeps grad_accum, on which GRPO's memory depends."""
    trainer = trainer_for(plan, folder, config_for(plan, f"{folder}/out", save_steps=2))
    _take_every_step(trainer)
    trainer.train()


def main(folder: str, keywords: dict[str, Any]) -> None:
    import torch

    padded = keywords.pop("padded")
    plan, device = hwcfg.plan(folder, **keywords), hwcfg.launch().device
    if not plan.fits:
        raise RuntimeError(f"the rank's own plan does not fit: {' '.join(plan.reasons)}")
    torch.cuda.set_device(device)
    if "gpu_memory_gib" in keywords:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction((plan.capacity_bytes - CONTEXT_BYTES) / total)
    seconds = None
    if plan.trainer == "trainer":
        seconds = train(folder, shortened(folder, keywords, plan), padded=padded)
    else:
        train_with_trl(folder, plan)
    if hwcfg.launch().rank == 0:
        outcome = {
            "estimate": plan.memory.peak_bytes,
            "peak": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "capacity": plan.capacity_bytes,
            "micro_batch": plan.micro_batch,
            "step_seconds": seconds,
        }
        Path(folder, OUTCOME).write_text(json.dumps(outcome), encoding="utf-8")


if __name__ == "__main__":
    try:
        main(sys.argv[1], json.loads(sys.argv[2]))
    except Exception as error:
        Path(sys.argv[1], ERROR).write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        raise
