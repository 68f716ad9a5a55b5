"""One rank of a job that takes everything from plan(): Trainer's two steps and an evaluation.

    torchrun -m gpu_checks._planned_run FOLDER KEYWORDS_AS_JSON

FOLDER holds the checkpoint. The first rank, whose shards are the largest, leaves its outcome there.
"""

import json
import sys
from pathlib import Path
from typing import Any

import hwcfg

OUTCOME = "outcome.json"
CONTEXT_BYTES = 3 << 28  # what a smaller card would lose outside torch's allocator


def train(folder: str, plan: hwcfg.Plan, *, padded: bool) -> None:
    import transformers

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
    if trainer.accelerator.scaler:  # the default overflows at first, and the step is then skipped
        trainer.accelerator.scaler._init_scale = 1.0
    trainer.train()
    trainer.evaluate(samples * plan.eval_batch * plan.world_size)


def main(folder: str, keywords: dict[str, Any]) -> None:
    import torch

    padded = keywords.pop("padded", True)
    plan, device = hwcfg.plan(folder, **keywords), hwcfg.launch().device
    torch.cuda.set_device(device)
    if "gpu_memory_gib" in keywords:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction((plan.capacity_bytes - CONTEXT_BYTES) / total)
    train(folder, plan, padded=padded)
    if hwcfg.launch().rank == 0:
        outcome = {"estimate": plan.memory.peak_bytes, "peak": torch.cuda.max_memory_allocated()}
        Path(folder, OUTCOME).write_text(json.dumps(outcome), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
