"""Runs one rank of a job configured only by plan(): two steps of its trainer and an evaluation.

    python -m gpu_checks._planned_run FOLDER KEYWORDS_AS_JSON   # or under torchrun

FOLDER contains the checkpoint. Rank 0, whose shards are the largest, writes its measurements there.
A rank that fails writes its error there.
"""

import json
import sys
from pathlib import Path
from typing import Any

import hwcfg
from _trl_job import config_for, trainer_for

OUTCOME, ERROR = "outcome.json", "error.txt"
# Forward and backward passes per optimizer step. Two are enough, because the second starts with the
# gradients already allocated, as every later pass does.
PASSES = 2
CONTEXT_BYTES = 3 << 28  # memory that a smaller GPU would spend outside torch's allocator


def _take_every_step(trainer: Any) -> None:
    """The default loss scale overflows at first, and the optimizer step would then be skipped."""
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler._init_scale = 1.0


def train(folder: str, plan: hwcfg.Plan, *, padded: bool) -> None:
    import transformers

    plan = plan._replace(grad_accum=min(plan.grad_accum, PASSES))
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True, **plan.hf_args()
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plan.model_args())
    if plan.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
    assert plan.seq_len
    tokens = [1] * plan.seq_len
    mask = [*tokens[1:], 0 if padded else 1]
    samples = [{"input_ids": tokens, "labels": tokens, "attention_mask": mask}]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples * 2 * plan.global_batch)
    _take_every_step(trainer)
    trainer.train()
    trainer.evaluate(samples * plan.eval_batch * plan.world_size)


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
    if plan.trainer == "trainer":
        train(folder, plan, padded=padded)
    else:
        train_with_trl(folder, plan)
    if hwcfg.launch().rank == 0:
        outcome = {
            "estimate": plan.memory.peak_bytes,
            "peak": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "capacity": plan.capacity_bytes,
            "micro_batch": plan.micro_batch,
        }
        Path(folder, OUTCOME).write_text(json.dumps(outcome), encoding="utf-8")


if __name__ == "__main__":
    try:
        main(sys.argv[1], json.loads(sys.argv[2]))
    except Exception as error:
        Path(sys.argv[1], ERROR).write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        raise
