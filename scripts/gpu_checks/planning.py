"""Compares estimates with torch.cuda.max_memory_allocated, and runs and times plans."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import hwcfg
from bench.harness import Row
from check_trl import HIGHEST
from gpu_checks._planned_run import ERROR, OUTCOME, PASSES, shortened
from gpu_checks._runner import Checks, Skipped, require
from gpu_checks.nccl import torchrun
from hwcfg._cost.library_versions import InstalledVersions, require_recent_trl
from trace_memory import Case, read_tables, training_batch

GIB = 1 << 30
TOLERANCE = 0.05
QV = ["q_proj", "v_proj"]

# Cases for a plain training loop: model, micro batch, sequence length, precision, other settings.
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
    ("mixtral-bytes", 8, 2048, "bf16-true", {}),
    # This case is traced, because the formula is 7% above the trace under transformers 5.17, whose
    # experts save fewer activations.
    ("qwen3-moe-bytes", 8, 2048, "bf16-true", {"method": "trace"}),
    ("llama-1b", 2, 2048, "bf16-true", {"lora_rank": 16}),
    ("llama-1b", 2, 2048, "16-true", {"lora_rank": 16, "lora_targets": QV, "lora_dropout": 0.1}),
]
# Cases for Trainer: the model and plan()'s keywords. `gpu_memory_gib` limits torch's allocator to
# imitate a smaller GPU. `torchrun` starts even a single rank with torchrun, so that Trainer wraps
# the model in DistributedDataParallel.
PLANS: list[tuple[str, Case]] = [
    ("qwen3-0.6b", {"seq_len": 4096}),
    ("qwen2-0.5b", {"gpu_memory_gib": 24}),
    ("llama-3b", {"seq_len": 4096}),
    ("gpt2-124m", {"seq_len": 1024, "torchrun": True}),
    ("neox-1b", {"gpu_memory_gib": 40}),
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
# Cases for TRL, in the same form. Each global batch is two micro batches on a rank, and completions
# are short, so that the rows are quick.
SFT: Case = {"trainer": "sft", "seq_len": 1024, "micro_batch": 8}
DPO: Case = {"trainer": "dpo", "seq_len": 1024, "micro_batch": 4}
GRPO: Case = {"trainer": "grpo", "seq_len": 1024, "micro_batch": 8, "completion_len": 64}
TRL_PLANS: list[tuple[str, Case]] = [
    ("qwen2-0.5b", SFT),
    ("qwen2-0.5b", DPO),
    ("qwen2-0.5b", GRPO),
    ("llama-1b", SFT | {"lora_rank": 16, "lora_modules_to_save": ["lm_head"]}),
    ("llama-1b", DPO | {"lora_rank": 16, "checkpointing": True}),
    ("qwen3-0.6b", DPO | {"precompute_ref_log_probs": True}),
    ("qwen3-0.6b", GRPO | {"beta": 0.04, "checkpointing": True}),
    ("qwen2-0.5b", DPO | {"world_size": 2, "zero": 3}),
]
# Sequences per rank. 120 has many divisors, so the micro batch can be close to the largest that
# fits.
SEQUENCES = 120


def _require_packages(case: Case) -> None:
    needs = {
        "trl": "trainer" in case,
        "peft": "lora_rank" in case or "trainer" in case,
        "bitsandbytes": "quantization" in case or case.get("optimizer") == "adamw-8bit",
        "liger_kernel": "loss" in case,
        "flash_attn": case.get("attn_implementation") == "flash_attention_2",
    }
    require("torch", "transformers", *(name for name, needed in needs.items() if needed))
    try:
        require_recent_trl(case.get("trainer", "trainer"), InstalledVersions())
    except ValueError as error:
        raise Skipped(str(error)) from None


def _new_model(config: dict[str, Any], dtype: str, attention: str | None = None) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=dtype, attn_implementation=attention
    )


def train(config: dict[str, Any], case: Case, device: str) -> None:
    """Runs two steps of the training loop that estimate_memory() describes."""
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
        for _ in range(case.get("grad_accum", PASSES)):
            output = None  # frees the previous pass's logits before this pass starts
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
    """Returns the peak bytes allocated for tensors, or None if the GPU ran out of memory."""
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


def estimate_row(config: dict[str, Any], case: Case) -> Iterator[Row]:
    _require_packages(case)
    card, estimate = hwcfg.require_gpus()[0], hwcfg.estimate_memory(config, **case).peak_bytes
    if estimate > (card.total_bytes or 0) or not card.bf16:
        raise Skipped("it needs a larger GPU, or one with SDPA's flash kernel")
    peak = _measure(config, case)
    error = None if peak is None else estimate / peak - 1
    result = "" if error is None else f"{error:+.1%}"
    met = error is not None and abs(error) <= TOLERANCE
    yield Row("Peak", _gib(estimate), f"torch {_gib(peak)}", result, f"within {TOLERANCE:.0%}", met)


def plan_keywords(case: Case) -> Case:
    ranks = case.get("world_size", 1)
    samples = PASSES * case["micro_batch"] if "trainer" in case else SEQUENCES
    keywords = {"world_size": ranks, "global_batch": samples * ranks} | case
    return {name: value for name, value in keywords.items() if name not in ("padded", "torchrun")}


def _run_plan(config: dict[str, Any], case: Case, cards: Sequence[hwcfg.Gpu]) -> dict[str, Any]:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            model = _new_model(config, "bfloat16")
        model.save_pretrained(folder)
        del model
        gc.collect()
        # A workspace can keep a large allocator segment from an earlier row alive.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        keywords = plan_keywords(case) | {"padded": case.get("padded", True)}
        job, ranks = (
            ("gpu_checks._planned_run", folder, json.dumps(keywords)),
            keywords["world_size"],
        )
        launched = ranks > 1 or case.get("torchrun")
        command = torchrun(ranks, *job) if launched else [sys.executable, "-m", *job]
        # A Trainer without a launcher would use every card that it sees.
        mask = ",".join(card.uuid or str(card.index) for card in cards[:ranks])
        done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": mask}, check=False)
        if (error := Path(folder, ERROR)).exists():
            raise RuntimeError(f"a rank raised {error.read_text(encoding='utf-8')}")
        if done.returncode:
            raise RuntimeError(f"the job ended with status {done.returncode}")
        return dict(json.loads(Path(folder, OUTCOME).read_text(encoding="utf-8")))


def plan_row(config: dict[str, Any], case: Case) -> Iterator[Row]:
    _require_packages(case)
    require("accelerate")
    cards, keywords = hwcfg.require_gpus(), plan_keywords(case)
    if keywords["world_size"] > len(cards):
        raise Skipped(f"it needs {keywords['world_size']} GPUs")
    if "gpu_memory_gib" in case and not cards[0].bf16:
        raise Skipped("a plan with gpu_memory_gib assumes bfloat16, which this GPU lacks")
    plan = hwcfg.plan(config, **keywords)
    if not plan.fits or plan.capacity_bytes > (cards[0].total_bytes or 0):
        raise Skipped("the plan does not fit this GPU")
    run = _run_plan(config, case, cards)
    error, target = run["estimate"] / run["peak"] - 1, f"runs, at most {TOLERANCE:.0%} low"
    met = error >= -TOLERANCE
    if "trainer" in case:
        target, met = f"{target} or {HIGHEST:.0%} high", met and error <= HIGHEST
    measure = f"Peak with a micro batch of {run['micro_batch']}"
    peaks = _gib(run["estimate"]), f"torch {_gib(run['peak'])}"
    yield Row(measure, *peaks, f"{error:+.1%}", target, met)
    reserved = f"{_gib(run['reserved'])} of {_gib(run['capacity'])}"
    yield Row("Reserved by torch's allocator", "", reserved, "", "", None)
    if seconds := run["step_seconds"]:
        # A plan for a smaller GPU has no rates, so its choices are timed as those of this card.
        on_this_card = keywords | {"gpu_memory_gib": None}
        yield time_row(shortened(config, on_this_card, plan), seconds)


def time_row(plan: hwcfg.Plan, seconds: float) -> Row:
    low, high = plan.step_seconds_range
    mfu = plan.mfu(seconds)
    measured = f"{seconds:.3g} s" + (f", {mfu:.0%} MFU" if mfu else "")
    if not low:
        return Row("Step time", "unknown", measured, "", "", None)
    if not (plan.step_seconds and high):
        return Row("Step time", f"at least {low:.3g} s", measured, "", "no quicker", seconds >= low)
    predicted, error = f"{plan.step_seconds:.3g} s", f"{plan.step_seconds / seconds - 1:+.0%}"
    target = f"{low:.3g} to {high:.3g} s"
    return Row("Step time", predicted, measured, error, target, low <= seconds <= high)


def _label(*words: str, **case: object) -> str:
    """Returns a row name that needs no quotes in a shell."""
    values = ("+".join(value) if isinstance(value, list) else value for value in case.values())
    return ",".join([*words, *map("{}={}".format, case, values)])


def checks() -> Checks:
    """Returns the rows: a few plans, the estimates (which are much quicker), then other plans."""
    configs, _ = read_tables()
    rows, trl = (
        [
            (f"{kind}/{_label(model, **case)}", partial(plan_row, configs[model], case))
            for model, case in cases
        ]
        for kind, cases in (("plan", PLANS), ("trl", TRL_PLANS))
    )
    estimates = []
    for model, micro_batch, seq_len, precision, others in ESTIMATES:
        case = {"micro_batch": micro_batch, "seq_len": seq_len, "precision": precision} | others
        name = _label(model, f"{micro_batch}x{seq_len}", precision, **others)
        estimates.append((f"estimate/{name}", partial(estimate_row, configs[model], case)))
    return dict(rows[:2] + trl[:3] + estimates + trl[3:] + rows[2:])
