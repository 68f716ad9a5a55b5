"""Trains sharded plans with the real Trainer, accelerate and FSDP2, on two CPU ranks.

    python scripts/trainer_check.py [RECIPE ...]

Each recipe's model is loaded with model_args() and lora_args(). It is then trained, evaluated and
saved with hf_args(), at ZeRO stages 0, 2 and 3. A sharded run passes if every layer is sharded, its
losses match those of stage 0, the trained weights have the planned type, and it uses no more host
memory than a plan for GPUs counts.

scripts/oldest_check.sh runs this script with the oldest releases that sharded plans support.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import hwcfg
from hwcfg._cost.headroom import FIXED_HEADROOM
from hwcfg._cost.host_ram import ONE_RANK_UPCASTS
from hwcfg._cost.library_versions import installed_version

RECIPES: dict[str, dict[str, Any]] = {
    "mixed": {"precision": "bf16-mixed", "checkpointing": True},
    "tied": {"precision": "bf16-mixed"},  # Its head shares the embedding's weight.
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
TOLERANCE = 0.02  # Sharding changes the order of 16-bit arithmetic, and so the losses.


class TrainingResult(NamedTuple):
    """What one training run did.

    Attributes:
        losses: The loss of each step, and then that of the evaluation.
        sharded: Whether FSDP wrapped every layer.
        trained_dtypes: The types of the trained weights and of the optimizer's moments.
        upcasting_ranks: The number of ranks that made a float32 copy of the whole model.
        saved_bytes: The size of the largest state dict that this rank gathered in order to save it.
    """

    losses: list[float]
    sharded: bool
    trained_dtypes: set[str]
    upcasting_ranks: int
    saved_bytes: int


def tensor_bytes(state: Any) -> int:
    if isinstance(state, dict):
        return sum(map(tensor_bytes, state.values()))
    return int(getattr(state, "nbytes", 0))


def plan_for(folder: str, recipe: dict[str, Any], zero: int, **machine: Any) -> hwcfg.Plan:
    return hwcfg.plan(
        folder,
        seq_len=SEQ_LEN,
        global_batch=GLOBAL_BATCH,
        micro_batch=1,
        zero=zero,
        **recipe,
        **machine,
    )


def train(folder: str, recipe: dict[str, Any], zero: int) -> TrainingResult:
    import accelerate
    import peft
    import torch
    import transformers
    from torch.distributed.fsdp import FSDPModule

    plan = plan_for(folder, recipe, zero, device="cpu", ram_gib=64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        arguments = transformers.TrainingArguments(
            **plan.hf_args(),
            output_dir=os.path.join(folder, "out"),
            max_steps=STEPS,
            learning_rate=1e-2,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
    if zero:  # accelerate uses FSDP only on GPUs, although FSDP itself runs on CPUs too.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plan.model_args())
    layers, loaded_weight = list(model.model.layers), model.model.norm.weight
    loaded_dtype = loaded_weight.dtype
    torch.manual_seed(0)
    if plan.lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
    sequences = torch.arange(GLOBAL_BATCH)[:, None] + torch.arange(SEQ_LEN)
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    with (
        mock.patch.object(torch, "save", wraps=torch.save) as pickled,
        mock.patch.object(trainer, "_save", wraps=trainer._save) as exported,
    ):
        trainer.train()
    saved = [call.args[0] for call in pickled.call_args_list]
    saved += [call.kwargs.get("state_dict") for call in exported.call_args_list]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate(dataset)["eval_loss"])
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    states = trainer.optimizer.state
    trained_tensors = [*states, *(state["exp_avg"] for state in states.values())]
    upcasts = torch.tensor(int(loaded_weight.dtype != loaded_dtype))
    torch.distributed.all_reduce(upcasts)
    return TrainingResult(
        losses=losses,
        sharded=all(isinstance(layer, FSDPModule) for layer in layers),
        trained_dtypes={str(tensor.dtype) for tensor in trained_tensors},
        upcasting_ranks=int(upcasts),
        saved_bytes=max(map(tensor_bytes, saved), default=0),
    )


def find_problems(run: TrainingResult, expected: TrainingResult, plan: hwcfg.Plan) -> Iterator[str]:
    """Yields what is wrong with a run. `expected` is at stage 0, and `plan` is for GPUs."""
    if not run.sharded:
        yield "the layers are not sharded"
    if loss_error(run, expected) > TOLERANCE or run.losses[-1] >= run.losses[0]:
        yield f"the losses are {run.losses}, and at stage 0 {expected.losses}"
    dtype = "float32" if plan.lora_rank else plan.dtype_name
    if run.trained_dtypes != {f"torch.{dtype}"}:
        yield f"the trained weights and their moments are {run.trained_dtypes}, not {dtype}"
    upcasting = 0
    if plan.precision.endswith("mixed") and not plan.lora_rank:
        upcasting = plan.world_size if installed_version("accelerate") < ONE_RANK_UPCASTS else 1
    if run.upcasting_ranks != upcasting:
        yield f"{run.upcasting_ranks} ranks made a float32 copy of the model, not {upcasting}"
    counted = (plan.host_bytes or 0) - plan.world_size * FIXED_HEADROOM
    if run.saved_bytes > counted * (1 + TOLERANCE):
        yield f"saving gathered {run.saved_bytes:,} bytes, and {counted:,} were counted"


def loss_error(run: TrainingResult, expected: TrainingResult) -> float:
    return max(abs(a / b - 1) for a, b in zip(run.losses, expected.losses, strict=True))


def run_rank(folder: str, names: list[str]) -> int:
    import accelerate
    import torch
    import torch.distributed as dist
    import transformers

    dist.init_process_group("gloo")
    transformers.logging.disable_progress_bar()
    is_first_rank, has_failed = dist.get_rank() == 0, False
    if is_first_rank:
        print(f"transformers {transformers.__version__}, accelerate {accelerate.__version__}")
    for name in names:
        if is_first_rank:
            config = transformers.LlamaConfig(**TINY_LLAMA, tie_word_embeddings=name == "tied")
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
        dist.barrier()
        expected = train(folder, RECIPES[name], 0)
        for zero in (2, 3):
            run = train(folder, RECIPES[name], zero)
            gpu_plan = plan_for(folder, RECIPES[name], zero, gpu="H100")
            problems = list(find_problems(run, expected, gpu_plan))
            if problems:
                has_failed = True
            if is_first_rank:
                passed = f"ok, with losses within {loss_error(run, expected):.2%} of stage 0's"
                outcome = f"FAILED: {'; '.join(problems)}" if problems else passed
                print(f"{name}, stage {zero}: {outcome}", flush=True)
        dist.barrier()
    dist.destroy_process_group()
    return int(has_failed)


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
