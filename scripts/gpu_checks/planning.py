"""Estimates against torch.cuda.max_memory_allocated, and a run of each plan that claims to fit."""

import gc
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hwcfg
from bench.harness import Row
from gpu_checks._planned_run import OUTCOME
from trace_memory import Case, read_tables, training_batch

GIB = 1 << 30
TOLERANCE = 0.05
PLAN_SECONDS = 900
QV = ["q_proj", "v_proj"]

# For a plain loop: the model, micro batch, length, precision and other settings.
ESTIMATES: list[tuple[str, int, int, str, Case]] = [
    ("llama-1b", 2, 2048, "bf16-mixed", {}),
    ("llama-1b", 2, 2048, "bf16-mixed", {"attention_mask": False}),
    ("llama-1b", 2, 2048, "bf16-true", {}),
    ("llama-1b", 2, 2048, "bf16-true", {"grad_accum": 1}),
    ("llama-1b", 2, 2048, "bf16-true", {"keep_logits": True}),
    ("llama-1b", 2, 2048, "bf16-true", {"attn_implementation": "flash_attention_2"}),
    ("llama-1.1b", 1, 256, "bf16-mixed", {}),
    ("llama-1.1b", 1, 256, "bf16-true", {"optimizer": "adamw-foreach"}),
    ("llama-1.1b", 8, 2048, "bf16-mixed", {"checkpointing": True}),
    ("mistral-250m", 4, 4096, "16-mixed", {}),
    ("mistral-250m", 4, 512, "32-true", {"attention_mask": False}),
    ("qwen2-0.5b", 4, 1024, "bf16-mixed", {}),
    ("qwen3-0.6b", 2, 2048, "bf16-mixed", {}),
    ("gpt2-124m", 8, 1024, "bf16-mixed", {}),
    ("gpt2-124m", 8, 1024, "16-mixed", {"checkpointing": True}),
    ("neox-1b", 4, 2048, "bf16-mixed", {}),
    ("olmo2-1b", 2, 2048, "bf16-mixed", {}),
    ("gemma2-2b", 1, 2048, "bf16-true", {"attn_implementation": "eager"}),
    ("gemma3-bytes", 8, 2048, "bf16-mixed", {}),
    ("phi3-bytes", 8, 2048, "bf16-mixed", {}),
    ("qwen3-moe-bytes", 8, 2048, "bf16-true", {}),
    ("llama-1b", 2, 2048, "bf16-true", {"lora_rank": 16}),
    ("llama-1b", 2, 2048, "16-true", {"lora_rank": 16, "lora_targets": QV, "lora_dropout": 0.1}),
]
# For Trainer: the model and plan()'s keywords. gpu_memory_gib holds torch to a smaller card.
PLANS: list[tuple[str, Case]] = [
    ("gpt2-124m", {"seq_len": 1024}),
    ("qwen3-0.6b", {"seq_len": 4096}),
    ("llama-3b", {"seq_len": 4096}),
    ("neox-1b", {"gpu_memory_gib": 40}),
    ("qwen2-0.5b", {"gpu_memory_gib": 24}),
    ("qwen2-0.5b", {"gpu_memory_gib": 14, "precision": "32-true", "padded": False}),
    ("mistral-250m", {"gpu_memory_gib": 14, "seq_len": 8192}),
    ("llama-1b", {"gpu_memory_gib": 24, "optimizer": "adamw-8bit"}),
    ("llama-1b", {"gpu_memory_gib": 24, "optimizer": "adafactor"}),
    ("llama-1b", {"gpu_memory_gib": 40, "loss": "fused"}),
    ("llama-1b", {"gpu_memory_gib": 40, "loss": "chunked"}),
    ("mistral-7b", {"gpu_memory_gib": 24, "lora_rank": 16}),
    ("llama-3b", {"gpu_memory_gib": 14, "lora_rank": 16, "quantization": "nf4-double"}),
    (
        "llama-3b",
        {"gpu_memory_gib": 14, "lora_rank": 8, "quantization": "nf4", "precision": "16-mixed"},
    ),
    ("llama-1b", {"world_size": 2, "zero": 0}),
    ("llama-1b", {"world_size": 2, "zero": 2}),
    ("llama-3b", {"world_size": 2, "zero": 3}),
    ("llama-3b", {"world_size": 2, "zero": 3, "lora_rank": 16, "quantization": "nf4"}),
    ("mixtral-bytes", {"world_size": 3, "zero": 3}),
]
SEQUENCES = 120  # for each rank; its many divisors keep the micro batch near the most that fit


def _absent_package(case: Case) -> str | None:
    needs = {
        "peft": "lora_rank" in case,
        "bitsandbytes": "quantization" in case or case.get("optimizer") == "adamw-8bit",
        "liger_kernel": "loss" in case,
        "flash_attn": case.get("attn_implementation") == "flash_attention_2",
    }
    return next(
        (n for n, needed in needs.items() if needed and not importlib.util.find_spec(n)), None
    )


def _new_model(config: dict[str, Any], dtype: str, attention: str | None = None) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=dtype, attn_implementation=attention
    )


