"""Trains sharded plans with the real Trainer, accelerate and FSDP2, on two CPU ranks.

    python scripts/trainer_check.py [RECIPE ...]

Each recipe is loaded with model_args() and lora_args(), and trained with hf_args(), at stages 0, 2
and 3. It passes if every layer is sharded and the losses are those of stage 0. To check another
version of transformers, put it first on PYTHONPATH.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from typing import Any

import hwcfg

RECIPES: dict[str, dict[str, Any]] = {
    "mixed": {"precision": "bf16-mixed", "checkpointing": True},
    "true": {"precision": "bf16-true"},
    "foreach": {"precision": "32-true", "optimizer": "adamw-foreach"},
    "lora": {"precision": "bf16-true", "lora_rank": 4},
    "lora-mixed": {"precision": "bf16-mixed", "lora_rank": 4},
    "qlora": {"precision": "bf16-true", "lora_rank": 4, "quantization": "nf4-double"},
}
TINY_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 128,
}
SEQ_LEN, GLOBAL_BATCH, STEPS = 16, 4, 4
TOLERANCE = 0.02  # of a loss, for 16-bit arithmetic in another order


def train(folder: str, recipe: dict[str, Any], zero: int) -> tuple[list[float], bool]:
    """The losses, and whether each layer was sharded."""
    import accelerate
    import peft
    import torch
    import transformers
    from torch.distributed.fsdp import FSDPModule

    plan = hwcfg.plan(
        folder, seq_len=SEQ_LEN, global_batch=GLOBAL_BATCH, micro_batch=1, zero=zero, **recipe
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        arguments = transformers.TrainingArguments(
            **plan.hf_args(),
            output_dir=folder,
            max_steps=STEPS,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
    if zero:  # accelerate uses FSDP only on GPUs, though torch's runs on CPUs too
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plan.model_args())
    layers = list(model.model.layers)
    torch.manual_seed(0)
    if plan.lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
    counting = torch.arange(GLOBAL_BATCH)[:, None] + torch.arange(SEQ_LEN)
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, all(isinstance(layer, FSDPModule) for layer in layers)


def run_rank(folder: str, names: list[str]) -> int:
    import torch
    import torch.distributed as dist
    import transformers

    dist.init_process_group("gloo")
    transformers.logging.disable_progress_bar()
    if dist.get_rank() == 0:
        print(f"transformers {transformers.__version__}")
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA))
        model.to(torch.bfloat16).save_pretrained(folder)
    dist.barrier()
    failures = 0
    for name in names:
        expected, _ = train(folder, RECIPES[name], 0)
        for zero in (2, 3):
            losses, sharded = train(folder, RECIPES[name], zero)
            error = max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True))
            passed = sharded and error <= TOLERANCE and losses[-1] < losses[0]
            failures += not passed
            if dist.get_rank() == 0:
                facts = f"layers sharded: {sharded}; losses within {error:.2%} of stage 0's"
                print(f"{'ok' if passed else 'FAILED'}: {name}, stage {zero}; {facts}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    return int(failures > 0)


def main() -> int:
    if hwcfg.launch().launcher == "torchrun":
        return run_rank(sys.argv[1], sys.argv[2:])
    names = sys.argv[1:] or list(RECIPES)
    if unknown := set(names) - RECIPES.keys():
        raise SystemExit(f"no such recipe: {', '.join(unknown)}; choose from {', '.join(RECIPES)}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    on_cpus = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call([*torchrun, __file__, folder, *names], env=on_cpus)


if __name__ == "__main__":
    sys.exit(main())