def train(config: dict[str, Any], case: Case, device: str) -> None:
    """Two steps of the loop that estimate_memory() describes."""
    import torch

    dtype = {"bf16-true": "bfloat16", "16-true": "float16"}.get(case["precision"], "float32")
    with torch.device(device):
        model = _new_model(config, dtype, case.get("attn_implementation")).train()
        batch = training_batch(case, padded=case.get("attention_mask", True))
    if "lora_rank" in case:
        import peft

        adapters = peft.LoraConfig(
            r=case["lora_rank"],
            target_modules=case.get("lora_targets", "all-linear"),
            lora_dropout=case.get("lora_dropout", 0.0),
        )
        model = peft.get_peft_model(model, adapters).train()
    if case.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=case.get("optimizer") == "adamw-foreach")
    half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(case["precision"])
    # The default scale overflows at first, and a skipped step would create no optimizer state.
    scaler = torch.amp.GradScaler(device, init_scale=1.0, enabled=half is torch.float16)
    for _ in range(2):
        for _ in range(case.get("grad_accum", 2)):
            output = None  # the last pass's logits are gone before this one starts
            with torch.autocast(device, half, enabled=half is not None):
                output = model(**batch)
            loss = output.loss
            if not case.get("keep_logits"):
                output = None
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def _measure(config: dict[str, Any], case: Case) -> int | None:
    """The peak of tensors' bytes, or None if the GPU ran out."""
    import torch

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        train(config, case, "cuda")
    except torch.cuda.OutOfMemoryError:
        return None
    return int(torch.cuda.max_memory_allocated() - before)


def _gib(size: int | None) -> str:
    return "out of memory" if size is None else f"{size / GIB:.2f} GiB"


def _label(model: str, case: Case) -> str:
    return f"{model}, " + ", ".join(f"{name}={value}" for name, value in case.items())


def _not_run(title: str, why: str) -> Row:
    return Row(title, "", "", f"not run: {why}", "", None)


def _estimate_row(title: str, config: dict[str, Any], case: Case, card: hwcfg.Gpu) -> Row:
    estimate = hwcfg.estimate_memory(config, **case).peak_bytes
    if estimate > (card.total_bytes or 0) or not card.bf16:
        return _not_run(title, "it describes a larger GPU, or one with SDPA's flash kernel")
    peak = _measure(config, case)
    error = None if peak is None else estimate / peak - 1
    result = "" if error is None else f"{error:+.1%}"
    met = error is not None and abs(error) <= TOLERANCE
    return Row(title, _gib(estimate), _gib(peak), result, f"within {TOLERANCE:.0%}", met)


def plan_keywords(case: Case) -> Case:
    ranks = case.get("world_size", 1)
    keywords = {"world_size": ranks, "global_batch": SEQUENCES * ranks} | case
    return {name: value for name, value in keywords.items() if name != "padded"}


def _plan_row(title: str, config: dict[str, Any], case: Case, cards: tuple[hwcfg.Gpu, ...]) -> Row:
    import torch

    keywords = plan_keywords(case)
    if "gpu_memory_gib" in case and not cards[0].bf16:
        return _not_run(title, "a card given by its size is taken to have bfloat16")
    plan = hwcfg.plan(config, **keywords)
    if plan.world_size > len(cards):
        return _not_run(title, f"it needs {plan.world_size} GPUs")
    if not plan.fits or plan.capacity_bytes > (cards[0].total_bytes or 0):
        return _not_run(title, "it does not claim to fit this GPU")
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            _new_model(config, "bfloat16").save_pretrained(folder)
        gc.collect()
        torch.cuda.empty_cache()
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += [f"--nproc-per-node={plan.world_size}", "-m", "gpu_checks._planned_run"]
        command = [*launcher, folder, json.dumps(case | keywords)]
        done = subprocess.run(command, stdout=sys.stderr, timeout=PLAN_SECONDS, check=False)
        if done.returncode:
            return Row(title, _gib(plan.memory.peak_bytes), "", "failed", "runs", False)
        outcome = json.loads(Path(folder, OUTCOME).read_text(encoding="utf-8"))
    estimate, peak = outcome["estimate"], outcome["peak"]
    error = estimate / peak - 1
    target = f"runs, at most {TOLERANCE:.0%} low"
    return Row(title, _gib(estimate), _gib(peak), f"{error:+.1%}", target, error >= -TOLERANCE)


def rows() -> Iterator[Row]:
    cards = hwcfg.require_gpus()
    configs, _ = read_tables()
    for model, micro_batch, seq_len, precision, others in ESTIMATES:
        case = {"micro_batch": micro_batch, "seq_len": seq_len, "precision": precision} | others
        title = f"estimate: {_label(model, case)}"
        if package := _absent_package(case):
            yield _not_run(title, f"{package} is not installed")
        else:
            yield _estimate_row(title, configs[model], case, cards[0])
    for model, case in PLANS:
        title = f"plan: {_label(model, case)}"
        if package := _absent_package(case):
            yield _not_run(title, f"{package} is not installed")
        else:
            yield _plan_row(title, configs[model], case, cards)
